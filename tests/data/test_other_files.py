"""Series, images, sound and piano rolls, and the limits that hold for all files."""

import gzip
import pickle
import tarfile

import mido
import numpy as np
import pandas as pd
import pytest
import soundfile
from tasks.made_up_data import pixel_mnist, write_idx, write_tone

from longlag import LonglagError, data, make_task
from longlag.data import files


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ts", "#x\n@classLabel true 1 2\n@DATA\n0.5,-1.5,2:1\n\n3,4.25:2\n"),
        ("a.arff", "% x\n@relation a\n@attribute t1 numeric\n@data\n0.5,-1.5,2,'1'\n3,4.25,?,2\n"),
        ("a.tsv", "1\t0.5\t-1.5\t2\n2\t3\t4.25\tNaN\n"),
        ("a.tsv", "1\t0.5\t-1.5\t2\n2\t3\t4.25\n"),
        ("a.txt", "   1.0000000e+00   5.0e-01  -1.5e+00  2\n   2.0000000e+00   3  4.25\n"),
        ("a.csv", "Title\n1;0,5;-1,5;2\n2;3;4,25;\n"),
        ("a.csv", ",0,1,2,class\n0,0.5,-1.5,2,1\n1,3,4.25,,2\n"),
        ("a.csv", "0,1,2,3\n1,0.5,-1.5,2\n2,3,4.25,\n"),
        ("a.csv", ",0,1,2,3\n0,1,0.5,-1.5,2\n1,2,3,4.25,\n"),
        ("a.csv", "label,sample_id,jan,feb,mar\n1,77,0.5,-1.5,2\n2,78,3,4.25,\n"),
        ("a.csv", "Unnamed: 0,age,t1,t2,t3,class\n0,40,0.5,-1.5,2,1\n1,50,3,4.25,,2\n"),
        ("a.csv", "kind,t1,t2,t3\n1,0.5,-1.5,2\n2,3,4.25,\n"),
    ],
)
def test_series_formats_agree(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    examples = data.read_series_set(tmp_path / name)["train"]
    assert [(e.value.T.tolist(), float(e.label)) for e in examples] == [
        ([[0.5, -1.5, 2]], 1),
        ([[3, 4.25]], 2),
    ]


def test_series_with_channels_and_a_test_file_beside_them(tmp_path):
    (tmp_path / "A_TRAIN.arff").write_text("@attribute x relational\n@data\n'1,2,3\\n4,5,6',a\n")
    (tmp_path / "A_TEST.arff").write_text("@attribute x relational\n@data\n'1,?\\n4,?',b\n")
    splits = data.read_series_set(tmp_path / "A_TRAIN.arff")
    assert [e.value.tolist() for (e,) in splits.values()] == [[[1, 4], [2, 5], [3, 6]], [[1, 4]]]
    (tmp_path / "new.ts").write_text("@classLabel false\n@data\n1,2:3,4\n")
    assert data.read_new_series(tmp_path / "new.ts")[0].value.tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "0.5,1.5,1\n", "row 1, column 1: '0.5' is a value, not a class"),
        ("a.csv", "id,t1,label,t2\n1,2,a,x\n", "row 2, column 4: 'x' is not a number"),
        ("a.csv", "subject,kind,t1,t2\n1,2,3,4\n", "a.csv: the header does not show the class"),
        ("a.csv", "id,time,x,label\n1,0,5,a\n1,1,6,a\n", "column 'time': .* a row for each step"),
        ("a.csv", "label,t1,t2\n", "no rows of data"),
        ("a.ts", "@data\n1,2:3:a\n", "row 2: each channel needs as many values"),
        ("a.ts", "@data\n1,2:a\n1,2\n", "row 3: the label is missing"),
        ("a.ts", "@timeStamps true\n@data\n(0,1):a\n", "time stamps"),
        ("a.tsv", "1\t2\t3\n1\tx\t3\n", "row 2, column 2: 'x' is not a number"),
        ("a.tsv", "1\tx\ty\n1\t2\t3\n", "row 1, column 2: 'x' is not a number"),
        ("a.tsv", "a\t2\nb\t3\t4\t5\nb\tx\t1\n", "row 3, column 2: 'x' is not a number"),
    ],
)
def test_faults_in_series_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LonglagError, match=message):
        data.read_series_set(tmp_path / name)


def test_a_new_series_does_not_lose_its_first_value_as_a_label(tmp_path):
    (tmp_path / "a.csv").write_text("1,4,5\n3,4,5\n")
    with pytest.raises(LonglagError, match="row 2, column 1: '3' is a value, not a class"):
        data.read_new_series(tmp_path / "a.csv", classes=["-1", "1"])
    assert [e.label for e in data.read_new_series(tmp_path / "a.csv", classes=["1", "3"])] == ["1", "3"]
    (tmp_path / "a.csv").write_text("jan,feb,mar\n3,4,5\n")
    with pytest.raises(LonglagError, match="row 2, column 'jan': '3' is a value, not a class"):
        data.read_new_series(tmp_path / "a.csv", classes=["-1", "1"])
    (tmp_path / "a.csv").write_text("label,feb,mar\n3,4,5\n")
    assert data.read_new_series(tmp_path / "a.csv", classes=["-1", "1"])[0].label == "3"


def test_idx_files(tmp_path):
    images = np.arange(24).reshape(2, 3, 4)
    write_idx(tmp_path / "my-images.idx3-ubyte", images)
    assert [e.value.tolist() for e in data.read_new_images(tmp_path)] == images.tolist()
    with pytest.raises(LonglagError, match="'labels' in place of 'images'"):
        data.read_image_set(tmp_path)
    write_idx(tmp_path / "my-labels.idx1-ubyte.gz", np.array([7, 3]))
    assert [e.label for e in data.read_image_set(tmp_path / "my-images.idx3-ubyte")["train"]] == ["7", "3"]
    write_idx(tmp_path / "my-labels.idx1-ubyte.gz", np.array([7]))
    with pytest.raises(LonglagError, match=r"has 2 images, but .* has 1 labels"):
        data.read_image_set(tmp_path)


@pytest.mark.parametrize(
    ("rate", "channels", "width"), [(8000, 1, 1), (8000, 2, 3), (44100, 2, 2), (16000, 1, 4)]
)
def test_sound_is_the_same_at_any_rate_and_depth(tmp_path, rate, channels, width):
    write_tone(tmp_path / "a.WAV", 440, 0.1, rate, channels, width)
    ((sound, *_),) = data.read_new_recordings(tmp_path, 8000)
    assert sound[50:-50] == pytest.approx(0.5 * np.sin(2 * np.pi * 440 * np.arange(50, 750) / 8000), abs=0.01)


def test_recordings_in_a_folder_per_class(tmp_path, caplog):
    for name in ("no", "yes"):
        (tmp_path / name).mkdir()
        write_tone(tmp_path / name / "x_y_1.wav", 440, 0.1)
        (tmp_path / name / "other.mp3").touch()
        (tmp_path / name / ".DS_Store").touch()
    assert [e.label for e in data.read_recording_set(tmp_path, 8000)["train"]] == ["no", "yes"]
    assert "other.mp3: not read, as it is not a .wav or .flac file (2 in all)" in caplog.text


def test_digits_in_folders_of_speakers_ask_which_is_the_class(tmp_path):
    for name in ("ann", "bob"):
        (tmp_path / name).mkdir()
        for digit in "12":
            write_tone(tmp_path / name / f"{digit}_{name}_7.wav", 440, 0.1)
    with pytest.raises(LonglagError, match=r"task\.labels"):
        data.read_recording_set(tmp_path, 8000)
    assert [e.label for e in data.read_recording_set(tmp_path, 8000, "names")["train"]] == list("1212")


def test_files_that_were_cut_short_are_refused(tmp_path):
    write_tone(tmp_path / "1_a_1.wav", 440, 0.1)
    pixel_mnist(tmp_path)
    write_idx(tmp_path / "images", np.zeros((2, 3, 4)))
    for name, read in [
        ("1_a_1.wav", lambda path: data.read_recording_set(path, 8000)),
        ("train-images-idx3-ubyte.gz", data.read_image_set),
        ("images", data.read_new_images),
    ]:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-10])
        with pytest.raises(LonglagError, match=name):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"train": [[[60], [200]]]}', "train piece 1, step 2: 200 is not"),
        ("a.json", b'{"train": [[60, 62]]}', "must be a list of steps"),
        ("a.json", b'{"songs": []}', "named train, valid and test"),
        ("a.pkl", pickle.dumps([]), "Pickles are never loaded"),
        ("a.mat", pickle.dumps([]), "not a whole MATLAB file"),
    ],
)
def test_faults_in_music_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LonglagError, match=message):
        data.read_rolls(tmp_path / name)


def test_limits(tmp_path, monkeypatch):
    (tmp_path / "long.csv").write_text(
        "".join(f"no {i} {'.' * 10**6 * (i == 0)},{i % 2}\n" for i in range(9))
    )
    with pytest.raises(LonglagError, match="row 1 has over 1,000,000 steps"):
        make_task("text_classification", path=str(tmp_path / "long.csv")).batch("train", 0, 0)

    monkeypatch.setattr(files, "MAX_BYTES", 10**5)
    (tmp_path / "packed.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 10**5))
    with tarfile.open(tmp_path / "packed.tgz", "w:gz") as archive:
        archive.add(tmp_path / "long.csv", "long.csv")
    for name in ("long.csv", "packed.csv.gz", "packed.tgz", "."):
        with pytest.raises(LonglagError, match="over 100,000 bytes"):
            data.read_texts(tmp_path / name)


def test_gaps_in_a_series_are_filled_from_its_past(tmp_path, caplog):
    (tmp_path / "a.ts").write_text("@data\n?,2,3,4,?:4,5,?,-9,?:a\n?:?:a\n1:2:?\n")
    (example,) = data.read_series_set(tmp_path / "a.ts", missing=["-9"])["train"]
    assert example.value.T.tolist() == [[2, 3, 4], [5, 5, 5]]
    assert len(caplog.records) == 3


def test_series_in_parquet(tmp_path):
    pd.DataFrame({"t1": [0.5, 3], "t2": [1, None], "label": [1, 2]}).to_parquet(tmp_path / "a.parquet")
    examples = data.read_series_set(tmp_path)["train"]
    assert [(e.value.T.tolist(), e.label) for e in examples] == [([[0.5, 1]], "1"), ([[3]], "2")]


def test_notes_on_many_files_are_one_line_and_none_comes_with_an_error(tmp_path, caplog):
    for i in range(12):
        (tmp_path / f"walk_{i}.csv").write_text("Walk\n1,2,3\n2,3,4\n")
    with pytest.raises(LonglagError, match="none with 'train'"):
        data.read_series_set(tmp_path)
    assert not caplog.records
    assert len(data.read_new_series(tmp_path)) == 24
    assert ["12 in all" in line for line in caplog.messages] == [True]


def test_flac_is_the_same_sound_and_must_be_whole(tmp_path):
    write_tone(tmp_path / "a.wav", 440, 1)
    soundfile.write(tmp_path / "b.flac", *soundfile.read(tmp_path / "a.wav", dtype="int16"))
    first, second = data.read_new_recordings(tmp_path, 8000)
    assert np.array_equal(first.value, second.value)
    (tmp_path / "b.flac").write_bytes((tmp_path / "b.flac").read_bytes()[:-200])
    with pytest.raises(LonglagError, match=r"b\.flac is not a whole"):
        data.read_new_recordings(tmp_path, 8000)


def notes_of(roll):
    return [(np.flatnonzero(step) + 21).tolist() for step in roll]


def test_a_voice_may_rest(tmp_path):
    (tmp_path / "a.json").write_text("[[[60, -1], [0, null], [NaN, 62]]]")
    assert notes_of(data.read_rolls(tmp_path)["train"][0].value) == [[60], [], [62]]


def test_midi_is_put_on_a_grid(tmp_path):
    def on(note, time, velocity=64, channel=0):
        return mido.Message("note_on", note=note, time=time, velocity=velocity, channel=channel)

    melody = [on(60, 96), on(60, 95, 0), on(62, 50), mido.Message("note_off", note=62, time=3)]
    others = [on(40, 0, channel=9), on(48, 96), on(10, 0), on(48, 192, 0)]
    mido.MidiFile(ticks_per_beat=96, tracks=[mido.MidiTrack(melody), mido.MidiTrack(others)]).save(
        tmp_path / "a.mid"
    )
    (tmp_path / "about.json").write_text('{"composer": {"0": "nobody"}}')
    (piece,) = data.read_rolls(tmp_path, steps_per_beat=2)["train"]
    assert notes_of(piece.value) == [[48, 60], [48, 60], [48], [48, 62]]
    (tmp_path / "a.mid").write_bytes((tmp_path / "a.mid").read_bytes()[:-9])
    with pytest.raises(LonglagError, match="not a whole MIDI file"):
        data.read_rolls(tmp_path)

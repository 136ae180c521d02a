"""Texts as people save them give the same examples, or a message with the file, row and column."""

import csv
import io
import tarfile
import unicodedata
import zipfile

import pytest

from longlag import LonglagError, make_task
from longlag.data import Example, read_new_texts, read_texts
from longlag.data.examples import label_key

ROWS = [
    ('"Never again, he said', "neg"),
    ("A naïve café film; worth 10 €", "pos"),
    ('it ends with a quote"', "neg"),
    ("NA", "pos"),
    ("fine | good", "pos"),
]


def written(rows=ROWS, header=(("text", "label"),), after_row="", **dialect):
    stream = io.StringIO()
    for row in (*header, *rows):
        csv.writer(stream, **{"lineterminator": "\n", **dialect}).writerow(row)
        stream.write(after_row)
    return stream.getvalue()


def read(tmp_path, content, name="a.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(e.value, label_key(e.label)) for e in read_texts(tmp_path / name, **options)["train"]]


SAME = {
    "clean": written(),
    "no header": written(header=()),
    "semicolons": written(delimiter=";"),
    "bars": written(delimiter="|"),
    "quoted tabs": written(delimiter="\t"),
    "stray quotes": "\n".join(map("\t".join, ROWS)),
    "stray quotes and title": "Reviews\ntext\tlabel\n" + "\n".join(map("\t".join, ROWS)),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r"),
    "empty rows": written(after_row="\n,\n"),
    "title": "Reviews, May 2024\nExported by,Ann\n" + written(),
    "title without header": "Reviews,\n\n" + written(header=()),
    "excel hint": "sep=;\n" + written(delimiter=";"),
    "joined": written(ROWS[:2]) + written(ROWS[2:]),
    "index and order": written([(i, b, a) for i, (a, b) in enumerate(ROWS)], [("", " Sentiment", "REVIEW ")]),
    "pandas without names": written(header=[(0, 1)]),
    "pandas with an index": written([(i, *row) for i, row in enumerate(ROWS)], [("", 0, 1)]),
    "trailing separators": written([(*row, "", "") for row in ROWS], [("text", "label", "", "")]),
    "mixed case": written([(a, f" {b.upper()}." if i % 2 else b.title()) for i, (a, b) in enumerate(ROWS)]),
    "decomposed": unicodedata.normalize("NFD", written()),
    **{name: written().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
}


@pytest.mark.parametrize("variant", SAME)
def test_variants_give_the_same_examples(tmp_path, variant):
    assert read(tmp_path, SAME[variant]) == ROWS


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("header", [(), (("text", "label"),)])
def test_line_breaks_inside_a_field_stay_there(tmp_path, separator, header):
    rows = [("one\ntwo", "a"), ("three\u2028four\x85five\x0csix", "b"), ("seven eight", "a")]
    assert read(tmp_path, written(rows, header, delimiter=separator)) == rows


def test_options_name_columns_and_encoding(tmp_path):
    content = "title,story,stars,genre\nx,Хорошо,5,a\ny,Плохо,1,a\n".encode("cp1251")
    assert read(tmp_path, content, text="story", label="3", encoding="cp1251") == [
        ("Хорошо", "5"),
        ("Плохо", "1"),
    ]
    with pytest.raises(LonglagError, match="not text in utf-8"):
        read(tmp_path, content, encoding="utf-8")


def test_a_short_first_row_is_data_unless_its_label_is_like_no_other(tmp_path):
    rows = [(f"say {i}", f"intent {'abc'[i // 30]}") for i in range(90)]
    assert read(tmp_path, written([("Hello", "intent c"), *rows], ())) == [("Hello", "intent c"), *rows]
    assert read(tmp_path, written(rows, [("utterance", "act")])) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ngood,a\nbad,\n", r"a.csv, row 3, column 'label': the label is missing"),
        ("text,label\ngood,a\nbad,#N/A\n", r"row 3, column 'label': the label is missing"),
        ("a good one,\nbad,b\nfine,b\n", r"row 1, column 2: the label is missing"),
        ('text,label\n"two\nlines",a\n\n,b\n', r"row 5, column 'text': the text is missing"),
        ("text,label\ngood,a\nfine,a\nbad, very,b\n", r"row 4, column 3: the table has only 2 columns"),
        ('text,label\ngood,a\n"bad,b\nworse,b\n', r"row 3: a quoted value does not end"),
        ("text,label\ngood,1\nbad,0\nTotal,1\n", r"row 4, column 1: 'Total' looks like a sum"),
        ("text,stars,genre\ngood,5,a\nbad,5,a\n", r"task.label_column to one of: 'text', 'stars', 'genre'"),
        ("text,label,split\ngood,a,later\n", r"row 2, column 'split': 'later' is not one of"),
        ("text,label\ngood,a\n#NAME?,b\n", r"row 3, column 'text': the text is missing"),
        ('text,label\nfine,b\n"good,a\nbad,b\nok",a\n', r"row 3, column 'text': a quote joins 3 rows"),
        ('id,label,text\n1,a,"good\n2,b,bad"\n3,b,ok\n', r"row 2, column 'text': a quote joins 2 rows"),
        ('{"text": "good", "label": "a"}\n', "is JSON, not a table"),
        (b"PK\x03\x04\0\0", "Save a table as CSV"),
        ("text,label\n", "no rows of data"),
        ("", "no rows of data"),
        (b"\x89PNG\0\0", "is not text"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(LonglagError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content", ["label,text,is_valid\na,one,False\nb,two,True\n", "kind,text,set\na,one,Train\na,two,dev\n"]
)
def test_a_column_can_give_the_split(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert {split: e.value for split, (e,) in read_texts(tmp_path / "a.csv").items()} == {
        "train": "one",
        "val": "two",
    }


@pytest.mark.parametrize("packing", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_a_folder_per_class_packed_or_not(tmp_path, packing, splits):
    texts = {
        f"set/{s}{label}/{i}.txt": f"{s} {label} {i}".strip()
        for s in splits
        for label in "xy"
        for i in (1, 2)
    }
    files = {**texts, "README": "notes", "set/x/.DS_Store": "\0", "__MACOSX/set/x/1.txt": "\0"}
    path = tmp_path / f"data.{packing}"
    for name, text in files.items():
        (tmp_path / "data.folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data.folder" / name).write_text(text)
    if packing == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
    elif packing == "tar.gz":
        with tarfile.open(path, "w:gz") as archive:
            archive.add(tmp_path / "data.folder", ".")
    found = [(split, e) for split, examples in read_texts(path).items() for e in examples]
    assert sorted(e.value for _, e in found) == sorted(texts.values())
    assert all(e.label == e.value[-3] and (split == "test") == ("test" in e.value) for split, e in found)


def test_signed_labels():
    assert list(map(label_key, ["-1", "\u22121", "-1.0", "+1", "1,0"])) == ["-1", "-1", "-1", "1", "1"]


@pytest.mark.parametrize(
    "test", ["id,text\n7,new\n8,newer\n", "text,verified\nnew,0\nnewer,1\n", "text\nnew\n"]
)
def test_a_test_table_without_labels_is_no_test_split(tmp_path, caplog, test):
    (tmp_path / "train.csv").write_text("text,target\ngood,1\nbad,0\n")
    (tmp_path / "test.csv").write_text(test)
    assert list(read_texts(tmp_path)) == ["train"]
    assert "test.csv: it has no column of labels" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "Kommentar;Urteil\nsehr gut;pos\nso fad;NEG\n",
        "Nr;Kommentar\n1;sehr gut\n2;so fad\n",
        "sehr gut;pos\nso fad;neg\n",
    ],
)
def test_the_header_of_a_short_new_table_is_no_text(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert [e.value for e in read_new_texts(tmp_path / "a.csv", classes=["pos", "neg"])] == [
        "sehr gut",
        "so fad",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "note\nfine pump\nbroken valve\n",
        '"Note"\r\nfine pump\r\nbroken valve\r\n',
        "note,by\nfine pump,the early shift\nbroken valve,the late shift\n",
        "text\nfine pump\nbroken valve\n",
        "fine pump\nbroken valve\n",
    ],
)
def test_new_texts_are_under_the_name_that_training_had(tmp_path, content):
    rows = "".join(f"fine pump {i},good\nbroken valve {i},bad\n" for i in range(20))
    (tmp_path / "old.csv").write_text(f"note,verdict\n{rows}")
    (tmp_path / "new.csv").write_text(content)
    task = make_task("text_classification", path=str(tmp_path / "old.csv"))
    assert [e.value for e in task.read_new(tmp_path / "new.csv")] == ["fine pump", "broken valve"]


def test_a_new_text_is_not_cut_at_its_comma(tmp_path):
    (tmp_path / "a.csv").write_text("so good, really\nbad and dull, sadly\n")
    with pytest.raises(LonglagError, match="row 1: 'really' is no class of this run"):
        read_new_texts(tmp_path / "a.csv", classes=["pos", "neg"])


def test_folders_of_splits_are_no_classes_and_files_left_out_are_named(tmp_path, caplog):
    for name in (
        "training_set/x/1.txt",
        "training_set/y/1.txt",
        "training_set/y/3.txt",
        "training_set/y/2.docx",
        "test_set/x/1.txt",
        "docs/a.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("some words")
    labels = {split: [e.label for e in examples] for split, examples in read_texts(tmp_path).items()}
    assert labels == {"train": ["x", "y", "y"], "test": ["x"]}
    assert "2.docx" in caplog.text
    assert "docs/a.txt" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("it doesn't, Zoë's", "it does n't , Zoë 's"),
        ("很好的DVD", "很 好 的 DVD"),
        ("फिल्म अच्छी है", "फिल्म अच्छी है"),
    ],
)
def test_words_in_other_scripts(text, words):
    assert make_task("text_classification", path="").words(Example(text, "", "")) == words.split()


def test_texts_without_a_common_word_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text(written([(f"word{i}", i % 2) for i in range(20)]))
    with pytest.raises(LonglagError, match="No token occurs 2 times"):
        make_task("text_classification", path=str(tmp_path / "a.csv")).batch("train", 0, 0)


def test_two_files_for_one_split_are_refused(tmp_path):
    for name in ("train.csv", "train_old.csv"):
        (tmp_path / name).write_text(written())
    with pytest.raises(LonglagError, match="could be the train split"):
        read_texts(tmp_path)

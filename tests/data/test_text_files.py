"""Texts as people save them give the same examples, or a message with the file, row and column."""

import csv
import io
import tarfile
import unicodedata
import zipfile

import pandas as pd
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
        ("text,label\ngood,a\nfine,a\nbad, very,b\n", r"row 4, column 3: the table has only 2 columns"),
        ('text,label\ngood,a\n"bad,b\nworse,b\n', r"row 3: a quoted value does not end"),
        ("text,label\ngood,1\nbad,0\nTotal,1\n", r"row 4, column 1: 'Total' looks like a sum"),
        ("text,stars,genre\ngood,5,a\nbad,5,a\n", r"task.label_column to one of: 'text', 'stars', 'genre'"),
        ("text,label,split\ngood,a,later\n", r"row 2, column 'split': 'later' is not one of"),
        ('text,label\nfine,b\n"good,a\nbad,b\nok",a\n', r"row 3, column 'text': a quote joins 3 rows"),
        ('id,label,text\n1,a,"good\n2,b,bad"\n3,b,ok\n', r"row 2, column 'text': a quote joins 2 rows"),
        (b"PK\x03\x04\0\0", "Save a table as CSV"),
        ("text,label\ngood,\nbad,NA\n", "row 2: the label is missing .* as are all the others"),
        ('{"text": "good", "label": "a"}\n{"text": }\n', "row 2 is not valid JSON"),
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
    "test",
    ["id,text\n7,new\n8,newer\n", "text,verified\nnew,0\nnewer,1\n", "text\nnew\n", "text,target\nnew,-1\n"],
)
def test_a_test_table_without_labels_is_no_test_split(tmp_path, caplog, test):
    (tmp_path / "train.csv").write_text("text,target\ngood,1\nbad,0\n")
    (tmp_path / "test.csv").write_text(test)
    assert list(read_texts(tmp_path)) == ["train"]
    assert "test.csv: not read, as it has no column of labels" in caplog.text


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


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.jsonl", "a.json", "columns.json"])
def test_typed_formats_give_the_same_examples(tmp_path, name):
    frame = pd.DataFrame([*ROWS, (None, "pos"), ("no label", None)], columns=["text", "label"])
    write = {
        "a.parquet": frame.to_parquet,
        "a.xlsx": frame.to_excel,
        "a.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "a.json": lambda path: frame.to_json(path, orient="records", indent=2),
        "columns.json": frame.to_json,
    }
    write[name](tmp_path / name)
    assert [(e.value, e.label) for e in read_texts(tmp_path)["train"]] == ROWS
    assert [e.label for e in read_new_texts(tmp_path / name)] == [*(label for _, label in ROWS), ""]


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_a_damaged_typed_file_is_named(tmp_path, name):
    with pytest.raises(LonglagError, match=f"{name} is not a whole"):
        read(tmp_path, "text,label\n", name)


def test_rows_without_a_text_or_label_are_counted(tmp_path, caplog):
    content = "text,label\ngood,a\n,b\n#NAME?,b\nodd,\nbad,b\nvague,NA\nNA,none\n"
    assert read(tmp_path, content) == [("good", "a"), ("bad", "b"), ("NA", "none")]
    assert "row 3: an empty text is passed over (2 in all)" in caplog.text
    assert "row 5: the label is missing (''), so the row is passed over (2 in all)" in caplog.text


@pytest.mark.parametrize(("header", "tail"), [("v1,v2,,\n", ",,"), ("label,text\n", ""), ("", ",,")])
def test_text_that_spills_is_joined(tmp_path, header, tail):
    rows = [(f"it is text number {i}", "ab"[i % 2]) for i in range(12)]
    content = "".join(f"{label},{text}{tail}\n" for text, label in rows)
    assert read(tmp_path, f"{header}{content}a,one, two, three\n") == [*rows, ("one, two, three", "a")]


MANY = [
    (f"{word} soup, they said{', twice' * (i % 2)}", "pos" if i % 3 else "neg")
    for i, word in enumerate("abcdefghijkl")
]


@pytest.mark.parametrize("line", ["{1} {0}", "__label__{1} {0}", " {1}   {0}\r"])
def test_a_label_before_each_text(tmp_path, line):
    content = "\n".join(line.format(*row) for row in MANY)
    assert read(tmp_path, "label text\n" * ("_" not in line) + content, "b.txt") == MANY
    assert read(tmp_path, content, "a.txt") == MANY
    task = make_task("text_classification", path=str(tmp_path / "a.txt"))
    assert [(e.value, e.label) for e in task.read_new(tmp_path / "a.txt")] == MANY
    (tmp_path / "new.txt").write_text("pos or not\nno label\n")
    assert [e.value for e in task.read_new(tmp_path / "new.txt")] == ["pos or not", "no label"]


def test_texts_that_start_alike_keep_their_first_word(tmp_path):
    rows = [(f"{'the' if i % 3 else 'a'} film {i}", "xy"[i % 2]) for i in range(12)]
    assert read(tmp_path, written(rows, ()), "a.txt") == rows


@pytest.mark.parametrize("name", ["{}.txt", "rt-polarity.{}", "train_{}.txt", "train/{}.txt", "{}.csv"])
def test_a_file_for_each_class(tmp_path, name):
    (tmp_path / "train").mkdir()
    (tmp_path / "README.txt").write_text("notes")
    for label in ("pos", "neg"):
        texts = [text for text, own in MANY if own == label]
        table = written([(text, 7) for text in texts], [("text", "year")])
        (tmp_path / name.format(label)).write_text(table if name.endswith("csv") else "\n".join(texts))
    assert sorted((e.value, e.label) for e in read_texts(tmp_path)["train"]) == MANY


@pytest.mark.parametrize(("suffix", "separator"), [(".txt", "\t"), (".txt", ";"), (".csv", ",")])
def test_files_with_labels_of_their_own_are_no_classes(tmp_path, suffix, separator):
    for name in ("films", "shops"):
        (tmp_path / f"{name}{suffix}").write_text(written(MANY, (), delimiter=separator))
    with pytest.raises(LonglagError, match="none with 'train' in its name"):
        read_texts(tmp_path)


def test_the_label_is_the_column_with_few_values(tmp_path):
    rows = [(label, f"Note {i % 9}", text) for i, (text, label) in enumerate(MANY)]
    assert read(tmp_path, written(rows, ())) == MANY


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("суп был тёплый", "cp1251"),
        ("η σούπα", "cp1253"),
        ("zupa była ciepła", "cp1250"),
        ("汤很热", "gbk"),
        ("dobrý večer přátelé", "cp1250"),
        ("çorba çok güzel değildi", "cp1254"),
        ("a hűtő előtt ültünk öten és várunk", "cp1250"),
        ("labai ačiū už sriubą", "cp1257"),
    ],
)
def test_other_code_pages_are_not_read_as_western(tmp_path, text, encoding):
    content = f"text,label\n{text},a\n".encode(encoding)
    with pytest.raises(LonglagError, match=r"task\.encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding) == [(text, "a")]


@pytest.mark.parametrize(
    "text",
    [
        "Größe süß",
        "¿Qué coração? ¡Sí!",
        "Það er þú",
        "créée à 20 °C",
        "µg/m³",
        "blåbær på øya",
        "è così però",
        "Björk and Almodóvar in a café in São Paulo" + " and so on" * 15,
    ],
)
def test_western_languages_are_read_in_windows_1252(tmp_path, text):
    assert read(tmp_path, f"text,label\n{text},a\n".encode("cp1252")) == [(text, "a")]

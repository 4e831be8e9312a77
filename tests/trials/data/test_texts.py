"""Labelled sentences, in the files that people save."""

import csv
import io
import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch

from raynas import InputError
from trials import texts
from trials.data.text_files import read_examples

ROWS = [
    ("good, w1", "pos"),
    ("bad w2", "neg"),
    ("w3 good", "pos"),
    ("w4 bad", "neg"),
    ("w5", "neg"),
]


def read(text, name="a.csv"):
    Path(name).write_bytes(text.encode())
    return [(*example.texts, example.label) for example in read_examples(Path(name))]


def written(rows, separator=","):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "table",
    [
        [("text", "label"), *ROWS],
        [("Label", " Sentence "), *(row[::-1] for row in ROWS)],
        [("Reviews of 2024",), (), ("review", "Sentiment"), *ROWS[:2], ("", ""), *ROWS[2:], ()],
        [("", "id", "tweet", "class"), *((n, f"a{n}", *row) for n, row in enumerate(ROWS))],
        [("comment", "mood"), *ROWS],
        ROWS,
    ],
)
def test_a_table_gives_its_rows_however_it_is_saved(table, separator):
    assert read("\ufeff" + written(table, separator)) == ROWS


def test_stray_quotes_are_text_and_swallow_no_rows():
    rows = [('"opens here', "0"), ("plain", "1"), ('closes here"', "1"), ('a "word" within', "0")]
    lines = ["sentence\tlabel", *map("\t".join, rows)]
    assert read("\n".join(lines), "a.tsv") == rows
    assert read("\n".join(lines[:3]), "a.tsv") == rows[:2]
    mixed = 'text,label\n"one, two",0\n"open,1\nthree, four,1\n'
    assert read(mixed) == [("one, two", "0"), ('"open', "1"), ("three, four", "1")]


def test_a_label_y_is_not_a_header():
    rows = [("not this one", "n"), ("fine", "y"), ("bad", "n"), ("a good one", "y"), ("no", "n")]
    assert read(written(rows)) == read(written([("comment", "spam"), *rows])) == rows
    assert read(written([("x", "y"), *ROWS])) == ROWS


def test_pandas_columns_and_tensors(tokenizer):
    frame = pd.DataFrame({"a": ["w1", "w2"], "b": ["w3", "w4"], "y": [1, 0]}, index=[9, 4])
    valid = [("w5", "w6")], [torch.tensor(1)]
    data = texts((frame[["a", "b"]], frame.y), valid, tokenizer=tokenizer)
    assert (data.class_names, data.train.targets().tolist()) == (["0", "1"], [1, 0])
    with pytest.raises(InputError, match="example 1, has no label"):
        texts((frame.a, pd.Series(["pos", pd.NA], dtype="string")), tokenizer=tokenizer)


def test_empty_texts_are_counted(tokenizer, capsys):
    texts((["w1", " ", "w2"], [0, 1, 1]), (["w3"], [0]), tokenizer=tokenizer)
    assert "train, example 1, has no text (1 of 3 examples)" in capsys.readouterr().err


def test_a_last_row_of_totals_is_left_out(capsys):
    assert read("text,label\ntotal,1\nbad,0\nTotal:,1\n") == [("total", "1"), ("bad", "0")]
    assert "Left out line 4 of a.csv" in capsys.readouterr().err


def test_any_text_that_csv_writes_is_read_back():
    rng = random.Random(0)
    for _ in range(200):
        pieces = ["a", "b c", '"', ",", ";", "\t", "\n", "'", "é"]
        rows = [(f"x{''.join(rng.choices(pieces, k=4))}x", str(n % 2)) for n in range(4)]
        assert read(written([("text", "label"), *rows], rng.choice(",;\t"))) == rows


def test_json_lines_and_pairs():
    rows = [{"idx": 0, "premise": "w1", "hypothesis": "w2", "label": 1}, {}]
    rows[1] = {"Label": 0, "hypothesis": "w4", "premise": "w3"}
    expected = [("w1", "w2", "1"), ("w3", "w4", "0")]
    assert read("\n\n".join(map(json.dumps, rows)), "a.jsonl") == expected
    assert read(json.dumps(rows), "a.json") == expected


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("title,body,label\na,b,0\n", "a.csv", "columns title, body, label.*Name them text"),
        ("id,text,label\n1,a,0\n2,b\n", "a.csv", "line 3: 2 cells where there should be 3"),
        ("text,label\n,0\n,1\n", "a.csv", "line 2, has no text, and nor have most"),
        ("a1,good one,0\na2,bad one,1\na3,fine,0\n", "a.csv", "has no header, so it is not clear"),
        ('{"idx": 0, "text": "a b"}\n{"idx": 1, "text": "c d"}', "a.jsonl", "columns idx, text"),
        ('{"text": "a", "labels": [0, 1]}', "a.jsonl", "line 1: .0, 1. is not one text or one"),
        ("{}", "a.jsonl", "not clear what to read"),
        ("text,label\n", "a.csv", "has no examples"),
        ("just words\nand more\n", "a.txt", "Begin it with the line text,label"),
        ("text,label\na,0\nb,\n", "a.csv", "line 3, has no label"),
        ("text,label\na,0\nb,1\nc,yes\n", "a.csv", "line 4: the label 'yes' is not a number"),
        ('{"text": "a", "label": 0}\n{"text"', "a.jsonl", "line 2, is not JSON"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tokenizer, text, name, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        texts(name, tokenizer=tokenizer)


def test_words_are_numbered_alike_in_every_split(tokenizer):
    train = ["good", "bad", "w1"], ["Pos", "neg", " NEG"]
    data = texts(train, (["good w2 w3 w4"], ["pos"]), tokenizer=tokenizer, max_length=4)
    assert (data.class_names, data.train.targets().tolist()) == (["neg", "Pos"], [1, 0, 0])
    inputs, label = data.valid[0]
    assert (inputs["input_ids"].tolist(), int(label)) == ([2, 5, 9, 3], 1)
    with pytest.raises(InputError, match="valid, example 0: the label 'mixed' is not among"):
        texts(train, (["w1"], ["mixed"]), tokenizer=tokenizer)


def test_numbers_that_count_from_one_are_classes_and_fractions_are_regressed(tokenizer):
    sentences = [("w1", "w2"), ("w3", "w4"), ("w5", "w6")]
    data = texts((sentences, [1, 10.0, 2]), ([("w7", "w8")], [2]), tokenizer=tokenizer)
    assert (data.class_names, data.train.targets().tolist()) == (["1", "2", "10"], [0, 2, 1])
    assert data.valid[0][0]["token_type_ids"].tolist() == [0, 0, 0, 1, 1]
    data = texts((sentences, [0.5, 1, 2]), ([("w7", "w8")], [2]), tokenizer=tokenizer)
    assert (list(data.metrics), data.classes) == (["loss"], 1)


def test_sst2_has_its_published_sizes(sst2):
    counts = [len(read_examples(sst2 / f"{name}.tsv")) for name in ("train", "dev", "test")]
    assert counts == [67_349, 872, 1_821]

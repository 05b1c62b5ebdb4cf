"""One dataset, written in many ordinary forms and then edited at random."""

import csv
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.data.errors import DataError
from halfstep.data.readers import open_index
from tests.support.layouts import write
from tests.support.tables import records

CLASSES = ["sea lion", "yak", "éland"]
ROWS = [(f"images/img_{n:02}.jpg", CLASSES[n % 3], "val" if n % 4 == 3 else "train") for n in range(12)]
CAPTIONS = ["plain", 'a "quoted" word; a, b | c', "two\nlines", "one\r\nimages/img_00.jpg,yak,train\n# end", ""]
TITLES = ["", "Animals", "Image list", "Photos, May 2024", "# exported by a program", "Labels; version 2"]


@dataclass
class Saved:
    name: str
    content: bytes


@st.composite
def spelt(draw, *names):
    return draw(st.sampled_from([str.lower, str.upper, str.title]))(draw(st.sampled_from(names)))


@st.composite
def tables(draw):
    path = draw(st.sampled_from([str, str.upper, lambda p: p[7:], lambda p: p[:-4], lambda p: p.replace("/", "\\")]))
    split = draw(st.sampled_from([str, str.title, {"train": "training", "val": "validation"}.get]))
    columns = {
        draw(spelt("file", "file_name", "image", "path", "image_id")): [path(file) for file, _, _ in ROWS],
        draw(spelt("split", "partition", "set")): [split(each) for _, _, each in ROWS],
    }
    if draw(st.booleans()):
        columns[draw(spelt("label", "class", "class_name", "category"))] = [label for _, label, _ in ROWS]
        if draw(st.booleans()):
            columns["caption"] = [draw(st.sampled_from(CAPTIONS)) for _ in ROWS]
            columns["mask_path"] = [f"masks/{file[7:]}" for file, _, _ in ROWS]
    else:
        columns |= {name: [int(label == name) for _, label, _ in ROWS] for name in CLASSES}
    header = draw(st.permutations(list(columns)))
    body = list(zip(*(columns[heading] for heading in header), strict=True))
    kind = draw(st.sampled_from(["csv", "csv", "csv", "jsonl", "parquet"]))
    if kind != "csv":
        content = records(kind, [dict(zip(header, row, strict=True)) for row in body])
        return Saved(f"metadata.{kind}", content.encode() if kind == "jsonl" else content)

    ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = io.StringIO(newline="")
    text.write(draw(st.sampled_from(TITLES)) + ending)
    separator = draw(st.sampled_from(",;\t|"))
    quoting = csv.QUOTE_ALL if "caption" in columns else draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    last = [""] * draw(st.integers(0, 1))
    empty_row = draw(st.sampled_from(["", ending, separator * 2 + ending, " " + ending]))
    for number, row in enumerate([header, *body]):
        writer.writerow([*row, *last])
        text.write(empty_row if number % 5 == 0 else "")
    content = text.getvalue().rstrip(ending) if draw(st.booleans()) else text.getvalue()
    name = draw(spelt("labels.csv", "annotations.txt", "metadata.tsv"))
    return Saved(name, content.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("set")
    write(root, {name: "" for file, _, _ in ROWS for name in (file, f"masks/{file[7:]}")})

    def read(saved):
        (root / saved.name).write_bytes(saved.content)
        try:
            with tempfile.TemporaryDirectory() as cache:
                index = open_index(root, cache=Path(cache))
        finally:
            (root / saved.name).unlink()
        splits = {"train": index.train, "val": index.val}
        return [
            (file, index.classes[label], name)
            for name, split in splits.items()
            for file, label in zip(split.names, split.labels, strict=True)
        ]

    return read


@settings(max_examples=80)
@given(saved=tables())
def test_every_ordinary_form_reads_as_the_same_rows(saved, read):
    assert read(saved) == sorted(ROWS, key=lambda row: row[2])


INSERTS = [b"", b'"', b",", b";", b"\t", b" ", b"\n", b"\r", b"\0", b"\xff", b"{", b"[", b"/", b"..", b"# ", b"x" * 300]
EDITS = st.tuples(
    st.floats(0, 1), st.sampled_from([0, 1, 2, 20, 1000]), st.sampled_from(INSERTS) | st.binary(max_size=3)
)


@settings(max_examples=150)
@given(saved=tables(), edits=st.lists(EDITS, min_size=1, max_size=3))
def test_an_edited_table_reads_or_gets_one_clear_message(saved, edits, read):
    for place, removed, inserted in edits:
        at = int(place * len(saved.content))
        saved.content = saved.content[:at] + inserted + saved.content[at + removed :]
    try:
        rows, message = read(saved), None
    except DataError as error:
        rows, message = None, str(error)
    if message is None:
        assert not any(file.startswith("masks/") or not label for file, label, _ in rows)
    else:
        assert "/set" in message  # it names the file or the dataset
        assert message.count("\n") <= 1
        assert message.replace("\n", "").isprintable()
        assert len(message) < 1500

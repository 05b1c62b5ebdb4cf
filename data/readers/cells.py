"""Opens a table in any format as a header and rows of text cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import IMAGE_SUFFIXES, is_image
from halfstep.data.readers.headings import Header
from halfstep.data.readers.parquet import cell_of, read_records
from halfstep.data.readers.settings import Reading
from halfstep.data.text import decode

RECORD_SUFFIXES = (".jsonl", ".json", ".parquet")
BINARY_SUFFIXES = (".xlsx", ".xls", ".mat", ".npy")  # of tables that cannot be read
WORDS = " "  # as a separator, each word is a cell
PAIR = "pair"  # as a separator, a line is a path, spaces and a label, and either may hold spaces too

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_ROWS, _HEAD_CHARACTERS = 50, 2**16  # a table's form is judged by these
_PAIR = re.compile(rf"""(["']?)(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))\1\s+(.*)""", re.IGNORECASE)
_SPACES_AFTER_QUOTE = re.compile(r'" +(?=[,;|\t\r\n]|$)')

Line = tuple[int, list[str]]  # a row's line number, and its cells


class Cells(NamedTuple):
    header: list[str]  # empty if there is none
    rows: Iterable[Line]
    separator: str = ""


def read_cells(path: Path, reading: Reading, is_listed_image: Callable[[str], bool]) -> Cells | None:
    """None if it is no table of images. `is_listed_image` knows those whose suffix is left off."""
    suffix = path.suffix.lower()
    if suffix in BINARY_SUFFIXES:
        raise DataError(f"{path} is not a text file. Save it as CSV, and name that with data.labels.")
    if suffix == ".parquet":
        return _from_records(list(enumerate(read_records(path), 1)))
    text = decode(path.read_bytes(), reading.encoding, path)
    if suffix in RECORD_SUFFIXES:
        return _from_records(_json_records(text, path))
    head = io.StringIO(text[:_HEAD_CHARACTERS], newline="").readlines()
    heads = {each: list(islice(_rows(head, each, path), _HEAD_ROWS)) for each in (*_SEPARATORS, WORDS, PAIR)}
    form = _headed(heads, reading) or _bare(heads, is_image) or _bare(heads, is_listed_image)
    if not form:
        return Cells([], []) if _has_no_rows(heads, reading) else None
    lines = io.StringIO(_SPACES_AFTER_QUOTE.sub('"', text), newline="")
    rows = _rows(lines, form.separator, path, skip=form.skip, strict=True)
    return Cells(form.header, (row for row in rows if row[1] != form.header), form.separator)


def _has_no_rows(heads: dict[str, list[Line]], reading: Reading) -> bool:
    """As a failed export leaves a table: empty, or with only its header."""
    if len(heads[PAIR]) != 1:
        return not heads[PAIR]
    return any(Header(cells, reading).images for rows in heads.values() for _, cells in rows)


class _Form(NamedTuple):
    separator: str
    skip: int  # the lines of titles and of the header
    header: list[str]


def _headed(heads: dict[str, list[Line]], reading: Reading) -> _Form | None:
    """The header is the first row that names an image column, and is followed by rows of its width."""
    forms = []
    for separator in (*_SEPARATORS, WORDS):
        for number, cells in heads[separator]:
            if any(map(is_image, cells)):
                break
            if sum(map(bool, cells)) < 2 or not Header(cells, reading).images:
                continue
            actual = PAIR if separator == WORDS and len(cells) == 2 else separator
            widths = [len(row) for line, row in heads[actual] if line > number]
            # A spreadsheet may leave a row's last cells off, but words cannot be left off.
            if len(cells) in widths or (separator != WORDS and max(widths, default=0) > 1):
                forms.append(_Form(actual, number, cells))
    # A title may mention images too.
    with_labels = [form for form in forms if Header(form.header, reading).labels]
    return (with_labels or forms)[0] if forms else None


def _bare(heads: dict[str, list[Line]], names_image: Callable[[str], bool]) -> _Form | None:
    """For a table whose rows begin with no header, or with one that has none of the usual headings."""

    def rows_with_images(separator: str) -> list[Line]:
        return [(number, cells) for number, cells in heads[separator] if any(map(names_image, cells))]

    def count_pairs(separator: str) -> int:
        return sum(len(cells) > 1 for _, cells in rows_with_images(separator))

    separator = max((*_SEPARATORS, PAIR), key=count_pairs)
    if not count_pairs(separator):
        separator = PAIR
    rows = rows_with_images(separator)
    if not rows:
        return None
    first = rows[0][0]
    above = [(number, cells) for number, cells in heads[separator] if number < first]
    if separator == PAIR:
        # A line that ends in a label is no title, even if its image is missing or of an unknown kind.
        labels = {cells[-1] for _, cells in rows}
        first = next((number for number, cells in above if cells[-1] in labels), first)
    elif above and sum(map(bool, above[-1][1])) > 1:
        return _Form(separator, *above[-1])
    return _Form(separator, first - 1, [])


def _rows(lines: Iterable[str], separator: str, path: Path, skip: int = 0, strict: bool = False) -> Iterator[Line]:
    """Without empty rows, comments, and empty cells at a row's end."""
    number = 0  # of the last line that ended a row

    def uncommented() -> Iterator[str]:
        for count, line in enumerate(islice(lines, skip, None)):
            yield "\n" if count == number and line.startswith("# ") else line

    if separator == PAIR:
        rows: Iterable[Line] = enumerate(map(_pair, uncommented()), 1)
    else:
        reader = csv.reader(uncommented(), delimiter=separator, skipinitialspace=True, strict=strict)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    try:
        for number, cells in rows:
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield skip + number, cells
    except csv.Error:
        raise DataError(f"{path} has a stray quote at or after line {skip + number + 1}. Correct it.") from None


def _pair(line: str) -> list[str]:
    """The label keeps its quotes, which show that its words belong together."""
    words = line.split()
    if len(words) == 2 and is_image(words[0]):
        return words
    line = line.strip()
    if match := _PAIR.fullmatch(line):
        return [match[2], match[3]]
    if is_image(line) and not words[0].isdecimal():
        return [line]
    return [cell.strip('"') for cell in words[:1]] + line.split(maxsplit=1)[1:]


def _json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """One object a line, or an array of them."""
    number = 1
    records: list[tuple[int, Any]] = []
    try:
        if path.suffix.lower() == ".json" and text.lstrip().startswith("["):
            records += enumerate(json.loads(text), 1)
        elif path.suffix.lower() == ".json" and text.lstrip().startswith(("{\n", "{\r")):
            records.append((1, json.loads(text)))  # one object, indented
        else:
            for number, line in enumerate(io.StringIO(text, newline=""), 1):
                if line.strip():
                    records.append((number, json.loads(line)))
    except (ValueError, RecursionError) as error:
        raise DataError(f"line {number} of {path} is not a JSON object ({error}). Give each image one.") from None
    if path.suffix.lower() == ".json" and len(records) == 1:
        raise DataError(f"{path} is one JSON object, not a row for each image. Write a CSV file of `file,label` rows.")
    for number, record in records:
        if not isinstance(record, dict):
            raise DataError(f"row {number} of {path} is not a JSON object: {record!r:.80}. Give each image one.")
    return records


def _from_records(records: list[tuple[int, dict[str, Any]]]) -> Cells:
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = ((number, [cell_of(record.get(key)) for key in header]) for number, record in records if record)
    return Cells(header, rows)

"""Reads `image, label` rows as people, spreadsheets and Windows save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import IMAGE_SUFFIXES, SPLIT_WORDS, split_called, split_of_folder
from halfstep.data.text import read_lines

HEAD_LINES = 200  # a table's form is judged by this many lines

_SEPARATORS = ("\t", ",", ";", "|", " ")
# In order of preference, and names before numbers.
_LABEL_HEADINGS = ("classname", "labelname", "synset", "wnid", "label", "labels", "class", "category", "target")
_NUMBER_HEADINGS = ("classid", "labelid", "classindex", "categoryid")
_SPLIT_HEADINGS = ("split", "set", "subset")
_NO_LABEL = re.compile(r"|-1|\?|#?N/A|NULL|NaN|nan|#[A-Z/0]+[!?]")
_WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?")
_SEVERAL_NUMBERS = re.compile(r"\d+([\s,]+\d+)+|[1-9]\d?[.']\d{3}")
_SPACED = re.compile(rf"""(["']?)(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))\1\s+(.*)""", re.IGNORECASE)


class Row(NamedTuple):
    image: str
    label: str


@dataclass(frozen=True)
class Form:
    """How a table is laid out."""

    separator: str
    first_line: int  # titles and the header come before it
    header: list[str]
    image: int
    label: int
    split: int | None


def find_form(path: Path, lines: Sequence[str], is_image: Callable[[str], bool]) -> Form | None:
    """None unless some of the first lines hold an image and something else."""
    head = ["" if line.startswith("# ") else line for line in lines[:HEAD_LINES]]

    def examples(separator: str) -> dict[int, list[str]]:
        rows = {number: _cells(line, separator) for number, line in enumerate(head) if not line.startswith("#")}
        return {number: row for number, row in rows.items() if sum(map(bool, row)) > 1 and any(map(is_image, row))}

    separator = max(_SEPARATORS, key=lambda separator: len(examples(separator)))
    if not (rows := examples(separator)):
        return None
    above = [_cells(line, separator) for line in head[: min(rows)]]
    image = next(column for column, cell in enumerate(rows[min(rows)]) if is_image(cell))
    # An image without a label is not a title: the rows start there, and reading them will say what is wrong.
    first = next((number for number, row in enumerate(above) if any(map(is_image, row))), len(above))
    headings = _LABEL_HEADINGS + _NUMBER_HEADINGS
    header = next((row for row in reversed(above[:first]) if _column(row, headings) is not None), [])
    label = _column(header, headings)
    if label is None or label == image or separator == " ":
        others = {column for row in rows.values() for column, cell in enumerate(row) if cell} - {image}
        if len(others) > 1:
            raise DataError(f"{path} has several columns. Add a header that calls one of them `label`.")
        (label,) = others
    # A row with a known label is not a title either, even if its file is missing or of an unsupported kind.
    labels = {row[label] for row in rows.values() if len(row) > label} - {"", *header}
    labelled = (n for n, row in enumerate(above[:first]) if len(row) > label and row[label] in labels)
    first = next((n for n in labelled if not _numbers_the_columns(above[n])), first)
    split = _column(header, _SPLIT_HEADINGS)
    if split is None:
        columns = enumerate(zip(*rows.values(), strict=False))
        split = next((n for n, cells in columns if n != label and all(map(split_called, cells))), None)
    return Form(separator, first, header, image, label, split)


def _numbers_the_columns(row: list[str]) -> bool:
    """Whether it is a header of 0, 1, 2..., which pandas writes for unnamed columns."""
    cells = [cell for cell in row if cell]
    return cells == [str(column) for column in range(len(cells))]


def read_rows(
    path: Path, lines: Iterable[str], form: Form, is_image: Callable[[str], bool], split: str | None
) -> Iterator[Row]:
    """The rows of `split`, or all rows if that is None."""
    width = max(form.image, form.label, form.split or 0) + 1
    for number, line in enumerate(lines):
        cells = _cells(line, form.separator)
        if number < form.first_line or not any(cells) or cells == form.header:
            continue
        cells += [""] * (width - len(cells))
        image, label = cells[form.image], cells[form.label]
        if line.startswith("#") and (line.startswith("# ") or not is_image(image)):
            continue
        if (own := _split_of(cells, form) if split else None) not in (split, None):
            continue
        if problem := _problem(cells, form, is_image) or (own != split and "is not train, val or test"):
            raise DataError(f"line {number + 1} of {path} {problem}: {line[:80]!r}. Correct or remove it.")
        whole_number = _WHOLE_NUMBER.fullmatch(label)
        yield Row(image, whole_number[1] if whole_number else " ".join(label.split()))


def mentions_split(path: Path, form: Form, split: str) -> bool:
    """Whether a cell or a path names the split, which is far quicker to find out than whether any row is in it."""
    words = "|".join(word for word, meant in SPLIT_WORDS.items() if meant == split)
    cell = rf'[\n{form.separator}][ "]*({words})[ "]*[\n{form.separator}]'
    folder = rf"\b({words})[-\w ]*[/\\]"
    text = "\n".join([*read_lines(path), ""])
    return re.search(folder if form.split is None else cell, text, re.IGNORECASE) is not None


def _split_of(cells: list[str], form: Form) -> str | None:
    """By its column, or else by the folder that its path starts in."""
    if form.split is not None:
        return split_called(cells[form.split])
    folder, slash, _ = cells[form.image].replace("\\", "/").removeprefix("./").partition("/")
    return (slash and split_of_folder(folder)) or "train"


def _problem(cells: list[str], form: Form, is_image: Callable[[str], bool]) -> str | None:
    label = cells[form.label]
    if not is_image(cells[form.image]):
        return "is not an image and its label"
    if _NO_LABEL.fullmatch(label):
        return "has no label"
    if any(cells[max(len(form.header), form.image + 1, form.label + 1) :]):
        return "has more columns than the others"
    if _SEVERAL_NUMBERS.fullmatch(label) and not _WHOLE_NUMBER.fullmatch(label):
        return "has several labels, or a number with a thousands mark"
    return None


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        # The path ends at its suffix, so that both it and the label may hold spaces.
        spaced = _SPACED.fullmatch(line.strip())
        unlabelled = line.strip().lower().endswith(IMAGE_SUFFIXES) and not line.split()[0].isdecimal()
        cells = list(spaced.group(2, 3)) if spaced else [line] if unlabelled else line.split(maxsplit=1)
        cells = [cell.strip('"') for cell in cells]
    elif '"' in line:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _column(header: list[str], headings: Sequence[str]) -> int | None:
    plain = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    return next((plain.index(heading) for heading in headings if heading in plain), None)

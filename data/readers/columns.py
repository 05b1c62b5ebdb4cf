"""From a table's cells to rows of image, label and split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED
from halfstep.data.indexing.names import SPLIT_WORDS, SYNSET, is_image, split_called, split_key, split_mentioned
from halfstep.data.readers import headings
from halfstep.data.readers.cells import PAIR, WORDS, Cells
from halfstep.data.readers.settings import NO_COLUMN, Reading, setting

_YES, _NO = {"1", "1.0", "true", "t", "yes", "y", "x"}, {"", "0", "0.0", "false", "f", "no", "n"}
_OR_FOLDERS = " To take class folders and leave the table unread, set data.labels=folders."
_ADD_HEADER = "Add a header line that calls one column `file` and one `label`, such as `file label width`."

TableRow = tuple[str, str | None, str]  # image, label and split. The label is None if the table has none


def rows_of(cells: Cells, path: Path, reading: Reading) -> Iterator[TableRow]:
    return _headed_rows(cells, path, reading) if cells.header else _bare_rows(cells, path)


def _bare_rows(table: Cells, path: Path) -> Iterator[TableRow]:
    for number, cells in table.rows:
        if len(cells) != 2 or " " in cells[1]:
            cells = _without_boxes([cell for cell in cells if cell])
        if len(cells) > 2:
            raise DataError(
                f"line {number} of {path} has {len(cells)} cells, and no header: {cells!r:.80}. {_ADD_HEADER}"
            )
        if len(cells) == 1:
            yield cells[0], None, UNSTATED
        elif is_image(cells[1]) and not is_image(cells[0]):
            yield cells[1], cells[0], UNSTATED
        else:
            yield cells[0], cells[1], UNSTATED


def _without_boxes(cells: list[str]) -> list[str]:
    """Only a synset can be the label of `val_0.JPEG n03444034 0 32 44 62`, as Tiny ImageNet has it."""
    words = " ".join(cells[1:]).split()
    if words and SYNSET.fullmatch(words[0]) and all(map(str.isdecimal, words[1:])):
        return [cells[0], words[0]]
    return cells


def check_words_are_one_label(table: Cells, images: Sequence[str], labels: Sequence[str], path: Path) -> None:
    """With no header, `daisy 640` may be a label and a width. It cannot if other labels have only one word."""
    distinct = set(labels) - {""}
    if table.header or table.separator != PAIR or not distinct:
        return
    if any(len(label.split()) == 1 or label.startswith('"') for label in distinct):
        return
    if not all(label in image for image, label in zip(images, labels, strict=True)):
        raise DataError(
            f"in {path}, {min(distinct)!r} may be one label or several columns. {_ADD_HEADER} "
            "If all of it is the label, add `file label`."
        )


def _headed_rows(table: Cells, path: Path, reading: Reading) -> Iterator[TableRow]:
    header = table.header
    image = headings.the_column(headings.image_columns(header, reading), "image", header, path, _OR_FOLDERS)
    splits = headings.split_columns(header, reading)
    is_stated = reading.split_column not in (None, NO_COLUMN)
    if (splits or is_stated) and not (splits and headings.flagged_split(header[splits[0]])):
        headings.the_column(splits, "split", header, path)
    others = [column for column, heading in enumerate(header) if heading and column not in (image, *splits)]
    labels = headings.label_columns(header, reading)
    label = None
    if labels or reading.label_column or len(others) == 1:
        label = headings.the_column(labels, "label", header, path, _OR_FOLDERS)
        others = [column for column in range(len(header)) if column not in (image, label, *splits)]
    split_of = _SplitOfRow(header, splits, path, reading)
    split_names = defaultdict[int, set[str]](set)
    for number, cells in table.rows:
        if len(cells) > len(header) or (table.separator == WORDS and len(cells) < len(header)):
            raise DataError(
                f"line {number} of {path} has {len(cells)} cells, and its header {len(header)}: {cells!r:.80}. "
                "Correct it, and put quotes around a cell that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
        if label is None:
            yield cells[image], _one_hot(header, cells, others, path) if others else None, split_of(number, cells)
            continue
        for column in others:
            if table.separator == WORDS and not reading.label_column:
                _check_own_column(header, label, column, cells[column], path)
            if split := SPLIT_WORDS.get(cells[column].lower().removesuffix("_set")):
                split_names[column].add(split)
        yield cells[image], cells[label], split_of(number, cells)
    for column, found in split_names.items():
        if not splits and not reading.split_column and (len(found) > 1 or "test" in found):
            raise DataError(
                f"the column {header[column]!r} of {path} holds names of splits, and would not be read. To divide the "
                f"rows by it, set {setting('split_column', header[column])}; otherwise data.split_column=none."
            )


def _one_hot(header: list[str], cells: list[str], columns: list[int], path: Path) -> str:
    values = {column: cells[column].lower() for column in columns}
    if not set(values.values()) <= {"", "0", "0.0", "false", "1", "1.0", "true"}:
        headings.the_column([], "label", header, path, _OR_FOLDERS)
    return ";".join(header[column] for column, value in values.items() if value in _YES)


def _check_own_column(header: list[str], label: int, column: int, cell: str, path: Path) -> None:
    """Under `image class id`, the row `1.jpg red rose` has a label of two words, or a label and an id."""
    joined = headings.plain(" ".join(header[each] for each in sorted((label, column))))
    if joined in headings.LABEL_HEADINGS or not cell.replace(".", "", 1).isdecimal():
        raise DataError(
            f"in {path}, spaces separate the columns, so {cell!r} may be part of the label. If it is, make the header "
            f"`file label`. If it is not, set {setting('label_column', header[label])}."
        )


class _SplitOfRow:
    def __init__(self, header: list[str], columns: list[int], path: Path, reading: Reading) -> None:
        self._header, self._columns, self._path, self._val = header, columns, path, reading.val
        self._known: dict[tuple[str, ...], str] = {(): UNSTATED}

    def __call__(self, number: int, cells: list[str]) -> str:
        values = tuple(cells[column] for column in self._columns)
        if values not in self._known:
            if not (split := self._split_for(values)):
                heading = self._header[self._columns[0]]
                raise DataError(
                    f"line {number} of {self._path} is not train, val or test: it has {', '.join(values)!r:.80} under "
                    f"{heading!r}. Correct it, or validate on such rows with data.val_split=NAME. If that column "
                    "holds no splits, set data.split_column=none."
                )
            self._known[values] = split
        return self._known[values]

    def _split_for(self, values: tuple[str, ...]) -> str | None:
        flags = [headings.flagged_split(self._header[column]) for column in self._columns]
        if not flags[0]:
            if split_key(values[0]) == self._val:
                return self._val
            return split_called(values[0]) or ("test" if split_mentioned(values[0]) == "test" else None)
        raised = {split: value.lower() for split, value in zip(flags, values, strict=True) if value.lower() not in _NO}
        if not raised:
            return "test" if "train" in flags else "train"
        return next(iter(raised)) if len(raised) == 1 and _YES.issuperset(raised.values()) else None

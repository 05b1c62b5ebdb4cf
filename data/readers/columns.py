"""From a table's cells to columns of images, labels and splits."""

import sys
from pathlib import Path
from typing import NamedTuple

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED
from halfstep.data.indexing.names import SPLIT_WORDS, SYNSET, is_image, is_junk, split_called, split_mentioned
from halfstep.data.readers.cells import PAIR, WORDS, Cells
from halfstep.data.readers.headings import LABEL_HEADINGS, Header, flagged_split, plain
from halfstep.data.readers.settings import NO_COLUMN, Reading, setting

_YES, _NO = {"1", "1.0", "true", "t", "yes", "y", "x"}, {"", "0", "0.0", "false", "f", "no", "n"}
_ONE_HOT = {"", "0", "0.0", "false", "1", "1.0", "true"}
_OR_FOLDERS = " To take class folders and leave the table unread, set data.labels=folders."
_ADD_HEADER = "Add a header line that calls one column `file` and one `label`, such as `file label width`."


class Rows(NamedTuple):
    """Lists of one length. Labels and splits are empty strings if the table has none."""

    images: list[str]
    labels: list[str]
    splits: list[str]


def bare_rows(table: Cells, path: Path) -> Rows:
    """With no header, a row is an image and its label, in either order."""
    images, labels = [], []
    for number, cells in table.rows:
        if len(cells) != 2 or " " in cells[1]:
            cells = _without_box([cell for cell in cells if cell])
        if len(cells) > 2:
            raise DataError(
                f"line {number} of {path} has {len(cells)} cells, and no header: {cells!r:.80}. {_ADD_HEADER}"
            )
        image, label = cells if len(cells) == 2 else (cells[0], "")
        if is_image(label) and not is_image(image):
            image, label = label, image
        if not _is_leftover(image):
            images.append(image)
            labels.append(sys.intern(label))
    return Rows(images, labels, [UNSTATED] * len(images))


def _without_box(cells: list[str]) -> list[str]:
    """Only a synset can be the label of `val_0.JPEG n03444034 0 32 44 62`, as Tiny ImageNet has it."""
    words = " ".join(cells[1:]).split()
    if words and SYNSET.fullmatch(words[0]) and all(map(str.isdecimal, words[1:])):
        return [cells[0], words[0]]
    return cells


def check_words_are_one_label(table: Cells, rows: Rows, path: Path) -> None:
    """With no header, `daisy 640` may be a label and a width. It cannot if other labels have only one word."""
    labels = set(rows.labels) - {""}
    if table.header or table.separator != PAIR or not labels:
        return
    if any(len(label.split()) == 1 or label.startswith('"') for label in labels):
        return
    if not all(label in image for image, label in zip(rows.images, rows.labels, strict=True)):
        raise DataError(
            f"in {path}, {min(labels)!r} may be one label or several columns. {_ADD_HEADER} "
            "If all of it is the label, add `file label`."
        )


def headed_rows(table: Cells, path: Path, reading: Reading) -> Rows:
    header = Header(table.header, reading)
    image = header.the_only(header.images, "image", path, _OR_FOLDERS)
    columns = _by_column(table, image, path)
    splits = _splits(header, columns, path)
    others = [column for column, name in enumerate(header.names) if name and column not in (image, *header.splits)]
    if not (header.labels or reading.label_column or others):
        return Rows(columns[image], [""] * len(splits), splits)
    if not (header.labels or reading.label_column) and _are_one_hot([columns[column] for column in others]):
        labels = _one_hot_labels({header.names[column]: columns[column] for column in others})
    else:
        label = header.the_only(header.labels, "label", path, _OR_FOLDERS)
        labels = columns[label]
        for column in sorted(set(range(len(columns))) - {image, label, *header.splits}):
            _check_no_splits(header, column, set(columns[column]), path)
            if table.separator == WORDS and not reading.label_column:
                _check_no_part_of_label(header, label, column, columns[column], path)
    if labels and not any(labels):
        raise DataError(f"no row of {path} has a label. Fill its column in, or name another with data.label_column.")
    return Rows(columns[image], labels, splits)


def _by_column(table: Cells, image: int, path: Path) -> list[list[str]]:
    width = len(table.header)
    columns: list[list[str]] = [[] for _ in range(width)]
    for number, cells in table.rows:
        if len(cells) > width or (table.separator == WORDS and len(cells) < width):
            raise DataError(
                f"line {number} of {path} has {len(cells)} cells, and its header {width}: {cells!r:.80}. "
                "Correct it, and put quotes around a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        if not _is_leftover(cells[image]):
            for column, cell in enumerate(cells):
                columns[column].append(cell if column == image else sys.intern(cell))  # most values repeat
    return columns


def _is_leftover(path: str) -> bool:
    """A hidden file that a table names is meant, unless it is macOS's `._` twin of another."""
    folder, _, name = path.replace("\\", "/").rpartition("/")
    return name.startswith("._") or is_junk(f"{folder.rpartition('/')[2]}/")


def _are_one_hot(columns: list[list[str]]) -> bool:
    return len(columns) > 1 and all(cell.lower() in _ONE_HOT for cells in columns for cell in set(cells))


def _one_hot_labels(columns: dict[str, list[str]]) -> list[str]:
    """Several ones in a row give several labels, which are refused later, like any others."""
    labels = []
    for row in zip(*columns.values(), strict=True):
        labels.append(";".join(name for name, cell in zip(columns, row, strict=True) if cell.lower() in _YES))
    return labels


def _check_no_splits(header: Header, column: int, cells: set[str], path: Path) -> None:
    splits = {SPLIT_WORDS.get(cell.lower().removesuffix("_set")) for cell in cells} - {None}
    if "train" in splits and all(split_mentioned(cell) for cell in cells if cell):  # as `PublicTest` does
        splits |= set(map(split_mentioned, cells)) - {None}
    if not (header.splits or header.reading.split_column) and (len(splits) > 1 or "test" in splits):
        name = header.names[column]
        raise DataError(
            f"the column {name!r} of {path} holds names of splits, and would not be read. To divide the rows by it, "
            f"set {setting('split_column', name)}; otherwise data.split_column=none."
        )


def _check_no_part_of_label(header: Header, label: int, column: int, cells: list[str], path: Path) -> None:
    """Under `image class id`, the row `1.jpg red rose` has a label of two words, or a label and an id."""
    may_be_one_heading = plain(header.names[min(label, column)] + header.names[max(label, column)]) in LABEL_HEADINGS
    for cell in cells:
        if may_be_one_heading or not cell.replace(".", "", 1).isdecimal():
            raise DataError(
                f"in {path}, spaces separate the columns, so {cell!r} may be part of the label. If it is, make the "
                f"header `file label`. If it is not, set {setting('label_column', header.names[label])}."
            )


def _splits(header: Header, columns: list[list[str]], path: Path) -> list[str]:
    if not header.splits and header.reading.split_column in (None, NO_COLUMN):
        return [UNSTATED] * len(columns[0])
    flags = [flagged_split(header.names[column]) for column in header.splits]
    if not any(flags):
        header.the_only(header.splits, "split", path)
    rows = list(zip(*(columns[column] for column in header.splits), strict=True))
    split_of = {}
    for cells in dict.fromkeys(rows):
        split = _flagged(flags, cells) if any(flags) else _named(cells[0], header.reading.val)
        if not split and header.reading.split_column and header.reading.val_split and not any(flags):
            split = cells[0]  # the settings leave no doubt, so it is one more split that is not used
        if not split:
            name = header.names[header.splits[0]]
            raise DataError(
                f"{path} has {', '.join(cells)!r:.80} under {name!r}, which is not train, val or test. Rename it, or "
                f"validate on such rows with data.val_split=NAME. To leave them out, set both data.val_split and "
                f"{setting('split_column', name)}. If that column holds no splits, set data.split_column=none."
            )
        split_of[cells] = split
    return [split_of[cells] for cells in rows]


def _named(cell: str, val: str) -> str | None:
    if cell.lower() == val:
        return val
    return split_called(cell) or ("test" if split_mentioned(cell) == "test" else None)


def _flagged(flags: list[str | None], cells: tuple[str, ...]) -> str | None:
    """The split of a row that has these cells under headings such as `is_test`."""
    raised = [(split, cell.lower()) for split, cell in zip(flags, cells, strict=True) if cell.lower() not in _NO]
    if not raised:
        return "test" if "train" in flags else "train"
    split, cell = raised[0]
    return split if len(raised) == 1 and cell in _YES else None

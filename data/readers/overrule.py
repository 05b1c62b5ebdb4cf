"""Decides between a list and the class folders that it points into."""

import os
import re

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import canonical, split_of_folder
from halfstep.data.indexing.tables import Form, labelled_rows
from halfstep.data.readers.finder import IMAGE_FOLDERS, Finder
from halfstep.data.readers.list_file import ListFile
from halfstep.data.readers.tree import Tree

_NO_CLASS = {"", *IMAGE_FOLDERS}


def overrules(table: ListFile, folder: Tree) -> bool:
    """Whether it plainly holds labels, and gives the images in `folder` other classes or splits than their folders."""
    if not table.lines:  # or raises: a file that cannot be parsed may well hold labels
        return False
    try:
        form = table.whole_form
    except DataError:  # no column is plainly the label, so the file is named as not used
        return False
    if not form:
        return False
    own = split_of_folder(folder.path.name) or "train"
    rows = _rows_in(folder, table, form, own)
    pairs = {(name, label) for name, label, _ in rows if label}
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    if not (form.label_columns or form.label is None or names <= _NO_CLASS):  # it may hold captions, or widths
        return False
    if form.states_splits and {own} < {split for *_, split in rows}:
        return True
    if all(map(str.isdecimal, labels)) and names.isdisjoint(_NO_CLASS):
        return not len(names) == len(labels) == len(pairs)
    return any(_letters(name) != _letters(label) for name, label in pairs)


def _rows_in(folder: Tree, table: ListFile, form: Form, own: str) -> set[tuple[str, str, str | None]]:
    """The class folder, label and split of the rows whose images are in `folder`."""
    rows = list(zip(labelled_rows(table.lines, form), table.splits, strict=False))
    images = [row.image for row, split in rows if table.named_for or split == own]
    if not (base := Finder(table.bases).best_base(images)):
        return set()
    if base == folder.path != table.path.parent:  # its other rows start in other splits' folders
        rows = [(row, split) for row, split in rows if split == own]
    written = {(image.replace("\\", "/").rpartition("/")[0], label, split) for (image, label), split in rows}
    tops = {inner: os.path.relpath(base / inner, folder.path).partition("/")[0] for inner, *_ in written}
    return {(tops[inner].removeprefix("."), label, split) for inner, label, split in written if tops[inner] != ".."}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", canonical(name).casefold())

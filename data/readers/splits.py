"""Which split each of a table's rows is in. A column, the table's name and an image's folder may each say."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED
from halfstep.data.indexing.names import split_called, split_key, split_mentioned
from halfstep.data.readers.columns import Rows
from halfstep.data.readers.settings import NO_COLUMN, Reading

_LEAST_SHARE = 0.01  # of the rows. Fewer are images that happen to have such a word in their names
_SETTLE = (
    "State each row's split in a column called `split`, and set data.split_column=split. "
    "To train on all of them, set data.split_column=none."
)


def settle_splits(rows: Rows, by_name: str, path: Path, reading: Reading) -> list[str]:
    """A column comes before the table's name, and that before a folder, so either may set training images aside.

    But no image is trained on that any of them gives to another split, unless data.split_column says which to follow.
    """
    has_column = any(rows.splits)
    if reading.split_column == NO_COLUMN or (reading.split_column and has_column):
        return [by_column or by_name for by_column in rows.splits]
    split_of_folder = _splits_of_folders(rows, reading.val)
    splits = []
    for image, by_column in zip(rows.images, rows.splits, strict=True):
        by_folder = split_of_folder[image.rpartition("/")[0]]
        split = by_column or by_name or by_folder
        for other in (by_name, by_folder):
            if split == "train" and other not in ("train", UNSTATED):
                raise DataError(f"{path} makes {image} a training image, but a name says it is {other}.\n{_SETTLE}")
        splits.append(split)
    training = (
        (image, label)
        for image, label, split in zip(rows.images, rows.labels, splits, strict=True)
        if split in ("train", UNSTATED)
    )
    if not has_column and (example := looks_held_out(training)):
        raise DataError(f"{path} lists images such as {example}, which look like a test or validation set.\n{_SETTLE}")
    return splits


def _splits_of_folders(rows: Rows, val: str) -> dict[str, str]:
    pairs = {(image.rpartition("/")[0], label) for image, label in zip(rows.images, rows.labels, strict=True)}
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs} - {""}
    absolute = list(filter(os.path.isabs, folders))
    above_dataset = os.path.commonpath(absolute) if absolute else ""
    are_classes = len(pairs) == len(folders) == len(labels) > 1
    exact, loose = {}, {}
    for folder, label in sorted(pairs):
        names = folder.removeprefix(above_dataset).split("/")
        if are_classes or names[-1] == label:  # a class may be called `train` or `valid`
            names.pop()
        called = [split_key(name) for name in names if split_called(name) or name.lower() == val]
        exact[folder] = called[0] if called else UNSTATED
        loose[folder] = next(filter(None, map(split_mentioned, names)), UNSTATED)
    # Names such as `train2017` and `val2017` count if they divide all the rows.
    loose_divides_all = all(loose.values()) and {"train"} < set(loose.values())
    return loose if loose_divides_all and not all(exact.values()) else exact


def looks_held_out(rows: Iterable[Sequence[str]]) -> str | None:
    """Among these pairs of image and label, one of what seems to be a test or validation set: `images_test/1.jpg`.

    A class such as `test_tube` has the word in all its paths, so it takes several classes with paths of both kinds.
    Or one whose name does not explain the word, as when the test images are all called `unknown`.
    """
    marked = defaultdict[str, list[str]](list)
    unmarked, total = set(), 0
    for image, label in rows:
        total += 1
        if _is_marked(image):
            marked[label].append(image)
        else:
            unmarked.add(label)
    mixed = [marked[label] for label in marked if label in unmarked]
    apart = [marked[label] for label in marked if unmarked and label not in unmarked and not _explains_mark(label)]
    suspects = apart + mixed if len(mixed) > 1 else apart
    return suspects[0][0] if suspects and sum(map(len, suspects)) >= _LEAST_SHARE * total else None


def _explains_mark(label: str) -> bool:
    return not label or label.isdecimal() or split_mentioned(label) is not None


def _is_marked(image: str) -> bool:
    lower = image.lower()
    if "test" not in lower and "val" not in lower:  # which is far quicker than finding its words
        return False
    *folders, name = image.split("/")
    if split_mentioned(name) == "test":  # not val, which ImageNet and COCO put in file names
        return True
    return any(split_mentioned(folder) in ("test", "val") for folder in folders)

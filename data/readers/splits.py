"""Which split each of a table's rows is in. A column, the table's name and an image's folder may each say."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED
from halfstep.data.indexing.names import split_called, split_key, split_mentioned
from halfstep.data.readers.settings import NO_COLUMN, Reading

_LEAST_SHARE = 0.01  # of the rows. Fewer are images that happen to have such a word in their names
_SETTLE = (
    "State each row's split in a column called `split`, and set data.split_column=split. "
    "To train on all of them, set data.split_column=none."
)


def settle_splits(
    images: Sequence[str], labels: Sequence[str], in_column: list[str], named_for: str, path: Path, reading: Reading
) -> list[str]:
    """A column comes before the table's name, and that before a folder, so either may set training images aside.

    But no image is trained on that any of them gives to another split, unless data.split_column says which to follow.
    """
    if reading.split_column == NO_COLUMN or (reading.split_column and any(in_column)):
        return [stated or named_for for stated in in_column]
    folders = [image.rpartition("/")[0] for image in images]
    by_folder = _splits_of_folders(folders, labels, reading.val)
    splits = []
    for image, stated, folder in zip(images, in_column, folders, strict=True):
        split = stated or named_for or by_folder[folder]
        if split == "train" and (other := ({named_for, by_folder[folder]} - {"train", UNSTATED})):
            raise DataError(
                f"{path} makes {image} a training image, but a name says that it is {min(other)}.\n{_SETTLE}"
            )
        splits.append(split)
    if not any(in_column):
        training = [row for row, split in enumerate(splits) if split in ("train", UNSTATED)]
        example = looks_held_out([images[row] for row in training], [labels[row] for row in training])
        if example:
            raise DataError(
                f"{path} lists images such as {example}, which look like a test or validation set.\n{_SETTLE}"
            )
    return splits


def _splits_of_folders(folders: Iterable[str], labels: Iterable[str], val: str) -> dict[str, str]:
    pairs = set(zip(folders, labels, strict=True))
    distinct = {folder for folder, _ in pairs}
    above = _above(distinct)
    parts = {folder: folder.removeprefix(above).split("/") for folder in distinct}
    # A class may be called `train` or `valid`.
    are_classes = len(pairs) == len(distinct) == len({label for _, label in pairs} - {""})
    for folder, label in pairs:
        if parts[folder] and ((are_classes and len(pairs) > 1) or parts[folder][-1] == label):
            parts[folder].pop()
    exact = {
        folder: _first(split_key(name) for name in names if split_called(name) or name.lower() == val)
        for folder, names in parts.items()
    }
    # Names such as `train2017` and `val2017` count if they divide all the rows.
    loose = {folder: _first(map(split_mentioned, names)) for folder, names in parts.items()}
    divides_all = all(loose.values()) and {"train"} < set(loose.values())
    return loose if divides_all and not all(exact.values()) else exact


def looks_held_out(images: Sequence[str], labels: Sequence[str]) -> str | None:
    """An image of what seems to be a test or validation set among these, such as `images_test/1.jpg`.

    A class such as `test_tube` has the word in all its paths, so only classes with paths of both kinds count.
    """
    marked = defaultdict[str, list[str]](list)
    unmarked = set()
    for image, label in zip(images, labels, strict=True):
        lower = image.lower()
        if ("test" in lower or "val" in lower) and _is_marked(image):
            marked[label].append(image)
        else:
            unmarked.add(label)
    mixed = [marked[label] for label in marked if label in unmarked]
    is_a_set = len(mixed) > 1 and sum(map(len, mixed)) >= _LEAST_SHARE * len(images)
    return mixed[0][0] if is_a_set else None


def _is_marked(image: str) -> bool:
    *folders, name = image.split("/")
    if split_mentioned(name) == "test":  # not val, which ImageNet and COCO put in file names
        return True
    return any(split_mentioned(folder) in ("test", "val") for folder in folders)


def _above(folders: Iterable[str]) -> str:
    """The folders above the dataset say nothing about it."""
    absolute = [folder for folder in folders if os.path.isabs(folder)]
    return os.path.commonpath(absolute) if absolute else ""


def _first(splits: Iterable[str | None]) -> str:
    return next(filter(None, splits), UNSTATED)

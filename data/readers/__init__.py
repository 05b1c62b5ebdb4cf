"""Reads a dataset in place. A file states its labels and splits, a setting states them, or the run stops."""

from collections.abc import Collection, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.index import Index
from halfstep.data.indexing.holdout import hold_out
from halfstep.data.indexing.listing import Found
from halfstep.data.indexing.names import quoted, some_of
from halfstep.data.readers.classes import Classes
from halfstep.data.readers.detect import Splits
from halfstep.data.readers.folders import ClassFolders
from halfstep.data.readers.names_file import name_files
from halfstep.data.readers.numbers import is_numbered
from halfstep.data.readers.packed import Packed
from halfstep.data.readers.parquet import ParquetFiles
from halfstep.data.readers.settings import Reading
from halfstep.data.readers.unread import check_unread
from halfstep.data.waiting import watched

_NOTHING_STATED = Reading()


def open_index(
    root: Path,
    reading: Reading = _NOTHING_STATED,
    *,
    cache: Path,
    holdout: float | None = None,
    classes: Sequence[str] | None = None,
    need: Collection[str] = ("train", "val"),
    allow_parquet: bool = False,
) -> Index:
    """Any number of processes may call this at once: one scans the files, and the rest read its result from `cache`.

    `need` names the splits that must exist, and no other is indexed; empty, it takes whatever is there.
    `holdout` validates on that share of the training set, in place of any validation split.
    `classes` are what labels are matched to, by name; by default they are the training set's.
    `allow_parquet` is for packing, which reads in order. A split in parquet files cannot `read` one sample.
    """
    if holdout is not None and not 0 < holdout < 1:
        raise DataError(f"data.holdout={holdout} is not a share of the training set. Give one such as 0.1.")
    need = {"train"} if holdout else set(need)
    try:
        root = watched(root.resolve)()
        if not watched(root.is_dir)():
            raise DataError(f"{root} is not a folder. Give the folder that holds the dataset.")
        index = _index(Splits(root, reading, cache, need), need, classes, allow_parquet)
    except OSError as error:
        raise DataError(f"cannot read {error.filename or root}: {error.strerror or error}.") from error
    if holdout and index.train:
        layout = f"{index.layout}, with {holdout * 100:g}% of the training images held out for validation"
        return Index(layout, index.classes, *hold_out(index.train, holdout))
    return index


def check_trainable(index: Index, root: Path) -> None:
    if index.train and len(index.classes) == 1:  # it would train to 100%, and mean nothing
        raise DataError(
            f"{root} has only one class, {quoted(index.classes[0])}. Give data.root a folder for each class, or name a "
            "table of labels with data.labels. For a public set in a format of its own, try data=torchvision."
        )


def _index(splits: Splits, need: set[str], given: Sequence[str] | None, allow_parquet: bool) -> Index:
    root, val = splits.root, splits.reading.val
    found = {}  # by "train" or "val", whatever the dataset calls the latter
    for name, split in (("train", "train"), ("val", val)):
        if (name in need or not need) and (each := splits.find(split)):
            found[name] = each
    if ("train" in need and "train" not in found) or not (need or found):
        raise DataError(
            f"{root} has no training split. Rename or link its folder as `train`, or its list as `train.csv`. "
            "Or only evaluate, with mode=eval."
        )
    if not allow_parquet and any(isinstance(source, ParquetFiles) for source, _ in found.values()):
        raise DataError(
            f"{root} holds parquet files, which cannot be read in random order. "
            f"Convert them once with `halfstep pack {root} NEW_FOLDER`."
        )
    unused = _unused(splits, found)
    are_folders = all(isinstance(source, ClassFolders) for source, _ in found.values())
    if splits.reading.label_column and "train" in found and are_folders:
        raise DataError(f"data.label_column is set, but no table in {root} is read. Name one with data.labels.")
    classes = Classes(splits, given)
    labelled = {name: classes.label(each, is_training=name == "train") for name, each in found.items()}
    index = Index(_layout(found, splits.reading, unused), classes.names, labelled.get("train"), labelled.get("val"))
    if "train" in need:
        check_trainable(index, root)
    if not index.val and ("val" in need or (splits.reading.val_split and not need)):
        raise _no_validation(splits)
    return index


@watched
def _unused(splits: Splits, found: dict[str, Found]) -> list[str]:
    if splits.reading.dataset or all(isinstance(source, Packed) for source, _ in found.values()):
        return []
    read = splits.lists.accounted_for(in_use=[splits.reading.val if name == "val" else name for name in found])
    if any(map(is_numbered, found.values())):
        read.update(name_files(splits.root))
    return check_unread(splits.tree, list(found.values()), read, splits.reading)


def _layout(found: dict[str, Found], reading: Reading, unused: list[str]) -> str:
    phrases = {
        name: source.layout + (f" ({each.remark})" if each.remark else "") for name, (source, each) in found.items()
    }
    parts = [f"{name}: {phrase}" for name, phrase in phrases.items()]
    if len(set(phrases.values())) == 1:
        parts = list(phrases.values())[:1]
    if "val" in found and reading.val != "val":
        parts.append(f"validating on {quoted(reading.val)}")
    if unused:
        parts.append(f"not used: {some_of(unused)}")
    return "; ".join(parts)


def _no_validation(splits: Splits) -> DataError:
    if splits.reading.val_split:
        return DataError(
            f"{splits.root} has no split called {quoted(splits.reading.val_split)}, which data.val_split names."
        )
    return DataError(
        f"{splits.root} has no validation split: no folder or list is called val, valid or validation. Hold out a "
        "tenth of the training images with data.holdout=0.1, or, if it has a labelled test split, set "
        "data.val_split=test."
    )

"""Finds out how a dataset is stored, and indexes it in place. Each layout has a module here."""

from collections.abc import Collection, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.index import Index
from halfstep.data.indexing.holdout import hold_out
from halfstep.data.readers.classes import assemble
from halfstep.data.readers.detect import find_sources
from halfstep.data.readers.others import find_others
from halfstep.data.readers.parquet import ParquetFiles
from halfstep.data.waiting import watched


def open_index(
    root: Path,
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
        sources = find_sources(root, need)
        if not allow_parquet and any(isinstance(source, ParquetFiles) for source in sources.values()):
            raise DataError(
                f"{root} holds parquet files, which cannot be read in random order. "
                f"Convert them once with `halfstep pack {root} NEW_FOLDER`."
            )
        if "train" in need - sources.keys():
            raise DataError(f"{root} has no training split. Add one, or only evaluate with mode=eval.")
        wanted = (need or sources.keys()) & sources.keys()
        index = assemble(root, sources, wanted, classes, cache, find_others(root, sources.values()))
        if "train" in need and len(index.classes) == 1:  # it would train to 100%, and mean nothing
            raise DataError(
                f"{sources['train'].where} has only one class, {index.classes[0]}. "
                "Give data.root a folder for each class, or a list with two labels or more."
            )
        if "val" in need - sources.keys():  # checked last, so that an empty training split is reported first
            raise DataError(
                f"{root} has no validation split (val, valid or validation). "
                "Add one, or hold out a tenth of the training images with data.holdout=0.1."
            )
    except OSError as error:
        raise DataError(f"cannot read {error.filename or root}: {error.strerror or error}.") from error
    if holdout and index.train:
        layout = f"{index.layout}, with {holdout * 100:g}% of the training images held out for validation"
        return Index(layout, index.classes, *hold_out(index.train, holdout))
    return index

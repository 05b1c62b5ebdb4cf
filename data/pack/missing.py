"""Tells a list's few missing files, which are packed as empty, from a source that is not all there."""

import functools
import os

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.waiting import note_reading, watched


@watched
def missing_files(split: Split, classes: list[str]) -> frozenset[str]:
    """Their names. Raises DataError if they are most of the split, or the whole of a class."""

    @functools.cache
    def entries(folder: str) -> frozenset[str]:  # far quicker than a stat for each file, on a network file system
        note_reading(split.root / folder)
        try:
            return frozenset(each.name for each in os.scandir(split.root / folder) if not each.is_symlink())
        except OSError:
            return frozenset()

    def is_missing(name: str) -> bool:
        folder, file = os.path.split(name)
        return file not in entries(folder) and not os.path.exists(split.root / name)

    missing = [each for each in np.flatnonzero(split.places["archive"] < 0).tolist() if is_missing(split.names[each])]
    images, lost = (np.bincount(labels, minlength=len(classes)) for labels in (split.labels, split.labels[missing]))
    emptied = np.flatnonzero((lost == images) & (images > 1))
    if len(missing) > max(1, len(split) / 2) or len(emptied):
        which = f", including every image of the class {classes[emptied[0]]}" if len(emptied) else ""
        raise DataError(
            f"{len(missing):,} of {len(split):,} images are missing{which}, such as {split.name(missing[0])}. "
            "Put them back, or take them out of their list."
        )
    return frozenset(split.names[sample] for sample in missing)

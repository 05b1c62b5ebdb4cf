"""Opens a split's images for cropping, and reads no more of them than that takes."""

import numpy as np

from halfstep.data.images.decode import Picture
from halfstep.data.images.deep import ValueRange
from halfstep.data.images.jpeg import Box
from halfstep.data.index import Split


def open_picture(
    split: Split, sample: int, *, orient: bool = False, shared: bool = False, value_range: ValueRange | None = None
) -> Picture:
    """A `shared` picture is read and decoded once for several crops. Raises BadImage or OSError, as its crops do."""
    if split.raw:
        *_, width, height, turn = split.places[sample].item()
        if width and not (orient and turn):
            return _RawPicture(split, sample, width, height, shared)
    return Picture(split.read(sample), orient=orient, shared=shared, value_range=value_range)


class _RawPicture(Picture):
    """The index has its size, so a crop takes one read. It is not mapped: a shard cut short would raise SIGBUS."""

    def __init__(self, split: Split, sample: int, width: int, height: int, shared: bool) -> None:
        self._split, self._sample, self.width, self.height = split, sample, width, height
        self._whole = self._rows(0, height) if shared else None

    def crop(self, box: Box, target: int | None = None) -> np.ndarray:
        left, top, right, bottom = box
        return (self._rows(top, bottom) if self._whole is None else self._whole[top:bottom])[:, left:right]

    def _rows(self, top: int, bottom: int) -> np.ndarray:
        rows = np.empty((bottom - top, self.width, 3), np.uint8)
        self._split.read_into(rows, self._sample, before_end=(self.height - top) * self.width * 3)
        return rows

"""A batch of decoded crops of different sizes, which the device resizes and flips."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


def max_side(size: int) -> int:
    """The longest side of a crop for images of `size`. The host shrinks a larger one, which bounds a batch's memory."""
    return 5 * size // 2


def capacity(images: int, size: int) -> int:
    """The bytes that hold any batch."""
    return images * max_side(size) ** 2 * 3


@dataclass(frozen=True)
class CropBuffer:
    """It stands in a batch for the tensor of the resized images, and moves and slices as that would."""

    pixels: Tensor  # uint8, flat: each crop's (height, width, 3), one after another
    table: Tensor  # int64, (N, 5): each crop's first byte, height and width, and its two flips
    size: int  # the side that they are resized to

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.table), self.size, self.size, 3))

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.table.nbytes

    def __getitem__(self, images: slice | Tensor) -> Self:
        return replace(self, table=self.table[images])

    def to(self, device: torch.device, **options: Any) -> Self:
        return replace(self, pixels=self.pixels.to(device, **options), table=self.table.to(device, **options))

    def pin_memory(self) -> Self:
        return replace(self, pixels=self.pixels.pin_memory(), table=self.table.pin_memory())

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self.pixels.record_stream(stream)
        self.table.record_stream(stream)

    def clone(self) -> Self:
        """The copy has room for any batch of this shape, as a graph's input must."""
        copy = replace(
            self, pixels=self.pixels.new_zeros(capacity(len(self.table), self.size)), table=self.table.clone()
        )
        copy.copy_(self)
        return copy

    def copy_(self, other: Self) -> None:
        self.pixels[: len(other.pixels)].copy_(other.pixels)
        self.table.copy_(other.table)


class CropWriter:
    """Fills a CropBuffer, in any order of its images."""

    def __init__(self, images: int, size: int, memory: Tensor | None = None) -> None:
        self._memory = np.empty(capacity(images, size), np.uint8) if memory is None else memory.numpy()
        self._table, self._size, self._length = np.empty((images, 5), np.int64), size, 0

    def write(self, image: int, pixels: np.ndarray, hflip: bool, vflip: bool) -> None:
        start, (height, width, _) = self._length, pixels.shape
        self._length += pixels.size
        self._memory[start : self._length].reshape(pixels.shape)[...] = pixels
        self._table[image] = start, height, width, hflip, vflip

    def finish(self) -> CropBuffer:
        return CropBuffer(torch.from_numpy(self._memory[: self._length]), torch.from_numpy(self._table), self._size)

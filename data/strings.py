"""Many strings in two arrays."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Strings:
    """Concatenated, so one long name costs only its own bytes. They are the file system's bytes, UTF-8 or not."""

    text: np.ndarray  # uint8
    bounds: np.ndarray  # int64: string i is text[bounds[i]:bounds[i + 1]]

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        encoded = list(map(_encode, strings))
        bounds = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=bounds[1:])
        return cls(np.frombuffer(b"".join(encoded), np.uint8), bounds)

    def take(self, positions: np.ndarray) -> Self:
        return self.of(map(self.__getitem__, positions.tolist()))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, position: int) -> str:
        start, end = self.bounds.item(position), self.bounds.item(position + 1)
        return os.fsdecode(self.text.data[start:end].tobytes())

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def _encode(string: str) -> bytes:
    try:
        return os.fsencode(string)
    except UnicodeEncodeError:  # a name out of a list or an archive, under a locale that cannot encode it
        return string.encode(errors="surrogateescape")

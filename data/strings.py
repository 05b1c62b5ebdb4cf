"""Many strings in two arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Strings:
    """End to end as UTF-8, so one long name costs only its own bytes. A file name that is not UTF-8 keeps its bytes."""

    text: np.ndarray  # uint8
    bounds: np.ndarray  # int64: string i is text[bounds[i]:bounds[i + 1]]

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        encoded = [string.encode(errors="surrogateescape") for string in strings]
        bounds = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=bounds[1:])
        return cls(np.frombuffer(b"".join(encoded), np.uint8), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, position: int) -> str:
        return self.text[self.bounds[position] : self.bounds[position + 1]].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

"""Which images a dataset holds, where their bytes are, and their labels."""

import errno
import hashlib
import os
import weakref
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from halfstep.data.strings import Strings
from halfstep.data.waiting import note_reading

# Where a sample's bytes are: a byte range of an archive, or, with archive -1, the whole file with the sample's name.
PLACE = np.dtype([("archive", "<i4"), ("offset", "<i8"), ("length", "<i8")])
# A pack adds the size and digest of the file that each image was made from.
SOURCE_FIELDS = {"source_size": "<i8", "source_digest": "<i8"}
# A pack of several sizes adds a PLACE for each smaller copy, in a field named for its short side, such as "160".
# In raw shards the range ends with the image's pixels, unless its width is 0. An orientation of 0 is upright.
RAW_FIELDS = {"width": "<i4", "height": "<i4", "orientation": "<i4"}
OWN_FILE = (-1, 0, 0)
MAX_OPEN_ARCHIVES = 128
MIN_OVERSIZE = 1.5  # a smaller copy suits a crop's size if its short side is at least this many times that


@dataclass(frozen=True, eq=False)
class Split:
    """Arrays, not lists: a forked worker that touched a million Python objects would copy their pages."""

    root: Path
    names: Strings  # a path from the root, or a member of an archive
    labels: np.ndarray
    places: np.ndarray
    archives: Strings  # paths from the root
    fingerprint: str  # of the names and labels in order, wherever the root is mounted
    _open: dict[int, "_Descriptor"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, root: Path, names: Strings, labels: np.ndarray, places: np.ndarray, archives: Strings) -> Self:
        digest = hashlib.sha256()
        for array in (names.text, names.bounds, labels):
            digest.update(array.data)
        return cls(root, names, labels, places, archives, digest.hexdigest()[:16])

    def take(self, samples: np.ndarray) -> Self:
        return self.of(self.root, self.names.take(samples), self.labels[samples], self.places[samples], self.archives)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def raw(self) -> bool:
        return "width" in (self.places.dtype.names or ())

    @property
    def has_sources(self) -> bool:
        return "source_digest" in (self.places.dtype.names or ())

    @cached_property
    def smaller(self) -> dict[int, "Split"]:
        """A pack's smaller copies of these images, by their short side."""
        sides = [name for name in self.places.dtype.names or () if name.isdigit()]
        return {int(side): replace(self, places=self.places[side]) for side in sides}

    def smaller_side_for(self, size: int) -> int | None:
        """The smallest of those copies that suits crops of `size`, if one does."""
        return min((side for side in self.smaller if side >= MIN_OVERSIZE * size), default=None)

    def for_size(self, size: int) -> "Split":
        side = self.smaller_side_for(size)
        return self.smaller[side] if side else self

    def read(self, sample: int) -> bytes:
        """The encoded image. Raises OSError."""
        archive, offset, length, *_ = self.places[sample].item()
        if archive < 0:
            path = os.path.join(self.root, self.names[sample])
            note_reading(path)
            with open(path, "rb", buffering=0) as file:
                return file.read()
        descriptor = self._descriptor(archive)
        encoded = os.pread(descriptor.number, length, offset)  # no file position for forked workers to share
        self._check_read(sample, len(encoded), length)
        return encoded

    def read_into(self, buffer: np.ndarray, sample: int, *, before_end: int) -> None:
        """Fills `buffer` with part of an image in an archive, from so many bytes before its end. Raises OSError."""
        archive, offset, length, *_ = self.places[sample].item()
        descriptor = self._descriptor(archive)
        count = os.preadv(descriptor.number, [buffer.data], offset + length - before_end)
        self._check_read(sample, count, buffer.nbytes)

    def _check_read(self, sample: int, count: int, expected: int) -> None:
        if count < expected:
            raise OSError(errno.EIO, "the archive ends before the image does", str(self.path(sample)))

    def path(self, sample: int) -> Path:
        """The file that holds the image: its own, or an archive."""
        archive = self.places["archive"][sample]
        return self.root / (self.names[sample] if archive < 0 else self.archives[archive])

    def name(self, sample: int) -> str:
        """For messages, so always printable."""
        member = "" if self.places["archive"][sample] < 0 else f":{self.names[sample]}"
        return os.fsencode(f"{self.path(sample)}{member}").decode(errors="backslashreplace")

    def _descriptor(self, archive: int) -> "_Descriptor":
        """Archives stay open, because on a network file system opening one costs as much as reading an image."""
        if (descriptor := self._open.get(archive)) is None:
            descriptor = _Descriptor(self.root / self.archives[archive])
            if self.raw and hasattr(os, "posix_fadvise"):  # reading ahead would fetch rows that no crop asked for
                os.posix_fadvise(descriptor.number, 0, 0, os.POSIX_FADV_RANDOM)
            if len(self._open) < MAX_OPEN_ARCHIVES:  # under random access, no eviction policy would hit more often
                self._open[archive] = descriptor
        note_reading(descriptor.path)
        return descriptor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}


class _Descriptor:
    def __init__(self, path: Path) -> None:
        note_reading(path)
        self.path = path
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@dataclass(frozen=True)
class Index:
    layout: str
    classes: list[str]
    train: Split | None
    val: Split | None

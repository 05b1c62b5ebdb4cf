"""What a dataset takes on its disk, and reads that go to that disk whatever the page cache holds."""

import errno
import fcntl
import mmap
import os
from contextlib import suppress

import numpy as np

from halfstep.data.index import Split

_SAMPLED_FILES = 1000
_O_DIRECT = getattr(os, "O_DIRECT", 0)


def stored_bytes(split: Split) -> int:
    """Images with files of their own are estimated from a sample."""
    own = np.flatnonzero(split.places["archive"] < 0)
    sizes = []
    for sample in np.random.default_rng(0).permutation(own)[:_SAMPLED_FILES]:
        with suppress(OSError):
            sizes.append(split.path(sample).stat().st_size)
    return int(split.places["length"].sum() + len(own) * np.mean(sizes or [0]))


def uncached(split: Split) -> Split | None:
    """The same images, read past the page cache, which stays as it is. None if their file system cannot do that."""
    direct = _DirectSplit(split.root, split.names, split.labels, split.places, split.archives, split.fingerprint)
    try:
        direct.read(0)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return None
    return direct if _O_DIRECT else None


class _DirectSplit(Split):
    def read(self, sample: int) -> bytes:
        archive, offset, length, *_ = self.places[sample].item()
        if archive >= 0:
            descriptor = self._descriptor(archive)
            return _read_directly(descriptor.number, offset, length)
        with self.path(sample).open("rb", buffering=0) as file:
            return _read_directly(file.fileno(), 0, os.fstat(file.fileno()).st_size)

    def read_into(self, buffer: np.ndarray, sample: int, *, before_end: int) -> None:
        archive, offset, length, *_ = self.places[sample].item()
        descriptor = self._descriptor(archive)
        content = _read_directly(descriptor.number, offset + length - before_end, buffer.nbytes)
        self._check_read(sample, len(content), buffer.nbytes)
        buffer[...] = np.frombuffer(content, buffer.dtype).reshape(buffer.shape)


def _read_directly(descriptor: int, offset: int, length: int) -> bytes:
    """O_DIRECT reads only whole pages, into memory that starts at one."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)
    skipped = offset % mmap.PAGESIZE
    pages = -(-(skipped + length) // mmap.PAGESIZE) or 1
    with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        count = os.preadv(descriptor, [memory], offset - skipped)
        return memory[skipped : min(count, skipped + length)]

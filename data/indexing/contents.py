"""What a split's files hold. Each is read once: the answer stays with the index until the file changes."""

import hashlib
import os
import stat
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.files import atomic_write
from halfstep.data.index import Split
from halfstep.data.indexing.cache import cache_file, taking_turns
from halfstep.data.indexing.scanner import CLOCK_TICK_SECONDS, stamp
from halfstep.data.progress import progress_bar
from halfstep.data.waiting import note_reading, watched

_GROUP = 256  # files that are watched together
_UNSETTLED = 0  # the key of a file that has only just changed, and may change again under the same stamp


def digest_of(content: bytes) -> int:
    """Checkpoints and packs store these."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


@dataclass(frozen=True, eq=False)
class Contents:
    """An image is known by its size and digest. One in a pack has those of the file that it was made from."""

    split: Split
    cache: Path

    @property
    def sizes(self) -> np.ndarray:
        """0 for a missing file, and for a pipe, which a read would wait for."""
        return self.split.places["source_size"] if self.split.has_sources else self._status[:, 0]

    def digests(self, samples: np.ndarray) -> np.ndarray:
        """0 for a file that cannot be read."""
        if self.split.has_sources:
            return self.split.places["source_digest"][samples]
        return self.measure(samples, digest_of, np.dtype(np.int64))

    def records(self, samples: np.ndarray) -> np.ndarray:
        """A row of size and digest for each sample."""
        return np.stack([self.sizes[samples], self.digests(samples)], axis=1)

    def positions_in(self, records: np.ndarray) -> np.ndarray:
        """For each image, the row of `records` that describes it, or -1. Only those of a recorded size are read."""
        candidates = self.of_size(records[:, 0])
        digests = self.digests(candidates)
        rows = np.full(len(self.split), -1)
        rows[candidates] = positions(digests, records[:, 1])
        return rows

    def of_size(self, sizes: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.sizes, sizes) & (self.sizes > 0))

    def measure(self, samples: np.ndarray, function: Callable[[bytes], Any], dtype: np.dtype) -> np.ndarray:
        """`function` of each sample's bytes, or zeros if they cannot be read. Its name is part of the cache's key."""
        path = cache_file(self.cache, self.split.root, function.__name__, dtype)
        sizes, keys = self._status[samples].T
        values = np.zeros(len(samples), dtype)
        with taking_turns(path):
            known_keys, known_values = _read_table(path, dtype)
            rows = positions(keys, known_keys)
            values[rows >= 0] = known_values[rows[rows >= 0]]
            unknown = np.flatnonzero((rows < 0) & (sizes > 0))
            is_new = np.zeros(len(samples), bool)
            for group in _in_groups(unknown, f"Reading {self.split.root.name}"):
                for at, value in zip(group, self._apply(function, samples[group]), strict=True):
                    if value is not None:
                        values[at], is_new[at] = value, keys[at] != _UNSETTLED
            if is_new.any():
                with suppress(OSError), atomic_write(path) as file:  # a cache that cannot be written only costs time
                    np.savez(
                        file, keys=np.append(known_keys, keys[is_new]), values=np.append(known_values, values[is_new])
                    )
        return values

    @watched
    def _apply(self, function: Callable[[bytes], Any], samples: np.ndarray) -> list[Any]:
        values = []
        for sample in samples.tolist():
            try:
                values.append(function(self.split.read(sample)))
            except OSError:  # the loader reports it as damaged
                values.append(None)
        return values

    @cached_property
    def _status(self) -> np.ndarray:
        """For each image, its stored size and a key that changes whenever its bytes may have."""
        status = np.zeros((len(self.split), 2), np.int64)
        stat_archive = lru_cache(maxsize=None)(os.stat)
        for group in _in_groups(np.arange(len(self.split)), f"Checking {self.split.root.name}"):
            status[group] = self._status_of(group, stat_archive)
        return status

    @watched
    def _status_of(self, samples: np.ndarray, stat_archive: Callable[[str], os.stat_result]) -> list[tuple[int, int]]:
        split, rows = self.split, []
        root, now = str(split.root), time.time()
        for sample, (archive, offset, length, *_) in zip(samples.tolist(), split.places[samples].tolist(), strict=True):
            path = os.path.join(root, split.names[sample] if archive < 0 else split.archives[archive])
            note_reading(path)
            try:
                status = os.stat(path) if archive < 0 else stat_archive(path)
            except OSError:
                rows.append((0, _UNSETTLED))
                continue
            size = status.st_size if archive < 0 else length
            is_settled = abs(now - status.st_ctime) >= CLOCK_TICK_SECONDS
            key = digest_of(ascii((path, offset, stamp(status))).encode()) if is_settled else _UNSETTLED
            rows.append((size if stat.S_ISREG(status.st_mode) else 0, key))
        return rows


def positions(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each value first occurs, or -1. Zero stands for an unknown value, and is never found."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    nearest = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where((among[nearest] == wanted) & (wanted != 0), nearest, -1)


def _in_groups(items: np.ndarray, description: str) -> Iterator[np.ndarray]:
    with progress_bar() as progress:
        for start in progress.track(range(0, len(items), _GROUP), description=description):
            yield items[start : start + _GROUP]


@watched
def _read_table(path: Path, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Empty if it is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return arrays["keys"], arrays["values"]
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return np.empty(0, np.int64), np.empty(0, dtype)

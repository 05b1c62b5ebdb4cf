"""Keeps each source's listings, so that a dataset is scanned once and by one process."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from rich.progress import Progress

from halfstep.data.files import atomic_write
from halfstep.data.indexing.listing import Listing, Source
from halfstep.data.indexing.scanner import Scanner, stamp
from halfstep.data.progress import progress_bar
from halfstep.data.strings import Strings
from halfstep.data.waiting import note_reading, watched

# Raise this when the file changes, or what a scan would find. Other versions' files are then simply not used.
_VERSION = 7
_ARRAYS = ("text", "bounds", "places", "codes")
_FACTS = ("labels", "path_names", "stated_names", "remark", "fault")


def load_listings(source: Source, root: Path, cache: Path) -> dict[str, Listing]:
    """From the cache if nothing that the scan looked at has changed. A cache that cannot be written only costs time."""
    if not source.worth_caching:
        return watched(source.scan)(Scanner(root, Progress(disable=True)))
    path = cache_file(cache, root, source)
    if (listings := _read(path)) is not None:
        return listings
    with taking_turns(path):
        if (listings := _read(path)) is not None:  # another process made it while this one waited
            return listings
        with progress_bar() as progress:
            scanner = Scanner(root, progress)
            listings = watched(source.scan)(scanner)
        if scanner.settled:
            with suppress(OSError):
                _write(path, listings, scanner.stamps)
        return listings


def cache_file(cache: Path, *subject: object) -> Path:
    key = hashlib.sha256(repr((_VERSION, *subject)).encode()).hexdigest()[:24]
    return cache / "index" / f"{key}.npz"


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Of the processes that need a cache file, one makes it while the others wait."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # read-only, or a file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            # A marker file would outlive a killed process, and hold the others up for ever.
            stack.enter_context(FileLock(path.with_suffix(".lock"), fallback_to_soft=False))
        yield


@watched
def _read(path: Path) -> dict[str, Listing] | None:
    """None if it is missing, stale or damaged. The zip's checksums detect damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            stamps, splits = json.loads(arrays["facts"].tobytes())
            for name, seen in stamps.items():
                note_reading(name)
                if stamp(Path(name).stat()) != seen:
                    return None
            listings = {}
            for number, (split, facts) in enumerate(splits.items()):
                text, bounds, places, codes = (arrays[f"{name}{number}"] for name in _ARRAYS)
                archives = Strings.of(facts.pop("archives"))
                listings[split] = Listing(Strings(text, bounds), places, archives, codes, **facts)
            return listings
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None


def _write(path: Path, listings: dict[str, Listing], stamps: dict[str, list[int]]) -> None:
    arrays: dict[str, Any] = {}
    splits = {}
    for number, (split, listing) in enumerate(listings.items()):
        values = (listing.names.text, listing.names.bounds, listing.places, listing.codes)
        arrays |= {f"{name}{number}": value for name, value in zip(_ARRAYS, values, strict=True)}
        splits[split] = {name: getattr(listing, name) for name in _FACTS} | {"archives": list(listing.archives)}
    # Where there are no locks, ranks may write at once. A mix of their bytes fails the checksums and is rebuilt.
    with atomic_write(path) as file:
        np.savez(file, facts=np.frombuffer(json.dumps([stamps, splits]).encode(), np.uint8), **arrays)

"""Keeps each split's listing, so that a dataset is scanned once and by one process."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.progress import Progress

from halfstep.data.files import atomic_write
from halfstep.data.indexing.listing import Listing, Source
from halfstep.data.indexing.survey import Survey, stamp
from halfstep.data.progress import progress_bar
from halfstep.data.strings import Strings
from halfstep.data.waiting import watched

# Raise this when the file changes, or what a scan would find. Other versions' files are then simply not used.
_VERSION = 5


def load_listing(source: Source, root: Path, cache: Path) -> Listing:
    """From the cache if nothing that the scan looked at has changed. A cache that cannot be written only costs time."""
    if not source.worth_caching:
        return watched(source.scan)(Survey(root, Progress(disable=True)))
    path = cache_file(cache, root, source)
    if listing := _read(path):
        return listing
    with taking_turns(path):
        if listing := _read(path):  # another process made it while this one waited
            return listing
        with progress_bar() as progress:
            survey = Survey(root, progress)
            listing = watched(source.scan)(survey)
        if survey.settled:
            with suppress(OSError):
                _write(path, listing, survey.stamps)
        return listing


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
def _read(path: Path) -> Listing | None:
    """None if it is missing, stale or damaged. The zip's checksums detect damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            facts = json.loads(arrays["facts"].tobytes())
            if any(stamp(Path(name).stat()) != seen for name, seen in facts.pop("stamps").items()):
                return None
            names, archives = Strings(arrays["names"], arrays["name_bounds"]), Strings.of(facts.pop("archives"))
            return Listing(names, arrays["places"], archives, arrays["codes"], **facts)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None


def _write(path: Path, listing: Listing, stamps: dict[str, list[int]]) -> None:
    facts = {
        "stamps": stamps,
        "archives": list(listing.archives),
        "labels": listing.labels,
        "numbered": listing.numbered,
        "hints": listing.hints,
        "remark": listing.remark,
    }
    # Where there are no locks, ranks may write at once. A mix of their bytes fails the checksums and is rebuilt.
    with atomic_write(path) as file:
        np.savez(
            file,
            facts=np.frombuffer(json.dumps(facts).encode(), np.uint8),
            names=listing.names.text,
            name_bounds=listing.names.bounds,
            places=listing.places,
            codes=listing.codes,
        )

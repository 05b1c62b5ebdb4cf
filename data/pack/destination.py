"""The folder that a pack is written to. Nothing there is replaced or removed unless a pack wrote it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from halfstep.data.errors import DataError
from halfstep.data.files import atomic_write
from halfstep.data.readers.packed import UNFINISHED

_SCRATCH_FILE = re.compile(
    r"lock|(job\.json|(train\d*|val)-(\d{5,}\.(tar|json)|index\.npz)|classes\.txt|halfstep\.json)\.(partial|claimed)"
    r"|(job|(train\d*|val)-\d{5,})\.json"
)


@contextmanager
def locked(destination: Path, job: dict[str, Any], missing: int) -> Iterator[None]:
    """Starts `job`, or resumes it. `missing` counts the source's files that are not there."""
    scratch = destination / UNFINISHED
    record = scratch / "job.json"
    destination.mkdir(parents=True, exist_ok=True)
    if not record.exists() and (
        any(entry.name not in ("lost+found", UNFINISHED) for entry in destination.iterdir())
        or any(not _SCRATCH_FILE.fullmatch(entry.name) for entry in scratch.glob("*"))
    ):
        raise DataError(f"{destination} is not empty. Give a new folder.")
    scratch.mkdir(exist_ok=True)
    try:
        with FileLock(scratch / "lock", timeout=0):
            if record.exists():
                _check_resumable(record, job, missing)
            with atomic_write(record, draft=scratch / "job.json.partial") as file:
                file.write(json.dumps(job | {"missing": missing}).encode())
            yield
    except Timeout as error:
        raise DataError(f"another halfstep pack is writing to {destination}. Wait for it, or stop it.") from error


def claim(path: Path) -> None:
    """Call before writing `path`, so that a resumed pack can tell it from a file that the user has put there."""
    scratch = path.parent / UNFINISHED
    mark, receipt = scratch / f"{path.name}.claimed", scratch / f"{path.stem}.json"  # earlier releases left no marks
    if os.path.lexists(path) and not mark.exists() and not receipt.exists():
        raise DataError(f"{path} is not this pack's, which needs that name. Move it, and run the same command again.")
    mark.touch()


def remove_scratch(destination: Path) -> None:
    with suppress(OSError):
        for entry in (destination / UNFINISHED).iterdir():
            if _SCRATCH_FILE.fullmatch(entry.name):
                entry.unlink()
        (destination / UNFINISHED).rmdir()


def check_same(earlier: dict[str, Any], job: dict[str, Any], destination: Path) -> None:
    for key, value in job.items():
        if (was := earlier.get(key)) != value:
            option = f"--{key.replace('_', '-')}"
            separator = "," if key == "max_short_side" else " "
            shown = separator.join(f"{each:g}" for each in was) if isinstance(was, list) else was
            how = f"with {option} {shown}".removesuffix(" True") if was else f"without {option}"
            if key.startswith("source"):
                how = "from other images or labels"
            raise DataError(f"{destination} was packed {how}. Give a new folder, or the same command as before.")


def _check_resumable(record: Path, job: dict[str, Any], missing: int) -> None:
    try:
        earlier = dict(json.loads(record.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DataError(f"{record} is not a pack's record. Give a new folder.") from error
    check_same(earlier, job, record.parents[1])
    if (gone := missing - earlier.get("missing", missing)) > 0:
        raise DataError(
            f"{gone:,} of the source's images have gone since this pack began, and halfstep check-data lists them. "
            "Put them back and run the same command again, or give a new folder."
        )

"""The folder under runs/ for a run, an evaluation or a sweep that names none. It loads without torch."""

import hashlib
import itertools
import os
import time
from pathlib import Path

OWNER = ".lock"  # holds the `launch_of` the latest job in its folder

_RUNS = Path("runs")


def launch_of(command: str) -> bytes:
    """The same for the attempts of one `torchrun --max-restarts` at `command`, and empty without torchrun."""
    # They share a log folder: LOGS/attempt_N/RANK/error.json.
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return hashlib.sha256(f"{logs[2]} {command}".encode()).hexdigest().encode() if len(logs) > 2 else b""


def new_folder(label: str, launch: bytes = b"") -> Path:
    """A restart of the same `launch` gets its folder back."""
    for owner in _RUNS.glob(f"*/{OWNER}") if launch else ():
        if os.access(owner, os.R_OK) and owner.read_bytes() == launch:
            return owner.parent
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    _RUNS.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = _RUNS / (name if attempt == 1 else f"{name}_{attempt}")
        try:
            folder.mkdir()  # atomic, so of two jobs that start in one second only one gets each name
        except FileExistsError:
            continue
        if launch:
            (folder / OWNER).write_bytes(launch)
        return folder
    raise AssertionError

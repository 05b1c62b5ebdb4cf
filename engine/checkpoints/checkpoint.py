"""Checkpoint files. docs/running.md#checkpoints describes the format."""

import io
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import atomic_write

FORMAT = 1

Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    pass


def write(checkpoint: Checkpoint, folder: Path, *, is_best: bool) -> None:
    """Replaces last.pt, which becomes previous.pt. At every moment one of the two is whole."""
    # Through memory, since torch.save reports a full disk as an error of its own that does not say so.
    serialised = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, serialised)
    if is_best:  # first, so that last.pt never records a best that was not saved
        with atomic_write(folder / "best.pt") as file:
            file.write(serialised.getbuffer())
    with atomic_write(folder / "last.pt", keep_as=folder / "previous.pt") as file:
        file.write(serialised.getbuffer())


def read(path: Path) -> Checkpoint:
    """Checks the file's checksums, which torch.load does not, and never runs pickled code."""
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    try:
        if zipfile.ZipFile(content).testzip() is not None:
            raise DamagedCheckpoint(f"{path} is damaged: it fails its checksum.")
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
    except DamagedCheckpoint:
        raise
    except Exception as error:  # each layer of the format fails in a way of its own
        raise DamagedCheckpoint(f"{path} is cut short, or holds more than tensors and plain values.") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("format"), int):
        raise UserError(f"{path} is not a halfstep checkpoint.")
    if checkpoint["format"] > FORMAT:
        raise UserError(
            f"{path} has format {checkpoint['format']}, and this halfstep reads up to {FORMAT}. Upgrade halfstep."
        )
    return checkpoint


def read_latest(folder: Path) -> Checkpoint | None:
    """The newest whole checkpoint of a run, or None if it has saved none."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in (folder / "last.pt", folder / "previous.pt", folder / "best.pt"):
        if not path.exists():
            continue
        try:
            checkpoint = read(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        for bad, fault in damaged.items():  # out of the way, or the next save would rotate it over a whole one
            kept = bad.replace(bad.with_suffix(".pt.damaged"))
            print(f"warning: {fault} It is kept as {kept.name}, and {path.name} is used.", file=sys.stderr)
        return checkpoint
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))} There is no whole checkpoint beside it: choose another run.dir."
        )
    return None

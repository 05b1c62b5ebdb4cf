"""Checkpoint files. docs/reference/files.md#checkpoints describes the format."""

import io
import sys
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from halfstep.engine.checkpoints.new_folder import OWNER
from halfstep.engine.config import CheckpointConfig
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.files import atomic_write

FORMAT = 1
NAMES = ("last.pt", "previous.pt", "best.pt")  # in the order in which a resume tries them

Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    pass


def write(checkpoint: Checkpoint, folder: Path, *, is_best: bool) -> None:
    """Replaces last.pt, which becomes previous.pt. At every moment one of the two is intact."""
    # Serialise in memory first, since torch.save reports a full disk with an error that does not name the cause.
    serialised = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, serialised)
    if is_best:  # first, so that last.pt never records a best that was not saved
        with atomic_write(folder / "best.pt") as file:
            file.write(serialised.getbuffer())
    with atomic_write(folder / "last.pt", keep_as=folder / "previous.pt") as file:
        file.write(serialised.getbuffer())


def read(path: Path) -> Checkpoint:
    """Checks the file's checksums, and never runs pickled code."""
    with file_errors("read", path):
        content = io.BytesIO(path.read_bytes())
    check_archive(content, path)
    try:
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle and torch each raise different exceptions
        raise DamagedCheckpoint(f"{path} is cut short, or holds more than tensors and plain values.") from error
    return check_format(checkpoint, path)


def check_archive(file: BinaryIO, path: Path) -> None:
    """Checks the zip archive that torch.save wrote, which torch.load does not, and rewinds `file`."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            has_checksums = any(record.CRC for record in records)  # torch can be told to leave them out
            # No checksum covers the flag for a folder, and torch leaves the tensor of such a record uninitialised.
            is_folder = any(record.external_attr & 0x10 and record.file_size for record in records)
            is_damaged = is_folder or (has_checksums and archive.testzip() is not None)
    except Exception as error:  # damaged headers raise many kinds
        raise DamagedCheckpoint(f"{path} is cut short or damaged: its zip archive cannot be read.") from error
    if is_damaged:
        raise DamagedCheckpoint(f"{path} is damaged: it fails its checksum.")
    file.seek(0)


def check_format(checkpoint: Any, path: Path) -> Checkpoint:
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("format"), int):
        raise UserError(
            f"{path} is not a halfstep checkpoint. If it holds weights, set model.weights={path} and another run.dir."
        )
    if checkpoint["format"] > FORMAT:
        raise UserError(
            f"{path} has format {checkpoint['format']}, and this halfstep reads up to {FORMAT}. Upgrade halfstep."
        )
    return checkpoint


def read_latest(folder: Path) -> Checkpoint | None:
    """The newest intact checkpoint of a run, or None if it has saved none."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in (folder / name for name in NAMES):
        if not path.exists():
            continue
        try:
            checkpoint = read(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        for bad, fault in damaged.items():  # set aside, or the next save would rotate it over an intact one
            kept = bad.replace(bad.with_suffix(".pt.damaged"))
            print(f"warning: {fault} It is kept as {kept.name}, and {path.name} is used.", file=sys.stderr)
        return checkpoint
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))} There is no whole checkpoint beside it: choose another run.dir."
        )
    return None


class Saver:
    """Decides when a checkpoint is due, and writes it while training continues."""

    def __init__(self, folder: Path, config: CheckpointConfig, world: DistributedContext) -> None:
        self._folder, self._config, self._world = folder, config, world
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._lock = self._lock_inode()

    def is_due(self, step: int) -> bool:
        """Uses this rank's clock. Also true after a failed write, so that the next `save` reports it at once."""
        steps, minutes = self._config.every_steps, self._config.every_minutes
        failed = self._write is not None and self._write.done() and self._write.exception() is not None
        by_time = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return failed or by_time or (steps is not None and step % steps == 0)

    def save(self, state: Checkpoint, *, is_best: bool) -> None:
        """`state` must be a copy that no step will change."""
        self.wait()
        if self._world.is_main:
            self._write = self._thread.submit(self._write_if_ours, state, is_best)
        self.postpone()

    def _write_if_ours(self, state: Checkpoint, is_best: bool) -> None:
        if self._lock_inode() not in (self._lock, None):
            raise UserError(
                f"{self._folder.parent} was deleted or could not be locked, and another job has started there. "
                "This one stops, and leaves that job's checkpoints alone."
            )
        write(state, self._folder, is_best=is_best)

    def _lock_inode(self) -> int | None:
        with suppress(OSError):
            return self._folder.with_name(OWNER).stat().st_ino
        return None

    def postpone(self) -> None:
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Returns on every rank once the last checkpoint is on disk, or raises on every rank."""
        self._world.on_main(lambda: self._write and self._write.result())

    def close(self) -> None:
        self._thread.shutdown()

"""Writes files and folders that appear whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, *, keep_as: Path | None = None, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Writes to `draft`, by default `.NAME.partial`. Once that is on disk, any old file is renamed to `keep_as`."""
    draft = draft or path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            path.replace(keep_as)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    with suppress(OSError):  # makes the rename survive a power cut, on the file systems that can
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_folder(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Unless `folder` exists, calls `fill` to create a draft, and renames that."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fill(draft := Path(scratch, folder.name))
            draft.rename(folder)
    return folder

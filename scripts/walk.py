"""Looks through the folders that a command is given."""

from collections.abc import Iterator
from pathlib import Path

from halfstep.data.indexing.survey import list_folder
from halfstep.engine.runtime.errors import UserError


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files. Links are followed, except those that lead back up."""
    seen, waiting = set(top.resolve().parents), [top]
    while waiting:
        folder = waiting.pop()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            folders, files = list_folder(folder)
        except OSError as error:
            raise UserError(f"cannot read {error.filename or folder}: {error.strerror}.") from error
        yield folder, files
        waiting += [folder / name for name in reversed(folders)]

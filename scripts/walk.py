"""Looks through the folders that a command is given."""

from collections.abc import Iterator
from pathlib import Path

from halfstep.data.indexing import survey
from halfstep.engine.runtime.errors import file_errors


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files. Links are followed, except those that lead back up."""
    with file_errors("read", top):
        yield from survey.walk(top, once=True)

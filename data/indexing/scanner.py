"""One pass over a dataset's files, which remembers what it looked at so that a change can be noticed."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rich.progress import Progress

from halfstep.data.indexing.names import is_image, is_junk
from halfstep.data.waiting import note_reading, raise_if_cancelled

T = TypeVar("T")

# The coarsest clock of a common file system. Two changes within one tick leave the same stamp.
CLOCK_TICK_SECONDS = 2.0


class Scanner:
    def __init__(self, root: Path, progress: Progress) -> None:
        self.root = root
        self.stamps: dict[str, list[int]] = {}
        self._just_changed = set[str]()
        self._progress = progress
        self._task = progress.add_task(f"Indexing {root.name}", total=None)

    def watch(self, path: str | Path) -> os.stat_result:
        """Call before reading a file or listing a folder. A folder's stamp covers the names in it."""
        raise_if_cancelled()
        note_reading(path)
        status = os.stat(path)
        self.stamps[str(path)] = stamp(status)
        if abs(time.time() - status.st_ctime) < CLOCK_TICK_SECONDS:
            self._just_changed.add(str(path))
        return status

    def forget(self, path: Path) -> None:
        """For one that was looked at, and turned out not to matter."""
        self.stamps.pop(str(path), None)

    @property
    def settled(self) -> bool:
        """Whether any later change is sure to alter a stamp."""
        return self._just_changed.isdisjoint(self.stamps)

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def report(self, done: float, total: float) -> None:
        self._progress.update(self._task, completed=done, total=total)

    def track(self, items: Sequence[T]) -> Iterator[T]:
        stride = 1 + len(items) // 1000
        for done, item in enumerate(items):
            if done % stride == 0:
                self.report(done, len(items))
            yield item


def stamp(status: os.stat_result) -> list[int]:
    # rsync and tar restore the modification time, but cannot restore the change time.
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size]


def list_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """The names of its folders and of its files, sorted and without junk."""
    folders: list[str] = []
    files: list[str] = []
    note_reading(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_junk(entry.name):
                # In a dataset made of links, following each would cost one stat per image.
                is_folder = entry.is_dir(follow_symlinks=not is_image(entry.name))
                (folders if is_folder else files).append(entry.name)
    return sorted(folders), sorted(files)


def walk(top: Path, *, once: bool = False, scanner: Scanner | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the names of its files, depth first. Links are followed, except those that lead back up.

    With `once`, folders are known by their real paths, and one that several links lead to is visited only once.
    """
    identify = Path.resolve if once else _inode
    waiting = [(top, set(map(identify, (top.resolve() if once else top).parents)))]
    while waiting:
        folder, seen = waiting.pop()
        note_reading(folder)
        identity = identify(folder)
        if identity in seen:
            continue
        seen = seen if once else seen.copy()  # a copy holds only the folders above
        seen.add(identity)
        if scanner:
            scanner.watch(folder)
        folders, files = list_folder(folder)
        yield folder, files
        waiting += [(folder / name, seen) for name in reversed(folders)]


def _inode(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino

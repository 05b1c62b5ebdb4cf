"""A first look at a dataset's top folders, enough to tell its layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import is_image, split_key, split_mentioned, words_of
from halfstep.data.indexing.scanner import list_folder
from halfstep.data.readers.packed import is_pack


@dataclass(frozen=True)
class Tree:
    path: Path

    @cached_property
    def _listed(self) -> tuple[list[str], list[str]]:
        return list_folder(self.path)

    @cached_property
    def folders(self) -> dict[str, "Tree"]:
        return {name: Tree(self.path / name) for name in self._listed[0]}

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self._listed[1] if is_image(name)]

    @cached_property
    def other_files(self) -> list[Path]:
        return [self.path / name for name in self._listed[1] if not is_image(name)]

    def folders_called(self, *names: str) -> list["Tree"]:
        return [tree for name, tree in self.folders.items() if name.lower() in names]

    def split_folder(self, split: str) -> "Tree | None":
        path = the_only((self.path / name for name in self.folders if split_key(name) == split), split)
        return self.folders[path.name] if path else None

    def files_like(self, kind: re.Pattern[str]) -> list[Path]:
        return [file for file in self.other_files if kind.search(file.name)]

    def archives_of(self, split: str | None, kind: re.Pattern[str]) -> list[Path]:
        """Those in the split's folder, or else those with the split in their names; here, or in `data` or `shards`.

        With no split, all that are here, unless there are folders beside them: they are then left from unpacking.
        """
        if split is None:
            files = self.files_like(kind) if all(is_pack(tree.path) for tree in self.folders.values()) else []
            return [file for file in files if split_mentioned(file.name) != "test"] or files
        for tree in (self, *(tree for tree in self.folders_called("data", "shards") if not is_pack(tree.path))):
            folder = tree.split_folder(split)
            inside = folder.files_like(kind) if folder else []
            if files := inside or [file for file in tree.files_like(kind) if mentions(file.name, split)]:
                return files
        return []


def mentions(name: str, split: str) -> bool:
    mentioned = split_mentioned(name)
    return mentioned == split if mentioned else split in words_of(name)


def the_only(paths: Iterable[Path], split: str) -> Path | None:
    """The one candidate for a split, if any. Links to the same target count as one."""
    distinct = list({path.resolve(): path for path in paths}.values())
    if len(distinct) > 1:
        raise DataError(f"both {distinct[0]} and {distinct[1]} could be the {split} split. Rename or move one of them.")
    return distinct[0] if distinct else None

"""A first look at a data set's top folders, enough to tell its layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import DataError
from ..indexing.names import is_image, names_split, split_called
from ..indexing.survey import list_folder

_SPLIT_FOLDER = re.compile(r"(?:ILSVRC2012_img_)?([a-z]+?)(?:[-_ ]?(?:images|set|data))?", re.IGNORECASE)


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
        matches = filter(None, map(_SPLIT_FOLDER.fullmatch, self.folders))
        path = the_only((self.path / match[0] for match in matches if split_called(match[1]) == split), split)
        return self.folders[path.name] if path else None

    def files_of(self, split: str, kind: re.Pattern[str]) -> list[Path]:
        """Those in the split's folder, or else those with the split in their names; here, or in `data` or `shards`."""
        for tree in (self, *self.folders_called("data", "shards")):
            folder = tree.split_folder(split)
            inside = [file for file in folder.other_files if kind.search(file.name)] if folder else []
            named = [file for file in tree.other_files if kind.search(file.name) and names_split(file.name, split)]
            if inside or named:
                return inside or named
        return []


def the_only(paths: Iterable[Path], split: str) -> Path | None:
    """A second name for the same thing is no rival."""
    distinct = list({path.resolve(): path for path in paths}.values())
    if len(distinct) > 1:
        raise DataError(f"both {distinct[0]} and {distinct[1]} could be the {split} split. Rename or move one of them.")
    return distinct[0] if distinct else None

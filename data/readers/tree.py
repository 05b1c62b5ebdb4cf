"""A first look at a dataset's top folders, enough to tell its layout."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import SYNSET, is_image, split_called, split_key, split_mentioned, words_of
from halfstep.data.indexing.scanner import list_folder
from halfstep.data.readers.packed import is_pack

FEW_FOLDERS = 4  # a root with more than this holds classes, whatever their names say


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

    def files_like(self, kind: re.Pattern[str]) -> list[Path]:
        return [file for file in self.other_files if kind.search(file.name)]

    @property
    def holds_classes(self) -> bool:
        """Beyond doubt: its folders are synsets, or are many and count from 0."""
        names = self.folders.keys()
        if len(names) > FEW_FOLDERS and names == set(map(str, range(len(names)))):
            return True
        return len(names) > 1 and all(map(SYNSET.fullmatch, names))

    def split_folders(self, split: str) -> list["Tree"]:
        named = [folder for name, folder in self.folders.items() if split_key(name) == split]
        return named or [folder for folder in self._prefixed_splits if split_mentioned(folder.path.name) == split]

    def split_folder(self, split: str) -> "Tree | None":
        """Links to the same target count as one folder."""
        folders = list({folder.path.resolve(): folder for folder in self.split_folders(split)}.values())
        if len(folders) > 1:
            raise DataError(
                f"both {folders[0].path} and {folders[1].path} could be the {split} split. Rename or move one of them."
            )
        return folders[0] if folders else None

    @cached_property
    def _prefixed_splits(self) -> list["Tree"]:
        """Such as `imagenet21k_train` and `imagenet21k_val`. One alone may be a class, such as `bullet_train`."""
        if len(self.folders) > FEW_FOLDERS or any(map(split_called, self.folders)):
            return []
        folders = [folder for name, folder in self.folders.items() if split_mentioned(name) and folder.folders]
        splits = {split_mentioned(folder.path.name) for folder in folders}
        is_pair = "train" in splits and len(splits) > 1
        return folders if is_pair or all(folder.holds_classes for folder in folders) else []

    def archives_of(self, split: str | None, kind: re.Pattern[str]) -> list[Path]:
        """Those in the split's folder, or else those with the split in their names; here, or in `data` or `shards`.

        With no split, all that are here, unless there are folders beside them: they are then left from unpacking.
        """
        if split is None:
            files = self.files_like(kind) if all(is_pack(tree.path) for tree in self.folders.values()) else []
            return [file for file in files if split_mentioned(file.name) != "test"] or files
        below = [tree for tree in self.folders_called("data", "shards") if not is_pack(tree.path)]
        for tree in (self, *below):
            folder = tree.split_folder(split)
            inside = folder.files_like(kind) if folder else []
            if files := inside or [file for file in tree.files_like(kind) if _mentions(file.name, split)]:
                return files
        return []


def _mentions(name: str, split: str) -> bool:
    mentioned = split_mentioned(name)
    return mentioned == split if mentioned else split in words_of(name)

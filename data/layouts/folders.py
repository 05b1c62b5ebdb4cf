"""A folder for each class, with images at any depth."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..errors import DataError
from ..indexing.listing import Listing, Sample, Source
from ..indexing.names import SYNSET, is_image
from ..indexing.survey import Survey, list_folder
from .tree import Tree

_Identity = tuple[int, int]


@dataclass(frozen=True)
class ClassFolders(Source):
    folder: Path
    strays: int = 0

    @classmethod
    def at(cls, tree: Tree) -> Self:
        for file in tree.other_files:
            if not file.exists():  # a class on a disk that is not mounted must not just drop out
                raise DataError(f"{file} is a link to {file.readlink()}, which is missing. Restore or remove it.")
            if file.suffix == ".tar" and SYNSET.fullmatch(file.stem) and file.stem not in tree.folders:
                raise DataError(f"{tree.path} is partly unpacked: {file.name} has no folder. Unpack the rest.")
        return cls(tree.path, len(tree.images))

    @property
    def layout(self) -> str:
        return "class folders" + (f" (images outside them, left out: {self.strays})" if self.strays else "")

    @property
    def where(self) -> Path:
        return self.folder

    def scan(self, survey: Survey) -> Listing:
        survey.watch(self.folder)
        classes, _ = list_folder(self.folder)
        return Listing.of(
            Sample(image, name) for name in survey.track(classes) for image in images_under(self.folder / name, survey)
        )


def find(tree: Tree, split: str) -> Source | None:
    folder = tree.split_folder(split)
    return ClassFolders.at(folder) if folder and folder.folders else None


def images_under(folder: Path, survey: Survey) -> Iterator[str]:
    """Paths from the root. Links are followed, except those that lead back up."""
    above = frozenset(_identity(parent.stat()) for parent in folder.parents)
    return _walk(folder, above, survey)


def _walk(folder: Path, above: frozenset[_Identity], survey: Survey) -> Iterator[str]:
    if (identity := _identity(folder.stat())) in above:
        return
    survey.watch(folder)
    folders, files = list_folder(folder)
    prefix = survey.relative(folder)
    yield from (f"{prefix}/{name}" for name in files if is_image(name))
    for name in folders:
        yield from _walk(folder / name, above | {identity}, survey)


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino

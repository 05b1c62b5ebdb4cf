"""A folder for each class, with images at any depth."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Listing, Sample, Source, left_out
from halfstep.data.indexing.names import SYNSET, is_image, split_of_folder
from halfstep.data.indexing.survey import Survey, list_folder, walk
from halfstep.data.readers.packed import is_pack
from halfstep.data.readers.tree import Tree

_SUFFIX = re.compile(r"((?<=/)(metadata|labels))?\.[A-Za-z0-9]{1,8}\Z")  # a file of labels is counted by its name
_NOT_WORTH_MENTION = ("/Thumbs.db", "/desktop.ini")


@dataclass(frozen=True)
class ClassFolders(Source):
    folder: Path

    layout = "class folders"

    @classmethod
    def at(cls, tree: Tree) -> Self:
        for file in tree.other_files:
            if not file.exists():  # a class on a disk that is not mounted must not be skipped silently
                raise DataError(f"{file} is a link to {file.readlink()}, which is missing. Restore or remove it.")
            if file.suffix == ".tar" and SYNSET.fullmatch(file.stem) and file.stem not in tree.folders:
                raise DataError(f"{tree.path} is partly unpacked: {file.name} has no folder. Unpack the rest.")
        return cls(tree.path)

    def scan(self, survey: Survey) -> Listing:
        survey.watch(self.folder)
        folders, files = list_folder(self.folder)
        others = Counter("outside any class" for name in files if is_image(name))

        def samples() -> Iterator[Sample]:
            for name in survey.track([name for name in folders if not is_pack(self.folder / name)]):
                for file in files_under(self.folder / name, survey):
                    if is_image(file):
                        yield Sample(file, name)
                    elif not file.endswith(_NOT_WORTH_MENTION):  # it may be a photo of a kind that is not read
                        others[match[0].lower() if (match := _SUFFIX.search(file)) else "without a suffix"] += 1

        listing = Listing.of(samples())
        in_split = self.folder != survey.root or split_of_folder(self.folder.name)
        doubtful = [name for name in listing.labels if not in_split and split_of_folder(name)]
        return listing.saying(left_out(others), *(f"{name} is taken for a class, not a split" for name in doubtful))


def find(tree: Tree, split: str) -> Source | None:
    folder = tree.split_folder(split)
    return ClassFolders.at(folder) if folder and folder.folders else None


def files_under(folder: Path, survey: Survey) -> Iterator[str]:
    """Paths from the root. Links are followed, except those that lead back up."""
    for inner, files in walk(folder, survey=survey):
        prefix = survey.relative(inner)
        yield from (f"{prefix}/{name}" for name in files)

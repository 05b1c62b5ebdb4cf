"""A folder for each class, with images at any depth."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED, Listing, Row, Source
from halfstep.data.indexing.names import SYNSET, is_image, quoted, split_called, split_key, split_mentioned
from halfstep.data.indexing.scanner import Scanner, list_folder, walk
from halfstep.data.readers.packed import is_pack
from halfstep.data.readers.settings import FOLDERS, Reading, setting
from halfstep.data.readers.splits import looks_held_out
from halfstep.data.readers.tree import Tree
from halfstep.data.text import decode, is_utf8

FEW_FOLDERS = 4  # a root with more than this holds classes, and is not the dataset's parent

_SUFFIX = re.compile(r"((?<=/)(metadata|labels))?\.[A-Za-z0-9]{1,8}\Z")  # a file of labels is counted by its name
_NOT_WORTH_MENTION = ("/Thumbs.db", "/desktop.ini")
_NO_CLASS = re.compile(r"(jpeg)?(images|imgs?)([-_ ]?(part)?[-_ ]?\d+)?|jpg|annotations|part[-_ ]?\d+", re.IGNORECASE)
_IF_CLASSES = "If every folder is a class, set data.labels=folders."


@dataclass(frozen=True)
class ClassFolders(Source):
    folder: Path
    split: str  # that the folder's name states
    reading: Reading

    layout = "class folders"

    @classmethod
    def at(cls, tree: Tree, split: str, reading: Reading) -> Self:
        for file in tree.other_files:
            if not file.exists():  # a class on a disk that is not mounted must not be skipped silently
                raise DataError(f"{file} is a link to {file.readlink()}, which is missing. Restore or remove it.")
            if file.suffix == ".tar" and SYNSET.fullmatch(file.stem) and file.stem not in tree.folders:
                raise DataError(f"{tree.path} is partly unpacked: {file.name} has no folder. Unpack the rest.")
        return cls(tree.path, split, reading)

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        scanner.watch(self.folder)
        folders, files = list_folder(self.folder)
        if self.split == UNSTATED and self.reading.val_split:
            folders = [name for name in folders if split_key(name) != self.reading.val]
        others = Counter("outside any class" for name in files if is_image(name))
        inner_folders = set[tuple[str, str]]()

        def rows() -> Iterator[Row]:
            for name in scanner.track([name for name in folders if not is_pack(self.folder / name)]):
                label = self._label_for(name)
                for folder, files in walk(self.folder / name, scanner=scanner):
                    prefix = scanner.relative(folder)
                    for file in files:
                        if is_image(file):
                            yield Row(f"{prefix}/{file}", label)
                        elif not f"/{file}".endswith(
                            _NOT_WORTH_MENTION
                        ):  # it may be a photo of a kind that is not read
                            others[
                                match[0].lower() if (match := _SUFFIX.search(f"/{file}")) else "without a suffix"
                            ] += 1
                    if any(map(is_image, files)):
                        inner_folders.add((f"{folder.relative_to(self.folder / name)}/", label))

        listing = Listing.of(rows()).leaving_out(others)
        if self.reading.labels != FOLDERS:
            listing = replace(listing, fault=self._doubt(listing.labels, sorted(inner_folders)))
        return {UNSTATED: listing}

    def _label_for(self, name: str) -> str:
        if is_utf8(name):
            return name
        return decode(os.fsencode(name), self.reading.encoding, f"the name of {quoted(str(self.folder / name))}")

    def _doubt(self, classes: list[str], inner_folders: list[tuple[str, str]]) -> str:
        """Why these folders may be no classes, or may hold more than one split."""
        if len(classes) > 1 and (odd := next(filter(_NO_CLASS.fullmatch, classes), None)):
            return f"{self.folder / odd} is unlikely to be a class. Name a table with data.labels. {_IF_CLASSES}"
        if self.split == UNSTATED and (splits := _named_like_splits(classes)):
            return (
                f"in {self.folder}, {' and '.join(splits)} may be splits, not classes. Arrange the images as "
                f"train/CLASS_NAME/ and val/CLASS_NAME/, or validate on one with {setting('val_split', splits[0])}. "
                + _IF_CLASSES
            )
        inner = looks_held_out([folder for folder, _ in inner_folders], [label for _, label in inner_folders])
        if inner and self.split in ("train", UNSTATED):
            return (
                f"the classes in {self.folder} have folders such as {inner}, which look like a test or validation set. "
                "Arrange the images as train/CLASS_NAME/ and val/CLASS_NAME/. To train on all, set data.labels=folders."
            )
        return ""


def _named_like_splits(classes: list[str]) -> list[str]:
    """One class may be called `train`, beside car and ship, or `valid`, beside invalid."""
    named = [name for name in classes if split_called(name)]
    mentioned = {split_mentioned(name): name for name in classes if split_mentioned(name)}
    if len(classes) <= FEW_FOLDERS and "train" in mentioned and len(mentioned) > 1:
        return list(mentioned.values())
    return [] if [name.lower() for name in named] in (["train"], ["valid"]) else named


def files_under(folder: Path, scanner: Scanner) -> Iterator[str]:
    """Paths from the root. Links are followed, except those that lead back up."""
    for inner, files in walk(folder, scanner=scanner):
        prefix = scanner.relative(inner)
        yield from (f"{prefix}/{name}" for name in files)

"""ImageNet as image-net.org and Kaggle publish it: tars of classes, and validation images with no class folders."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from halfstep.data.errors import DataError
from halfstep.data.index import OWN_FILE
from halfstep.data.indexing.listing import UNSTATED, Listing, Place, Row, Source
from halfstep.data.indexing.names import SYNSET, is_image, split_called
from halfstep.data.indexing.scanner import Scanner, walk
from halfstep.data.readers.answers import VAL_IMAGE, Answers, find_answers
from halfstep.data.readers.tars import Member, members
from halfstep.data.readers.tree import Tree
from halfstep.data.waiting import watched

_KAGGLE_TREE = ("ILSVRC", "Data", "CLS-LOC")
_CLASS_TAR = re.compile(r"n\d{8}\.tar")


@dataclass(frozen=True)
class ClassTars(Source):
    """The tar of 1,000 tars, or the tars that it unpacks to."""

    tars: tuple[Path, ...]

    @property
    def layout(self) -> str:
        return "ILSVRC2012 tar" if len(self.tars) == 1 else "a tar for each class"

    @property
    def where(self) -> Path:
        return self.tars[0] if len(self.tars) == 1 else self.tars[0].parent

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        # In the order of the unpacked folders, so that a run draws the same batches from either.
        return {UNSTATED: Listing.of(sorted(self._rows(scanner)), map(scanner.relative, self.tars))}

    def _rows(self, scanner: Scanner) -> Iterator[Row]:
        for archive, path in enumerate(self.tars):
            size = scanner.watch(path).st_size
            with path.open("rb") as file:
                for name, offset, length in _members_of_members(file):
                    scanner.report(archive + offset / size, len(self.tars))
                    if is_image(name) and (synset := SYNSET.search(path.name) or SYNSET.search(name)):
                        yield Row(name, synset[0], (archive, offset, length))


@dataclass(frozen=True)
class FlatValidation(Source):
    images: Path  # the tar, or a folder
    answers: Answers

    @property
    def layout(self) -> str:
        return f"{'flat folder' if self.images.is_dir() else 'ILSVRC2012 tar'} labelled by {self.answers.title}"

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        synsets = self.answers.read(scanner)
        archives, images = [], list[tuple[str, Place]]()
        if self.images.is_dir():
            for folder, files in walk(self.images, scanner=scanner):
                prefix = scanner.relative(folder)
                images += [(f"{prefix}/{name}", OWN_FILE) for name in files if is_image(name)]
        else:
            scanner.watch(self.images)
            with self.images.open("rb") as file:
                images = sorted((name, (0, offset, length)) for name, offset, length in members(file) if is_image(name))
            archives = [scanner.relative(self.images)]
        listing = Listing.of(self._label(images, synsets), archives)
        return {UNSTATED: listing.leaving_out({"repeated images": len(images) - len(listing)})}

    def _label(self, images: Iterable[tuple[str, Place]], synsets: dict[int, str]) -> Iterator[Row]:
        """By the number in each name, so that a missing image shifts no label, and a copy is not counted twice."""
        seen: set[int] = set()
        for name, place in images:
            match = VAL_IMAGE.search(name)
            number = int(match[1]) if match else 0
            if number not in synsets:
                raise DataError(
                    f"{self.answers.title} has no label for {name} in {self.images}. "
                    "Remove the image, or get the labels again."
                )
            if number not in seen:
                seen.add(number)
                yield Row(name, synsets[number], place)


@watched
def inside_kaggle_tree(root: Path) -> Path:
    below = (root.joinpath(*_KAGGLE_TREE[depth:]) for depth in range(len(_KAGGLE_TREE)))
    return next((folder for folder in below if (folder / "train").is_dir() or (folder / "val").is_dir()), root)


def find_flat(folder: Tree) -> Source | None:
    """Also finds a folder that is only partly sorted into classes."""
    if not any(map(VAL_IMAGE.search, folder.images)):
        return None
    answers = _answers_near(folder.path)
    if folder.folders and not answers:
        raise DataError(f"{folder.path} is partly sorted into classes. Put ILSVRC2012_devkit_t12.tar.gz beside it.")
    return FlatValidation(folder.path, answers) if answers else None


def official_tars(tree: Tree, split: str) -> list[Path]:
    """The split's one tar, or else a tar for each class; in the root or in the split's folder."""
    files = [file for folder in (tree, *tree.split_folders(split)) for file in folder.other_files]
    whole = [file for file in files if file.name.lower() == f"ilsvrc2012_img_{split}.tar"]
    return whole[:1] or [file for file in files if split == "train" and _CLASS_TAR.fullmatch(file.name)]


def find_tars(tree: Tree, split: str) -> Source | None:
    tars = official_tars(tree, split)
    if not tars:
        return None
    if split == "train":
        return ClassTars(tuple(tars))
    if answers := _answers_near(tars[0]):
        return FlatValidation(tars[0], answers)
    raise DataError(f"the images in {tars[0]} have no labels. Put ILSVRC2012_devkit_t12.tar.gz beside it.")


def _members_of_members(file: BinaryIO) -> Iterator[Member]:
    for member in members(file):
        if member.name.endswith(".tar"):
            yield from (inner._replace(name=f"{member.name}/{inner.name}") for inner in members(file, within=member))
        else:
            yield member


def _answers_near(images: Path) -> Answers | None:
    """Among the images or beside them, or further up in a split's folder or Kaggle's tree."""
    for folder in (images, *images.parents):
        if answers := find_answers(folder):
            return answers
        if folder != images and folder.name not in _KAGGLE_TREE and not split_called(folder.name):
            break
    return None

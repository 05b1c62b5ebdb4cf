"""A folder for each class, with images at any depth."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED, Listing, Row, Source
from halfstep.data.indexing.names import SYNSET, is_image, quoted, split_called, split_key, split_mentioned
from halfstep.data.indexing.scanner import Scanner, list_folder, walk
from halfstep.data.readers.packed import is_pack
from halfstep.data.readers.settings import FOLDERS, Reading
from halfstep.data.readers.splits import looks_held_out
from halfstep.data.readers.tree import FEW_FOLDERS, Tree
from halfstep.data.text import decode, is_utf8
from halfstep.data.waiting import watched

_KIND_OF_FILE = re.compile(r"(^metadata|^labels)?\.[a-z0-9]{1,8}\Z")  # a file of labels is counted by its name
_NO_CLASS = re.compile(
    r"(jpeg)?(image|img)s?([-_ ]?(part)?[-_ ]?\d+)?|jpg|annotations|masks|part[-_ ]?\d+|unlabell?ed|no_label", re.I
)
_ARRANGE = "Arrange the images as train/CLASS_NAME/ and val/CLASS_NAME/."


@dataclass(frozen=True)
class ClassFolders(Source):
    folder: Path
    split: str  # that the folder's name states
    reading: Reading

    layout = "class folders"

    @classmethod
    @watched
    def at(cls, tree: Tree, split: str, reading: Reading) -> Self:
        for file in tree.other_files:
            if not file.exists():  # a class on a disk that is not mounted must not be skipped silently
                raise DataError(f"{file} is a link to {file.readlink()}, which is missing. Restore or remove it.")
            if file.suffix == ".tar" and SYNSET.fullmatch(file.stem) and file.stem not in tree.folders:
                raise DataError(f"{tree.path} is partly unpacked: {file.name} has no folder. Unpack the rest.")
        if len(tree.folders) == 1:  # it may be the folder that an archive unpacked to, as in seg_train/seg_train/
            (inner,) = tree.folders.values()
            is_doubled = inner.path.name == tree.path.name and inner.folders
            if is_doubled if split else inner.holds_classes:
                return cls(inner.path, split, reading)
        return cls(tree.path, split, reading)

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        scanner.watch(self.folder)
        folders, files = list_folder(self.folder)
        if self.split == UNSTATED and self.reading.val_split:
            folders = [name for name in folders if split_key(name) != self.reading.val]
        left_out = Counter("outside any class" for name in files if is_image(name))
        image_folders = defaultdict[str, list[str]](list)  # by class, as paths from its folder
        masks: list[Path] = []

        def rows() -> Iterator[Row]:
            for name in scanner.track([name for name in folders if not is_pack(self.folder / name)]):
                label = self._label_for(name)
                for folder, files in walk(self.folder / name, scanner=scanner):
                    prefix = scanner.relative(folder)
                    images = list(filter(is_image, files))
                    yield from (Row(f"{prefix}/{image}", label) for image in images)
                    if len(images) < len(files):
                        left_out.update(_kinds_of(set(files).difference(images)))
                    if images:
                        image_folders[label].append(str(folder.relative_to(self.folder / name)))
                        masks.extend(folder / mask for mask in _masks_among(images)[:1])

        listing = Listing.of(rows()).leaving_out(left_out)
        if self.reading.labels != FOLDERS and (doubt := self._doubt(image_folders, masks)):
            fault = (
                f"{doubt}\nFor a table of labels, set data.labels; for a public set in a format of its own, try "
                "data=torchvision. Only if each folder is one class, set data.labels=folders."
            )
            listing = replace(listing, fault=fault)
        return {UNSTATED: listing}

    def _label_for(self, name: str) -> str:
        if is_utf8(name):
            return name
        return decode(os.fsencode(name), self.reading.encoding, f"the name of {quoted(str(self.folder / name))}")

    def _doubt(self, image_folders: dict[str, list[str]], masks: list[Path]) -> str | None:
        """Why these folders may be no classes, or may hold more than one split."""
        classes = list(image_folders)
        if self.split == UNSTATED and (splits := _named_like_splits(classes)):
            return f"in {self.folder}, {' and '.join(splits)} may be splits, not classes. {_ARRANGE}"
        for name, inner in image_folders.items():
            # Only a split's name states that the level below it is the classes. Others may be domains or initials.
            is_stated = self.split != UNSTATED and len(classes) > 1
            if not is_stated and "." not in inner and (len(inner) > 1 or len(classes) == 1):
                return (
                    f"{self.folder / name} holds only further folders, such as {inner[0]}, so it may be no "
                    "class. If those are the classes or the splits, give it as data.root. That leaves out all that "
                    "lies beside it: to use that too, list the images as `file,label,split` in labels.csv."
                )
            if len(classes) > 1 and _NO_CLASS.fullmatch(name):
                return f"{self.folder / name} is unlikely to be a class."
            masks = masks + [self.folder / name / folder for folder in inner if folder.lower().endswith("masks")]
        if masks:
            return f"{masks[0]} would be read among the images of its class. Move the masks away."
        paths = [(f"{folder}/", name) for name, inner in image_folders.items() for folder in inner]
        if self.split in ("train", UNSTATED) and (example := looks_held_out(paths)):
            return f"the classes in {self.folder} have folders such as {example}, which look like a split. {_ARRANGE}"
        return None


def _masks_among(images: list[str]) -> list[str]:
    """Such as `1_mask.png`, beside `1.jpg`."""
    named_so = [name for name in images if "_mask." in name]
    stems = {name.rpartition(".")[0] for name in images} if named_so else set()
    return [name for name in named_so if name.rpartition("_mask.")[0] in stems]


def _kinds_of(files: set[str]) -> Iterator[str]:
    """Of files that are left out. They may be photos of a kind that is not read."""
    for name in sorted(files - {"Thumbs.db", "desktop.ini"}):
        match = _KIND_OF_FILE.search(name.lower())
        yield match[0] if match else "without a suffix"


def _named_like_splits(classes: list[str]) -> list[str]:
    """One class may be called `train`, beside car and ship, or `valid`, beside invalid."""
    mentioned = {split_mentioned(name): name for name in classes if split_mentioned(name)}
    if len(classes) <= FEW_FOLDERS and "train" in mentioned and len(mentioned) > 1:
        return list(mentioned.values())
    named = [name for name in classes if split_called(name)]
    return [] if len(named) == 1 and named[0].lower() in ("train", "valid") else named

"""Which images a data set holds, where their bytes are, and their labels."""

import errno
import hashlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DataError
from .strings import Strings

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")

# Where a sample's bytes are: a stretch of an archive, or, with archive -1, the whole file that has the sample's name.
PLACE = np.dtype([("archive", "<i4"), ("offset", "<i8"), ("length", "<i8")])
OWN_FILE = (-1, 0, 0)
MAX_OPEN_ARCHIVES = 128


@dataclass(frozen=True, eq=False)
class Split:
    """Arrays, not lists: a forked worker that touched a million Python objects would copy their pages."""

    root: Path
    names: Strings  # a path from the root, or a member of an archive
    labels: np.ndarray
    places: np.ndarray
    archives: Strings  # paths from the root
    fingerprint: str  # of the names and labels in order, wherever the root is mounted
    _open: dict[int, "_Descriptor"] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, sample: int) -> bytes:
        """The encoded image. Raises OSError."""
        archive, offset, length = self.places[sample].item()
        if archive < 0:
            with open(os.path.join(self.root, self.names[sample]), "rb", buffering=0) as file:
                return file.read()
        descriptor = self._descriptor(archive)
        encoded = os.pread(descriptor.number, length, offset)  # no file position for forked workers to share
        if len(encoded) < length:
            raise OSError(errno.EIO, "the archive ends before the image does", str(self.path(sample)))
        return encoded

    def path(self, sample: int) -> Path:
        """The file that holds the image: its own, or an archive."""
        archive = self.places["archive"][sample]
        return self.root / (self.names[sample] if archive < 0 else self.archives[archive])

    def name(self, sample: int) -> str:
        """For people, and so always printable."""
        member = "" if self.places["archive"][sample] < 0 else f":{self.names[sample]}"
        return os.fsencode(f"{self.path(sample)}{member}").decode(errors="backslashreplace")

    def _descriptor(self, archive: int) -> "_Descriptor":
        """Archives stay open, because on a network file system opening one costs as much as reading an image."""
        if (descriptor := self._open.get(archive)) is None:
            descriptor = _Descriptor(self.root / self.archives[archive])
            if len(self._open) < MAX_OPEN_ARCHIVES:  # under random access, no eviction policy would hit more often
                self._open[archive] = descriptor
        return descriptor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}


class _Descriptor:
    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@dataclass(frozen=True)
class Index:
    layout: str
    classes: list[str]
    train: Split | None
    val: Split | None


def index_folders(root: Path) -> Index:
    """Reads `root/train/CLASS/...` and `root/val/CLASS/...`. Validation labels are matched to training's by name."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Point data.root at the folder that holds train/ and val/.")
    train, val = _images_by_class(root / "train"), _images_by_class(root / "val")
    if unknown := sorted(val.keys() - train.keys()):
        raise DataError(
            f"{root / 'val'} has classes with no training images: {', '.join(unknown[:5])}. "
            "Give each the name of its folder in train/, or move it away."
        )
    classes = sorted(train)
    return Index(
        "class folders", classes, _split(root / "train", train, classes), _split(root / "val", val, classes)
    )


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    if not folder.is_dir():
        raise DataError(f"{folder} is missing. data.root must hold train/ and val/, with a folder for each class.")
    try:
        found = {
            entry.name: list(_images_under(entry.path, entry.name)) for entry in _entries(folder) if entry.is_dir()
        }
    except OSError as error:
        raise DataError(f"cannot list {error.filename}: {error.strerror}.") from error
    if not any(found.values()):
        raise DataError(f"{folder} holds no images in class folders. Put them in {folder / 'CLASS_NAME'}/.")
    return {name: images for name, images in found.items() if images}


def _images_under(folder: str, prefix: str) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_under(entry.path, f"{prefix}/{entry.name}")
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield f"{prefix}/{entry.name}"


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """In name order, without what editors and archivers leave behind."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: entry.name)


def _split(root: Path, images: dict[str, list[str]], classes: Sequence[str]) -> Split:
    label_of = {name: label for label, name in enumerate(classes)}
    names = Strings.of(image for group in images.values() for image in group)
    labels = np.repeat([label_of[name] for name in images], [len(group) for group in images.values()]).astype(np.int64)
    fingerprint = hashlib.sha256(names.text.tobytes() + labels.tobytes()).hexdigest()[:16]
    return Split(root, names, labels, np.array([OWN_FILE] * len(names), PLACE), Strings.of([]), fingerprint)

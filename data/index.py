"""Which images a data set holds, and their labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .errors import DataError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


@dataclass(frozen=True)
class Split:
    """Arrays, not lists: a forked worker that touched a million Python objects would copy their pages."""

    root: Path
    names: np.ndarray  # bytes, relative to the root
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, sample: int) -> Path:
        return self.root / os.fsdecode(self.names[sample])


@dataclass(frozen=True)
class Index:
    classes: list[str]
    train: Split
    val: Split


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
    return Index(classes, _split(root / "train", train, classes), _split(root / "val", val, classes))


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
    names = np.array([os.fsencode(image) for group in images.values() for image in group])
    labels = np.repeat([label_of[name] for name in images], [len(group) for group in images.values()])
    return Split(root, names, labels.astype(np.int64))

"""The public sets with formats of their own, as `torchvision.datasets` reads them."""

import inspect
import operator
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.files import atomic_write
from halfstep.data.images import ppm
from halfstep.data.indexing.cache import cache_file
from halfstep.data.indexing.listing import UNSTATED, Listing, Row, Source
from halfstep.data.indexing.names import split_key
from halfstep.data.indexing.scanner import Scanner, stamp
from halfstep.data.readers.headings import plain
from halfstep.data.readers.numbers import made_distinct
from halfstep.data.readers.settings import Reading
from halfstep.data.readers.tree import Tree

_SPLIT_NAMES = {"train": ["train", "trainval", "train-standard"], "val": ["val", "valid"]}
# These two decode an image as they give it, and take no loader that could give its path.
_FILES_OF = {
    "OxfordIIITPet": lambda dataset: zip(dataset._images, dataset._labels, strict=True),
    "GTSRB": lambda dataset: dataset._samples,
}
_OURS = {"ImageNet": "data=imagenet", "ImageFolder": "data=folder", "DatasetFolder": "data=folder"}
_DOWNLOADS = "torchvision"
_DEPTH, _MOST_ENTRIES = 3, 100  # where the files of labels may be


def download_folder(cache: Path) -> Path:
    """The root of a set that is given none."""
    folder = cache / _DOWNLOADS
    with suppress(OSError):  # opening it will say so
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class PublicSet(Source):
    root: Path
    reading: Reading
    split: str
    cache: Path

    def __repr__(self) -> str:
        return repr((self.root, self.reading, self.split))  # a dry run's cache is another folder with the same files

    @property
    def layout(self) -> str:
        return f"torchvision's {self.reading.dataset}"

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        kind = _kind_called(str(self.reading.dataset))
        try:
            dataset, name = self._open(kind)
            if dataset is None:
                return {}
            _watch_labels(Tree(self.root), scanner, _DEPTH)
            archive = cache_file(self.cache, self).with_suffix(".ppm")
            rows = list(self._rows(dataset, name, archive, scanner))
        except Exception as error:  # each set fails in its own way
            raise DataError(
                f"torchvision cannot read {kind.__name__} in {self.root} as images with one class each: "
                f"{str(error).strip() or repr(error)}\ndata.root is the folder that torchvision downloaded it into. "
                "Leave data.root unset to have it downloaded into the cache."
            ) from error
        remark = f"its {name} split" if split_key(name) != self.split else ""
        return {
            UNSTATED: Listing.of(rows, [str(archive)], stated_names=list(_class_names(dataset).values()), remark=remark)
        }

    def _open(self, kind: Any) -> tuple[Any, str]:
        """The split and its name there, or None if the set has no such split."""
        takes = inspect.signature(kind).parameters
        options: dict[str, Any] = {"loader": os.fspath} if "loader" in takes else {}
        if "download" in takes:  # nothing is written under a root of the user's
            options["download"] = self.root == (self.cache / _DOWNLOADS).resolve()
        if "small" in takes:  # Places365, which is published in two sizes
            options["small"] = not any(self.root.glob("*_large*"))
        names = _SPLIT_NAMES.get(self.split, [self.split])
        if self.split == "val" and not self.reading.val_split:
            names = [*names, "test"]  # most have no validation split, and their published scores are on this one
        if "split" in takes:
            for name in names:
                try:
                    return kind(str(self.root), split=name, **options), name
                except ValueError as error:
                    if "for argument split" not in str(error) or (self.split, name) == ("train", names[-1]):
                        raise
        elif "train" in takes and (self.split == "train" or "test" in names):
            name = "train" if self.split == "train" else "test"
            return kind(str(self.root), train=name == "train", **options), name
        elif self.split == "train":
            return kind(str(self.root), **options), "train"
        return None, ""

    def _rows(self, dataset: Any, split: str, archive: Path, scanner: Scanner) -> Iterator[Row]:
        """Files are read where they are. Images that a set keeps in arrays are written once to `archive`."""
        if files_of := _FILES_OF.get(type(dataset).__name__):
            items = files_of(dataset)
        else:
            items = (dataset[number] for number in scanner.track(range(len(dataset))))
        names = _class_names(dataset)
        with ExitStack() as stack:
            file = None
            for number, (image, target) in enumerate(items):
                label = names.get(operator.index(target), str(int(target)))
                path = image if isinstance(image, str | Path) else getattr(image, "filename", None)
                if path:
                    yield Row(os.path.relpath(path, self.root), label)
                    continue
                if file is None:
                    archive.parent.mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context(atomic_write(archive))
                encoded = ppm.encode(np.asarray(image.convert("RGB")), None)
                yield Row(f"{split}/{number:06}.ppm", label, (0, file.tell(), len(encoded)))
                file.write(encoded)
        if file:
            scanner.stamps[str(archive)] = stamp(archive.stat())


def _kind_called(name: str) -> Any:
    from torchvision import datasets  # which takes seconds to import

    kinds = {plain(each): getattr(datasets, each) for each in datasets.__all__ if each[0].isupper()}
    if not (kind := kinds.get(plain(name))):
        raise DataError(
            f"torchvision.datasets has no {name}. Set data.dataset to one such as CIFAR10, CIFAR100, FashionMNIST, "
            "Food101, OxfordIIITPet, Flowers102, FGVCAircraft or Places365."
        )
    if ours := _OURS.get(kind.__name__):
        raise DataError(f"halfstep reads {kind.__name__}'s files itself. Use {ours}.")
    return kind


def _class_names(dataset: Any) -> dict[int, str]:
    """By number. Places365 sorts its `classes`, so `class_to_idx` has the last word."""
    names = dict(enumerate(getattr(dataset, "classes", None) or getattr(dataset, "categories", ())))
    names |= {number: name for name, number in reversed(getattr(dataset, "class_to_idx", {}).items())}
    return made_distinct(dict(sorted(names.items())))


def _watch_labels(tree: Tree, scanner: Scanner, depth: int) -> None:
    """Which files a set reads is its own affair, so any near the top may be one."""
    with suppress(OSError):
        for file in tree.other_files[:_MOST_ENTRIES]:
            scanner.watch(file)
        if depth > 1 and len(tree.folders) <= _MOST_ENTRIES:
            for folder in tree.folders.values():
                _watch_labels(folder, scanner, depth - 1)

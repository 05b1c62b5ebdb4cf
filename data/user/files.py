"""Looks behind the user's own torch Datasets, for validation images that are trained on and files that load blank."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from halfstep.data.errors import DataError
from halfstep.data.images.value_range import DARK_LEVELS, sample_extents
from halfstep.data.index import OWN_FILE, PLACE, Split
from halfstep.data.indexing.contents import Contents, digest_of
from halfstep.data.indexing.copies import originals_of
from halfstep.data.strings import Strings
from halfstep.data.user.dataset import seed_host_generators

MOST_LOADED = 20_000  # items of both sets. Loading more, in one process and at every start, would take too long
_TRIED = 16  # deep files

_Item = tuple[Any, int]  # a dataset that is no Subset or ConcatDataset, and an index into it


def copies_among(val_set: Any, train_set: Any, cache: Path) -> np.ndarray:
    """Whether each validation item is a training item, or has the bytes of one."""
    if val_set is not train_set and _is_benchmark(val_set):
        return np.zeros(len(val_set), bool)
    val, train = list(_items(val_set)), list(_items(train_set))
    val_files, train_files = _files(val), _files(train)
    if val_files and train_files:
        return originals_of(Contents(val_files, cache), Contents(train_files, cache)) >= 0
    may_load = len(val) + len(train) <= MOST_LOADED
    with torch.random.fork_rng(devices=[]):
        trained = {_identity(*item, may_load) for item in train}
        return np.array([_identity(*item, may_load) in trained for item in val])


def files_behind(dataset: Any) -> Split | None:
    """If every item is a file of an ImageFolder, and it is no benchmark, which keeps its protocol. Each label is 0."""
    return None if _is_benchmark(dataset) else _files(list(_items(dataset)))


def refuse_blank_files(dataset: Any, cache: Path) -> None:
    """torchvision's loader clips deep grey at 255, and keeps the top 8 bits of deep colour."""
    items = list(_items(dataset))
    if not (files := _files(items)):
        return
    loaded = {path: items[0][0].loader(path) for path in islice(sample_extents(files, cache), _TRIED)}
    blank = [path for path, image in loaded.items() if isinstance(image, Image.Image) and _is_blank(np.asarray(image))]
    if 2 * len(blank) > len(loaded):
        raise DataError(
            f"the dataset's loader turns deep images such as {blank[0]} nearly black or white. "
            "Give it a loader that scales them to 8 bits, or let halfstep read the files with data=folder."
        )


def _is_blank(pixels: np.ndarray) -> bool:
    return pixels.dtype == np.uint8 and (np.median(pixels) == 255 or np.quantile(pixels, 0.99) <= DARK_LEVELS)


def _is_benchmark(dataset: Any) -> bool:
    """A whole split of one of torchvision's public sets keeps its protocol."""
    package, _, module = type(dataset).__module__.rpartition(".")
    return package == "torchvision.datasets" and module != "folder"


def _items(dataset: Any) -> Iterator[_Item]:
    if isinstance(dataset, Subset):
        whole = list(_items(dataset.dataset))
        yield from (whole[index] for index in dataset.indices)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _items(part)
    else:
        yield from ((dataset, index) for index in range(len(dataset)))


def _files(items: list[_Item]) -> Split | None:
    from torchvision.datasets import DatasetFolder  # which takes seconds to import

    if not all(isinstance(dataset, DatasetFolder) for dataset, _ in items):
        return None
    paths = Strings.of(os.path.abspath(dataset.samples[index][0]) for dataset, index in items)
    labels, places = np.zeros(len(items), np.int64), np.full(len(items), np.array(OWN_FILE, PLACE))
    return Split.of(Path(items[0][0].root).absolute(), paths, labels, places, Strings.of([]))


def _identity(dataset: Any, index: int, may_load: bool) -> object:
    """The digest of the image, before any transform where the dataset shows that. Failing this, the item's place."""
    stored = dataset.tensors[0] if isinstance(dataset, TensorDataset) else getattr(dataset, "data", None)
    with suppress(Exception):  # an item that cannot be loaded is the loader's to report
        if isinstance(stored, np.ndarray | torch.Tensor) and stored.ndim > 2 and len(stored) == len(dataset):
            return _digest(stored[index])
        if may_load:
            seed_host_generators(0)  # so that random transforms treat two copies alike
            return _digest(dataset[index][0])
    return id(dataset), index


def _digest(image: Any) -> int:
    if isinstance(image, Image.Image):
        image = image.convert("RGB")  # palette images differ by more than their indices
    pixels = np.asarray(image.detach().cpu().double() if isinstance(image, torch.Tensor) else image)
    return digest_of(repr(pixels.shape).encode() + pixels.tobytes())

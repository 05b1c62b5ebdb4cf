"""Batches from the user's own torch Dataset, whose items are an image and a class index."""

import dataclasses
import hashlib
import operator
import random
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from halfstep.data.batches import Batch, EvalImages, Loaded, TrainImages
from halfstep.data.errors import DataError
from halfstep.data.images import ppm
from halfstep.data.sampler import Request


@dataclass(frozen=True)
class UserImages:
    """A float tensor is taken as it is. Any other image goes through `transform`, as a file's pixels would."""

    dataset: Any
    transform: TrainImages | EvalImages  # with no split
    classes: int

    @property
    def size(self) -> int:
        return self.transform.size

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        seeds = request.seeds or request.samples
        images, labels = zip(*map(self._item, request.samples, seeds), strict=True)
        if not is_ready(images[0]):
            held = _Held([ppm.encode(_rgb(image), None) for image in images], np.array(labels))
            numbered = dataclasses.replace(request, samples=list(range(len(images))))
            return dataclasses.replace(self.transform, split=held).load(numbered, memory)  # type: ignore[arg-type]
        if len(shapes := {tuple(np.shape(image)) for image in images}) > 1 or images[0].ndim != 3:
            raise DataError(f"a dataset's float tensors must share one shape (C, H, W), but are {sorted(shapes)}.")
        return Loaded(
            Batch(torch.stack([image.permute(1, 2, 0) for image in images]).float(), torch.tensor(labels)), {}
        )

    def _item(self, sample: int, seed: int) -> tuple[Any, int]:
        # Its transforms draw from the global generators. Seeded for each view, a run is the same for any workers.
        seed_host_generators(seed)
        image, label = item_of(self.dataset, sample)
        if not 0 <= label < self.classes:
            raise DataError(
                f"item {sample} of the dataset has the label {label}, but there are {self.classes} classes."
            )
        return image, label


@dataclass(frozen=True)
class _Held:
    """A batch's images, in place of a Split."""

    images: list[bytes]
    labels: np.ndarray
    raw: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def for_size(self, _size: int) -> "_Held":
        return self

    def read(self, sample: int) -> bytes:
        return self.images[sample]

    def name(self, _sample: int) -> str:
        return "an image of the dataset"


def seed_host_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def item_of(dataset: Any, sample: int) -> tuple[Any, int]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise DataError(f"a dataset needs a length above 0, and items by index. This {type(dataset).__name__} has not.")
    try:
        item = dataset[sample]
        if isinstance(item, tuple | list) and item and isinstance(item[0], Image.Image):
            item[0].load()  # Image.open has read only the header
    except Exception as error:  # as a DataError, it makes the run save before it stops
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename}:{frame.lineno}"
        raise DataError(f"item {sample} of the dataset raises {error!r}, at {place}.") from error
    try:
        image, label = item if isinstance(item, tuple | list) else ()
        return image, operator.index(label)
    except (TypeError, ValueError) as error:
        raise DataError(f"item {sample} of the dataset is not a pair of an image and a class index.") from error


def is_ready(image: Any) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()


def _rgb(image: Any) -> np.ndarray:
    if isinstance(image, Tensor):
        image = image.movedim(0, -1).squeeze(-1).numpy() if image.ndim == 3 else image.numpy()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (3,)) and image.ndim > 1:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image) or image.mode.startswith(("I", "F")):
        raise DataError(
            "a dataset's image must be an 8-bit Pillow image, a uint8 (H, W, 3) array, or a (C, H, W) tensor that is "
            f"uint8 or normalised floats. This is a {type(image).__name__} of shape {np.shape(image)}."
        )
    return np.asarray(image.convert("RGB"))


def fingerprint_of(dataset: Any) -> str:
    """It tells splits apart: another random split would validate on images that were trained on."""
    if not isinstance(dataset, Subset):
        return f"{len(dataset)} of {type(dataset).__name__}"
    digest = hashlib.sha256(np.asarray(dataset.indices, np.int64).tobytes()).hexdigest()[:16]
    return f"{digest} from {fingerprint_of(dataset.dataset)}"


def stated_classes(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return stated_classes(dataset.dataset)
    classes = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    return None if classes is None else [str(name) for name in classes]


def stated_labels(dataset: Any) -> Sequence[int] | None:
    """As torchvision's datasets list them, which saves loading every image."""
    if isinstance(dataset, Subset):
        whole = stated_labels(dataset.dataset)
        return None if whole is None else [whole[index] for index in dataset.indices]
    labels = None if getattr(dataset, "target_transform", None) else getattr(dataset, "targets", None)
    return labels if labels is not None and len(labels) == len(dataset) else None

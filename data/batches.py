"""Turns a sampler's requests into batches."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch.utils.data import get_worker_info

from .augment import centre_crop, random_crop
from .decode import decode
from .index import Split
from .sampler import Request


class Batch(NamedTuple):
    pixels: torch.Tensor  # uint8, (N, H, W, 3)
    labels: torch.Tensor  # int64, (N,)


class BatchSource(Protocol):
    def __len__(self) -> int: ...

    def load(self, request: Request) -> Batch: ...


@dataclass(frozen=True)
class TrainImages:
    split: Split
    size: int

    def __len__(self) -> int:
        return len(self.split)

    def load(self, request: Request) -> Batch:
        images = (
            random_crop(decode(self.split.path(sample)), self.size, random.Random(seed))
            for sample, seed in zip(request.samples, request.seeds, strict=True)
        )
        return _batch(images, self.split.labels[request.samples], self.size)


@dataclass(frozen=True)
class EvalImages:
    split: Split
    short_side: int
    size: int

    def __len__(self) -> int:
        return len(self.split)

    def load(self, request: Request) -> Batch:
        images = (
            centre_crop(decode(self.split.path(sample)), self.short_side, self.size) for sample in request.samples
        )
        return _batch(images, self.split.labels[request.samples], self.size)


@dataclass(frozen=True)
class SyntheticImages:
    """The same noise for every request, so that loading costs nothing."""

    images: int
    num_classes: int
    size: int
    pinned: bool = False
    _batches: dict[int, Batch] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.images

    def load(self, request: Request) -> Batch:
        count = len(request.samples)
        if count not in self._batches:
            generator = torch.Generator().manual_seed(request.samples[0])
            pixels = torch.randint(256, (count, self.size, self.size, 3), dtype=torch.uint8, generator=generator)
            labels = torch.randint(self.num_classes, (count,), generator=generator)
            self._batches[count] = Batch(pixels.pin_memory() if self.pinned else pixels, labels)
        return self._batches[count]


def _batch(images: Iterable[Image.Image], labels: np.ndarray, size: int) -> Batch:
    pixels = torch.empty(len(labels), size, size, 3, dtype=torch.uint8)
    if get_worker_info() is not None:
        # Written straight into shared memory, the batch needs no copy to leave the worker.
        pixels.set_(torch.UntypedStorage._new_shared(pixels.nbytes), 0, pixels.shape, pixels.stride())
    for slot, image in zip(pixels.numpy(), images, strict=True):
        slot[...] = np.asarray(image)
    return Batch(pixels, torch.from_numpy(labels))

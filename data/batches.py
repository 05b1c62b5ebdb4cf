"""Turns a sampler's requests into batches."""

import errno
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep.data.augment.crops import ASPECT, FITS, GREY, INTERPOLATIONS, MIN_AREA, centre_crop, random_crop
from halfstep.data.augment.image_ops import Colour
from halfstep.data.augment.policies import Policy
from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, Picture
from halfstep.data.images.deep import ValueRange
from halfstep.data.images.pictures import open_picture
from halfstep.data.index import Split
from halfstep.data.sampler import Request
from halfstep.data.waiting import watched

MAX_REPLACEMENTS = 50  # for one sample


class Batch(NamedTuple):
    pixels: Tensor  # uint8, (N, H, W, 3)
    labels: Tensor  # int64, (N,)


class Loaded(NamedTuple):
    batch: Batch
    damaged: dict[int, str]  # by sample: the file's name and what is wrong with it


class BatchSource(Protocol):
    @property
    def size(self) -> int:
        """The side of the largest image."""

    def __len__(self) -> int: ...

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        """The pixels are written into `memory`, a flat uint8 buffer, if that is given."""


@dataclass(frozen=True)
class _Images:
    split: Split
    size: int
    orient: bool = field(default=False, kw_only=True)
    fit: str = field(default="crop", kw_only=True)
    fill: Colour = field(default=GREY, kw_only=True)  # of the padding
    value_range: ValueRange | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.fit not in FITS:
            raise ValueError(f"fit must be one of {', '.join(FITS)}, not {self.fit!r}")

    def __len__(self) -> int:
        return len(self.split)

    @watched
    def first_readable(self, samples: Iterable[int]) -> int | None:
        for sample in samples:
            try:
                picture = self._open(sample)
                picture.crop((0, 0, picture.width, picture.height), target=1)
            except (BadImage, OSError) as error:
                describe_fault(self.split, sample, error)
            else:
                return sample
        return None

    def _open(self, sample: int, *, shared: bool = False) -> Picture:
        return open_picture(self.split, sample, orient=self.orient, shared=shared, value_range=self.value_range)


@dataclass(frozen=True)
class TrainImages(_Images):
    sizes: Sequence[int] = ()  # one for each of the first epochs; later ones use `size`
    min_area: float = MIN_AREA
    policy: Policy = field(default_factory=Policy)
    interpolation: str = field(default="bilinear", kw_only=True)  # of the crop, and of the policy's geometric ops
    aspect: Sequence[float] = field(default=ASPECT, kw_only=True)
    hflip: float = field(default=0.5, kw_only=True)
    vflip: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}")

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        """An image's views share one decode. A damaged image is replaced by a random other, with that one's label."""
        size = _size_for(request, self.sizes, self.size)
        pixels, samples, damaged = _pixels(memory, len(request.samples), size), list(request.samples), dict[int, str]()
        views = defaultdict[int, list[tuple[int, int]]](list)
        for slot, (sample, seed) in enumerate(zip(request.samples, request.seeds, strict=True)):
            views[sample].append((slot, seed))
        slots = pixels.permute(0, 3, 1, 2).split(1)
        with torch.inference_mode():  # autograd's bookkeeping shows beside so little work
            for sample, its_views in views.items():  # image by image, so that only one is held decoded
                opened: dict[int, Picture] | None = {} if len(its_views) > 1 else None
                for slot, seed in its_views:
                    samples[slot], view = self._view(sample, size, random.Random(seed), opened, damaged)
                    slots[slot].copy_(view)
        return Loaded(Batch(pixels, torch.from_numpy(self.split.labels[samples])), damaged)

    def _view(
        self, sample: int, size: int, rng: random.Random, opened: dict[int, Picture] | None, damaged: dict[int, str]
    ) -> tuple[int, Tensor]:
        """A view of `sample` or of its replacement, and which it is. `opened` keeps the picture for its other views."""
        for _ in range(MAX_REPLACEMENTS):
            try:
                if opened is None:
                    return sample, self._augment(self._open(sample), size, rng)
                if sample not in opened:
                    opened[sample] = self._open(sample, shared=True)
                return sample, self._augment(opened[sample], size, rng)
            except (BadImage, OSError) as error:
                damaged[sample] = describe_fault(self.split, sample, error)
            sample, opened = rng.randrange(len(self)), None
        raise DataError(
            f"{MAX_REPLACEMENTS} training images in a row cannot be read, such as "
            f"{next(iter(damaged.values()))}\nCheck that the data is still there, with halfstep check-data."
        )

    def _augment(self, picture: Picture, size: int, rng: random.Random) -> Tensor:
        image = random_crop(
            picture,
            size,
            rng,
            self.min_area,
            self.interpolation,
            aspect=self.aspect,
            hflip=self.hflip,
            vflip=self.vflip,
            fit=self.fit,
            fill=self.fill,
        )
        return self.policy(image, rng.getrandbits(63), self.interpolation) if self.policy else image


@dataclass(frozen=True)
class EvalImages(_Images):
    short_side: int
    interpolation: str = "bilinear"
    round_down: bool = False

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        """A damaged image is left out, for the caller to count as wrong."""
        pixels, damaged = _pixels(memory, len(request.samples), self.size), dict[int, str]()
        samples = list[int]()
        for sample in request.samples:
            try:
                picture = self._open(sample)
                view = centre_crop(
                    picture,
                    self.short_side,
                    self.size,
                    self.interpolation,
                    fit=self.fit,
                    fill=self.fill,
                    round_down=self.round_down,
                )
            except (BadImage, OSError) as error:
                damaged[sample] = describe_fault(self.split, sample, error)
            else:
                pixels[len(samples)] = view[0].permute(1, 2, 0)
                samples.append(sample)
        return Loaded(Batch(pixels[: len(samples)], torch.from_numpy(self.split.labels[samples])), damaged)


@dataclass(frozen=True)
class SyntheticImages:
    """The same noise for every request, so that loading costs nothing."""

    images: int
    num_classes: int
    size: int
    pinned: bool = False
    sizes: Sequence[int] = ()
    _batches: dict[tuple[int, int], Batch] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.images

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        count, size = len(request.samples), _size_for(request, self.sizes, self.size)
        if (count, size) not in self._batches:
            generator = torch.Generator().manual_seed(0)
            pixels = torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator)
            labels = torch.randint(self.num_classes, (count,), generator=generator)
            self._batches[count, size] = Batch(pixels.pin_memory() if self.pinned else pixels, labels)
        return Loaded(self._batches[count, size], {})


def describe_fault(split: Split, sample: int, error: Exception) -> str:
    """Raises if the fault is this process's, since the image must not be taken for damaged."""
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        raise DataError(f"cannot open {split.name(sample)}: too many files are open. Raise ulimit -n.") from error
    return f"{split.name(sample)}: {getattr(error, 'strerror', None) or error}"


def _size_for(request: Request, sizes: Sequence[int], last: int) -> int:
    return sizes[request.epoch] if request.epoch < len(sizes) else last


def _pixels(memory: Tensor | None, count: int, size: int) -> Tensor:
    length = count * size * size * 3
    return (torch.empty(length, dtype=torch.uint8) if memory is None else memory[:length]).view(count, size, size, 3)

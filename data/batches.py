"""Turns a sampler's requests into batches."""

import errno
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep.data.augment.crops import (
    ASPECT,
    FITS,
    GREY,
    INTERPOLATIONS,
    MIN_AREA,
    Crop,
    centre_crop,
    pick_interpolation,
    random_crop,
    random_shift,
    resize,
)
from halfstep.data.augment.image_ops import Colour
from halfstep.data.augment.policies import Policy
from halfstep.data.crop_buffer import CropBuffer, CropWriter, max_side
from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, Picture
from halfstep.data.images.deep import ValueRange
from halfstep.data.images.pictures import open_picture
from halfstep.data.index import Split
from halfstep.data.sampler import Request
from halfstep.data.waiting import watched

MAX_REPLACEMENTS = 50  # for one sample
_MEASURED_IMAGES = 9

_View = tuple[int, Crop, random.Random]  # its place in the batch, its crop, and the generator for its other draws


class Batch(NamedTuple):
    pixels: Tensor | CropBuffer  # uint8, (N, H, W, 3)
    labels: Tensor  # int64, (N,)

    @property
    def images(self) -> Tensor:
        """The pixels of a batch that the host has resized, as it does every validation batch."""
        assert isinstance(self.pixels, Tensor)
        return self.pixels

    def first(self, count: int) -> "Batch":
        return Batch(self.pixels[:count], self.labels[:count])

    def pin_memory(self) -> "Batch":
        return Batch(self.pixels.pin_memory(), self.labels.pin_memory())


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
                picture = self._open(self.split, sample)
                picture.crop((0, 0, picture.width, picture.height), target=1)
            except (BadImage, OSError) as error:
                describe_fault(self.split, sample, error)
            else:
                return sample
        return None

    @watched
    def typical_side(self) -> int | None:
        """The median long side of a few images from all over the split. None if none of them can be opened."""
        sides = []
        for sample in range(0, len(self), math.ceil(len(self) / _MEASURED_IMAGES)):
            with suppress(BadImage, OSError):  # counted when it is loaded
                picture = self._open(self.split, sample)
                sides.append(max(picture.width, picture.height))
        return statistics.median_high(sides) if sides else None

    def _open(self, split: Split, sample: int, *, shared: bool = False) -> Picture:
        return open_picture(split, sample, orient=self.orient, shared=shared, value_range=self.value_range)


@dataclass(frozen=True)
class TrainImages(_Images):
    sizes: Sequence[int] = ()  # one for each of the first epochs; later ones use `size`
    min_area: float = MIN_AREA
    policy: Policy = field(default_factory=Policy)
    interpolation: str = field(default="bilinear", kw_only=True)  # of the crop, and of the policy's geometric ops
    aspect: Sequence[float] = field(default=ASPECT, kw_only=True)
    padding: int = field(default=0, kw_only=True)
    hflip: float = field(default=0.5, kw_only=True)
    vflip: float = field(default=0.0, kw_only=True)
    resize_on: str = field(default="host", kw_only=True)  # or "device", which gets each batch as a CropBuffer

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}")
        is_padded = self.padding or self.fit == "pad"
        if self.resize_on == "device" and (self.policy or self.interpolation != "bilinear" or is_padded):
            raise ValueError("the device resizes only bilinearly, and with no policy or padding")

    def load(self, request: Request, memory: Tensor | None = None) -> Loaded:
        """An image's views share one decode. A damaged image is replaced by a random other, with that one's label."""
        size, damaged = _size_for(request, self.sizes, self.size), dict[int, str]()
        samples = list(request.samples)
        fill = self._unresized if self.resize_on == "device" else self._resized
        pixels = fill(self._views(request, size, samples, damaged), len(samples), size, memory)
        return Loaded(Batch(pixels, torch.from_numpy(self.split.labels[samples])), damaged)

    def split_for(self, request: Request) -> Split:
        """The stored size that `request` reads."""
        return self.split.for_size(_size_for(request, self.sizes, self.size))

    def _resized(self, views: Iterable[_View], count: int, size: int, memory: Tensor | None) -> Tensor:
        pixels = _pixels(memory, count, size)
        slots = pixels.permute(0, 3, 1, 2).split(1)
        with torch.inference_mode():  # autograd's bookkeeping shows beside so little work
            for slot, crop, rng in views:
                image = crop.resized(size, pick_interpolation(self.interpolation, rng), self.fill)
                if self.padding:
                    image = random_shift(image, self.padding, rng)
                if self.policy:
                    image = self.policy(image, rng.getrandbits(63), self.interpolation)
                slots[slot].copy_(image)
        return pixels

    def _unresized(self, views: Iterable[_View], count: int, size: int, memory: Tensor | None) -> CropBuffer:
        writer, longest = CropWriter(count, size, memory), max_side(size)
        for slot, crop, _ in views:
            pixels = crop.pixels
            if max(pixels.shape[:2]) > longest:
                pixels = resize(pixels, size, size)[0].permute(1, 2, 0).numpy()
            writer.write(slot, pixels, crop.hflip, crop.vflip)
        return writer.finish()

    def _views(self, request: Request, size: int, samples: list[int], damaged: dict[int, str]) -> Iterator[_View]:
        """Image by image, so that only one is held decoded. Any replacement is noted in `samples`."""
        split = self.split_for(request)
        views = defaultdict[int, list[tuple[int, int]]](list)
        for slot, (sample, seed) in enumerate(zip(request.samples, request.seeds, strict=True)):
            views[sample].append((slot, seed))
        for sample, its_views in views.items():
            opened: dict[int, Picture] | None = {} if len(its_views) > 1 else None
            for slot, seed in its_views:
                rng = random.Random(seed)
                samples[slot], crop = self._readable_crop(split, sample, size, rng, opened, damaged)
                yield slot, crop, rng

    def _readable_crop(
        self,
        split: Split,
        sample: int,
        size: int,
        rng: random.Random,
        opened: dict[int, Picture] | None,
        damaged: dict[int, str],
    ) -> tuple[int, Crop]:
        """A crop of `sample` or of its replacement, and which it is. `opened` keeps the picture for its other views."""
        for _ in range(MAX_REPLACEMENTS):
            try:
                if opened is None:
                    return sample, self._crop(self._open(split, sample), size, rng)
                if sample not in opened:
                    opened[sample] = self._open(split, sample, shared=True)
                return sample, self._crop(opened[sample], size, rng)
            except (BadImage, OSError) as error:
                damaged[sample] = describe_fault(split, sample, error)
            sample, opened = rng.randrange(len(self)), None
        raise DataError(
            f"{MAX_REPLACEMENTS} training images in a row cannot be read, such as "
            f"{next(iter(damaged.values()))}\nCheck that the data is still there, with halfstep check-data."
        )

    def _crop(self, picture: Picture, size: int, rng: random.Random) -> Crop:
        return random_crop(
            picture, size, rng, self.min_area, aspect=self.aspect, hflip=self.hflip, vflip=self.vflip, fit=self.fit
        )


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
                picture = self._open(self.split, sample)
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

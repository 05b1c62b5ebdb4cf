"""Crops and resizes, in uint8 throughout. A resized image is a channels-last (1, 3, H, W) tensor."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data.augment.image_ops import Colour, pad
from halfstep.data.images.decode import Picture
from halfstep.data.images.jpeg import Box

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

INTERPOLATIONS = ("bilinear", "bicubic", "random")  # for training
FITS = ("crop", "squash", "pad")  # how an image meets a square input

MIN_AREA = 0.08
ASPECT = (3 / 4, 4 / 3)
_LONGEST = 16  # times the short side


def mean_colour(mean: Sequence[float]) -> Colour:
    """The colour that is zero once normalised."""
    return tuple(min(max(round(255 * level), 0), 255) for level in mean)


GREY = mean_colour(MEAN)


def random_box(
    width: int, height: int, rng: random.Random, min_area: float = MIN_AREA, aspect: Sequence[float] = ASPECT
) -> Box:
    """Distributed as in torchvision's RandomResizedCrop."""
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        ratio = math.exp(rng.uniform(math.log(aspect[0]), math.log(aspect[1])))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = rng.randint(0, width - w), rng.randint(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, round(height * aspect[1]) or 1), min(height, round(width / aspect[0]) or 1)
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


class Crop(NamedTuple):
    """A training view that has been drawn and decoded, and has yet to be resized and flipped."""

    pixels: np.ndarray  # uint8, (H, W, 3)
    hflip: bool
    vflip: bool
    place: tuple[int, int, int, int]  # its width, height, left and top in the view, which only padding leaves unfilled

    def resized(self, size: int, interpolation: str = "bilinear", fill: Colour = GREY) -> Tensor:
        width, height, left, top = self.place
        image = resize(self.pixels, height, width, interpolation)
        if (width, height) != (size, size):
            image = _on_square(image, size, left, top, fill)
        flips = [axis for axis, is_flipped in ((3, self.hflip), (2, self.vflip)) if is_flipped]
        return image.flip(flips) if flips else image


def random_crop(
    picture: Picture,
    size: int,
    rng: random.Random,
    min_area: float = MIN_AREA,
    *,
    aspect: Sequence[float] = ASPECT,
    hflip: float = 0.5,
    vflip: float = 0.0,
    fit: str = "crop",
) -> Crop:
    """For a view of `size`. With `squash` or `pad` it is a crop of the squared picture, which is never built."""
    if fit == "crop":
        box, width, height, x, y = random_box(picture.width, picture.height, rng, min_area, aspect), size, size, 0, 0
    else:
        side, project = max(picture.width, picture.height), _squashed if fit == "squash" else _padded
        square = random_box(side, side, rng, min_area, aspect)
        left, right, width, x = project(square[0], square[2], side, picture.width, size)
        top, bottom, height, y = project(square[1], square[3], side, picture.height, size)
        box = left, top, right, bottom
    pixels = picture.crop(box, size)
    is_mirrored = rng.random() < hflip
    is_upturned = vflip > 0 and rng.random() < vflip  # no draw when it is off, so that a seed keeps its views
    return Crop(pixels, is_mirrored, is_upturned, (width, height, x, y))


def _squashed(start: int, end: int, side: int, length: int, size: int) -> tuple[int, int, int, int]:
    """For one axis of a crop of the square: its start and end in the picture, and its length and offset in the view."""
    return start * length // side, math.ceil(end * length / side), size, 0


def _padded(start: int, end: int, side: int, length: int, size: int) -> tuple[int, int, int, int]:
    """As `_squashed`. The crop slides to take in as much of the picture as it can, so that none is all padding."""
    spare = length - (end - start)
    first = min(max(start - (side - length) / 2, min(spare, 0)), max(spare, 0))
    if spare >= 0:
        return int(first), int(first) + end - start, size, 0
    scaled = round(length / ((end - start) / size)) or 1
    return 0, length, scaled, int((size - scaled) * first / spare)


def random_shift(image: Tensor, padding: int, rng: random.Random) -> Tensor:
    """Distributed as in torchvision's RandomCrop of the image's own size, with that much black padding."""
    left, top = rng.randint(0, 2 * padding), rng.randint(0, 2 * padding)
    return F.pad(image, (padding,) * 4)[:, :, top : top + image.shape[2], left : left + image.shape[3]]


def pick_interpolation(interpolation: str, rng: random.Random) -> str:
    return rng.choice(("bilinear", "bicubic")) if interpolation == "random" else interpolation


def centre_crop(
    picture: Picture,
    short_side: int,
    size: int,
    interpolation: str = "bilinear",
    *,
    fit: str = "crop",
    fill: Colour = GREY,
    round_down: bool = False,
) -> Tensor:
    """torchvision's Resize(short_side), then CenterCrop(size).

    With `squash` both sides are resized to `short_side`, and with `pad` the long one, as in timm's squash and border.
    `round_down` places the crop as transformers does, which is a pixel over for some odd margins.
    """
    if fit == "crop":
        shortest = min(picture.width, picture.height)
        # A strip of 1×30,000 pixels would grow to gigabytes, so cut off its ends, which the crop never reaches.
        x, y = (max(0, side - _LONGEST * shortest) // 2 for side in (picture.width, picture.height))
        pixels = picture.crop((x, y, picture.width - x, picture.height - y))
        height, width = (int(short_side * side / shortest) for side in pixels.shape[:2])
    else:
        pixels = picture.crop((0, 0, picture.width, picture.height))
        scale = max(picture.width, picture.height) / short_side
        height, width = (short_side if fit == "squash" else round(side / scale) or 1 for side in pixels.shape[:2])
    left, top = (max(0, (int if round_down else round)((side - size) / 2)) for side in (width, height))
    image = resize(pixels, height, width, interpolation)[:, :, top : top + size, left : left + size]
    if fit == "pad":
        return _on_square(image, size, (size - image.shape[3]) // 2, (size - image.shape[2]) // 2, fill)
    return image


def _on_square(image: Tensor, size: int, left: int, top: int, fill: Colour) -> Tensor:
    return torch.from_numpy(pad(image.numpy()[0].transpose(1, 2, 0), size, left, top, fill))[None].permute(0, 3, 1, 2)


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str = "bilinear") -> Tensor:
    """Pillow's antialiased bilinear or bicubic filter, in torch's faster code."""
    image, (rows, columns, _) = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2), pixels.shape
    if rows > 2 * _LONGEST * columns and columns < width:  # torch would widen all of a tall strip before shortening it
        image = F.interpolate(image, (height, columns), mode=interpolation, antialias=True)
    return F.interpolate(image, (height, width), mode=interpolation, antialias=True)

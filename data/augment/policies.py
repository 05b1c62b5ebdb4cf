"""The stronger augmentations: which ops an image gets and how strongly, drawn from its own seed alone."""

import functools
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from halfstep.data.augment.crops import GREY, pick_interpolation
from halfstep.data.augment.image_ops import Colour, apply_op, erase
from halfstep.data.augment.policy_names import RandOptions, parse_policy

_BLACK = (0, 0, 0)

_ENHANCERS = ("brightness", "colour", "contrast", "sharpness")
_SIGNED = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate", *_ENHANCERS)
_TORCHVISION_OPS = ("identity", *_SIGNED, "posterize", "solarize", "autocontrast", "equalize")  # in its order
_TIMM_OPS = (*_TORCHVISION_OPS[1:], "invert", "solarize_add")
_BINS = 31  # torchvision's magnitudes
_LOG_ASPECTS = torch.tensor((0.3, 3.3)).log().tolist()  # of an erased box

_Step = tuple[str, float]  # an op and its value


@dataclass(frozen=True)
class Policy:
    name: str = "none"  # or torchvision's "trivial" or "rand", or timm's RandAugment, such as "rand-m7-mstd0.5-inc1"
    erasing: float = 0.0  # a probability
    color_jitter: float = field(default=0.0, kw_only=True)  # the largest change in brightness, contrast and saturation
    hue: float = field(default=0.0, kw_only=True)  # the largest shift, as a share of the colour wheel
    fill: Colour = field(default=GREY, kw_only=True)  # for erasing and timm's ops

    def __post_init__(self) -> None:
        _options(self.name)

    def __bool__(self) -> bool:
        return self.name != "none" or self.erasing > 0 or self.color_jitter > 0 or self.hue > 0

    def __call__(self, image: Tensor, seed: int, interpolation: str = "bilinear") -> Tensor:
        """From and to uint8 (1, 3, H, W)."""
        pixels = original = image.numpy()[0].transpose(1, 2, 0)
        height, width, _ = pixels.shape
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        if options := _options(self.name):
            steps, fill = _timm_steps(options, height, width, rng), self.fill
        else:
            steps, fill = _torchvision_steps(self.name, height, width, generator), _BLACK
        if self.color_jitter or self.hue:  # first, so that it leaves the policy's fill alone
            steps = itertools.chain(_jitter_steps(self.color_jitter, self.hue, generator), steps)
        for op, value in steps:
            pixels = apply_op(pixels, op, value, pick_interpolation(interpolation, rng), fill)
        if self.erasing and torch.rand(1, generator=generator).item() < float(np.float32(self.erasing)):
            pixels = _random_erase(pixels, generator, self.fill)
        return image if pixels is original else torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)


_options = functools.cache(parse_policy)


def _jitter_steps(change: float, hue: float, generator: torch.Generator) -> list[_Step]:
    """torchvision's ColorJitter, with its draws."""
    order = torch.randperm(4, generator=generator).tolist()
    ranges = [(op, 1 - change, 1 + change) for op in ("brightness", "contrast", "colour")] + [("hue", -hue, hue)]
    drawn = [(op, _between(low, high, generator)) if low < high else None for op, low, high in ranges]
    return [step for place in order if (step := drawn[place])]


def _torchvision_steps(name: str, height: int, width: int, generator: torch.Generator) -> Iterator[_Step]:
    """TrivialAugmentWide or RandAugment. The draws are torchvision's, one for one, so a seed gives its pixels."""
    for _ in range({"none": 0, "trivial": 1, "rand": 2}[name]):
        op, value = _TORCHVISION_OPS[_below(len(_TORCHVISION_OPS), generator)], 0.0
        if magnitudes := _magnitudes(name, height, width).get(op):
            value = magnitudes[_below(_BINS, generator) if name == "trivial" else 9]
        if op in _SIGNED and torch.rand((), generator=generator).item() <= 0.5:
            value = -value
        if op.startswith("translate"):
            value = -int(value)
        yield op, 1 + value if op in _ENHANCERS else value


@functools.cache
def _magnitudes(name: str, height: int, width: int) -> dict[str, list[float]]:
    if name == "trivial":
        shear, right, down, degrees, change, lost_bits = 0.99, 32.0, 32.0, 135, 0.99, 6
    else:
        shear, right, down, degrees, change, lost_bits = 0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4
    tops = zip(_SIGNED, (shear, shear, right, down, degrees, *[change] * len(_ENHANCERS)), strict=True)
    return {op: torch.linspace(0, top, _BINS).tolist() for op, top in tops} | {
        "posterize": (8 - torch.arange(_BINS) / ((_BINS - 1) / lost_bits)).round().tolist(),
        "solarize": [255 * share for share in torch.linspace(1, 0, _BINS).tolist()],
    }


def _timm_steps(options: RandOptions, height: int, width: int, rng: random.Random) -> Iterator[_Step]:
    for op in rng.choices(_TIMM_OPS, k=int(options.n)):
        if rng.random() < options.p:
            magnitude = rng.uniform(0, options.m) if options.mstd > 100 else rng.gauss(options.m, options.mstd)
            strength, sign = min(max(magnitude, 0), options.mmax) / 10, rng.choice((-1, 1))
            bits, threshold = int(4 * strength), min(int(256 * strength), 256)
            factor = max(1 + sign * 0.9 * strength, 0.1) if options.inc else 1.8 * strength + 0.1
            values = dict.fromkeys(_ENHANCERS, factor) | {
                "shear_x": sign * strength * 0.3,
                "shear_y": sign * strength * 0.3,
                "translate_x": sign * strength * 0.45 * width,
                "translate_y": sign * strength * 0.45 * height,
                "rotate": sign * strength * 30,
                "posterize": 4 - bits if options.inc else bits,
                "solarize": 256 - threshold if options.inc else threshold,
                "solarize_add": min(int(110 * strength), 128),
            }
            yield op, values.get(op, 0)


def _random_erase(pixels: np.ndarray, generator: torch.Generator, fill: Colour) -> np.ndarray:
    """torchvision's RandomErasing, with its draws."""
    height, width, _ = pixels.shape
    for _ in range(10):
        area = height * width * _between(0.02, 0.33, generator)
        aspect = torch.empty(1).uniform_(*_LOG_ASPECTS, generator=generator).exp().item()
        h, w = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if h < height and w < width:
            top, left = _below(height - h + 1, generator), _below(width - w + 1, generator)
            return erase(pixels, (left, top, left + w, top + h), fill)
    return pixels


def _between(low: float, high: float, generator: torch.Generator) -> float:
    return torch.empty(1).uniform_(low, high, generator=generator).item()


def _below(count: int, generator: torch.Generator) -> int:
    return int(torch.randint(count, (), generator=generator))

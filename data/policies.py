"""torchvision's stronger augmentations, each drawn from one sample's own seed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from halfstep.data.augment import MEAN


@dataclass(frozen=True)
class Policy:
    name: str = "none"  # or "trivial" or "rand"
    erasing: float = 0.0  # a probability

    def __bool__(self) -> bool:
        return self.name != "none" or self.erasing > 0

    def __call__(self, image: Tensor, seed: int) -> Tensor:
        """From and to uint8 (1, 3, H, W)."""
        policy, erase = _transforms(self)
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
            torch.default_generator.manual_seed(seed)
            if policy:  # through Pillow, as in the published recipes
                pixels = np.array(policy(Image.fromarray(image[0].permute(1, 2, 0).numpy())))
                image = torch.from_numpy(pixels).permute(2, 0, 1)[None]
            return erase(image) if erase else image


@functools.cache
def _transforms(
    policy: Policy,
) -> tuple[Callable[[Image.Image], Image.Image] | None, Callable[[Tensor], Tensor] | None]:
    from torchvision.transforms import InterpolationMode, v2  # slow to import, and most runs do without

    kind = {"none": None, "trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment}[policy.name]
    grey = [round(255 * level) for level in MEAN]  # which is zero once normalised
    return (
        kind(interpolation=InterpolationMode.BILINEAR) if kind else None,
        v2.RandomErasing(policy.erasing, value=grey) if policy.erasing else None,
    )

"""Mixup and cutmix. The host samples each batch's mixing parameters, and the device does the mixing."""

import math

import numpy as np
import torch
from torch import Tensor

from halfstep.engine.config import AugmentConfig
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.ops.sgd_state import upload


class Mixer:
    def __init__(self, augment: AugmentConfig, seed: int, accumulate: int, world: DistributedContext) -> None:
        self._augment, self._seed, self._first_batch = augment, seed, world.rank * accumulate
        # A row for each accumulated batch, written in place so that a graph sees it: the label's share, then the
        # five values that ops.normalize_images takes as `mix`.
        self.table = torch.zeros(accumulate, 6, device=world.device)

    def draw(self, step: int, size: int) -> None:
        """The random parameters depend only on a batch's position in the run, not on which rank gets it."""
        augment, seed = self._augment, self._seed
        rngs = (np.random.default_rng([seed, step, self._first_batch + row, 1]) for row in range(len(self.table)))
        upload(self.table, [draw_mix(augment.mixup, augment.cutmix, size, rng) for rng in rngs])


def draw_mix(mixup: float, cutmix: float, size: int, rng: np.random.Generator) -> list[float]:
    """One table row, distributed as in torchvision's MixUp or CutMix. If both are on, each is picked half the time."""
    if not cutmix or (mixup and rng.random() < 0.5):
        share = rng.beta(mixup, mixup)
        return [share, share, 0, 0, 0, 0]
    reach = int(size * math.sqrt(1 - rng.beta(cutmix, cutmix)) / 2)
    x, y = rng.integers(size, size=2).tolist()
    left, top, right, bottom = max(x - reach, 0), max(y - reach, 0), min(x + reach, size), min(y + reach, size)
    return [1 - (right - left) * (bottom - top) / size**2, 1, left, top, right, bottom]


def soft_labels(labels: Tensor, share: Tensor, num_classes: int) -> Tensor:
    """Weights each image's own class by `share`, and the previous image's class by the rest."""
    own = (labels[:, None] == torch.arange(num_classes, device=labels.device)).float()
    return own * share + own.roll(1, 0) * (1 - share)

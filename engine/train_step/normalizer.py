"""From a batch's pixels to the model's input."""

import torch
from torch import Tensor

from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.config import DataConfig
from halfstep.engine.train_step.opset import OpSet
from halfstep.ops import reference
from halfstep.ops.runtime.backend import uses_kernels


class Normalizer:
    def __init__(self, ops: OpSet, data: DataConfig, *, channels_last: bool = True) -> None:
        """`channels_last` is whether the model takes such images."""
        self._ops, self._channels_last = ops, channels_last
        self.mean = 255 * torch.tensor(data.mean or MEAN, device=ops.device)
        self.std = 255 * torch.tensor(data.std or STD, device=ops.device)

    def __call__(self, pixels: Tensor, mix: Tensor | None = None) -> Tensor:
        ops = self._ops
        if pixels.is_floating_point():  # from a dataset that has normalised them, which leaves only the mixing
            images = reference.normalize_images(pixels.clone(), pixels.new_zeros(()), pixels.new_ones(()), mix)
        elif ops.choices["input"] == "fused" and uses_kernels("input", ops.device):
            # It pads the channels, which pays only where tensor cores read them.
            return ops.forms["input"](pixels, self.mean, self.std, dtype=ops.dtype, mix=mix)
        else:
            images = reference.normalize_images(pixels, self.mean, self.std, mix)
        return images if self._channels_last else images.contiguous()

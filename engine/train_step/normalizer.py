"""From a batch's pixels to the model's input."""

import torch
from torch import Tensor

from halfstep.data.augment.crops import MEAN, STD
from halfstep.data.crop_buffer import CropBuffer, max_side
from halfstep.engine.config import DataConfig
from halfstep.engine.train_step.opset import OpSet
from halfstep.ops import reference, resize_and_normalize
from halfstep.ops.runtime.backend import uses_kernels


class Normalizer:
    def __init__(self, ops: OpSet, data: DataConfig, *, channels_last: bool = True) -> None:
        """`channels_last` is whether the model takes such images."""
        self._ops, self._channels_last = ops, channels_last
        self.mean = 255 * torch.tensor(data.mean or MEAN, device=ops.device)
        self.std = 255 * torch.tensor(data.std or STD, device=ops.device)

    def __call__(self, pixels: Tensor | CropBuffer, mix: Tensor | None = None) -> Tensor:
        ops = self._ops
        if isinstance(pixels, CropBuffer):
            images = self._resized(pixels, mix)
        elif pixels.is_floating_point():  # from a dataset that has normalised them, which leaves only the mixing
            images = reference.normalize_images(pixels.clone(), pixels.new_zeros(()), pixels.new_ones(()), mix)
        elif ops.choices["input"] == "fused" and uses_kernels("input", ops.device):
            # Only with the kernel: padding the channels pays only where tensor cores read them.
            return ops.forms["input"](
                pixels, self.mean, self.std, dtype=ops.dtype, mix=mix, channels=ops.input_channels
            )
        else:
            images = reference.normalize_images(pixels, self.mean, self.std, mix)
        return images if self._channels_last else images.contiguous()

    def _resized(self, crops: CropBuffer, mix: Tensor | None) -> Tensor:
        ops = self._ops
        if ops.choices["input"] != "fused":
            return reference.normalize_images(resized_by_stock(crops), self.mean, self.std, mix)
        dtype, channels = (ops.dtype, ops.input_channels) if uses_kernels("input", ops.device) else (torch.float32, 3)
        return resize_and_normalize(
            crops.pixels,
            crops.table,
            crops.size,
            self.mean,
            self.std,
            max_side=max_side(crops.size),
            dtype=dtype,
            mix=mix,
            channels=channels,
        )


def resized_by_stock(pixels: Tensor | CropBuffer, dtype: torch.dtype = torch.float32) -> Tensor:
    """A batch's pixels as (N, H, W, C). Any that are still to be resized come out in `dtype`."""
    if isinstance(pixels, CropBuffer):
        return reference.resize_crops(pixels.pixels, pixels.table, pixels.size, dtype)
    return pixels

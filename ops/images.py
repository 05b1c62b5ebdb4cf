"""A batch of uint8 images to the network's input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from .backend import uses_kernels


def normalize_images(pixels: Tensor, mean: Tensor, std: Tensor, *, dtype: torch.dtype = torch.float16) -> Tensor:
    """uint8 (N, H, W, 3) to channels-last (N, 4, H, W): `(pixels - mean) / std`, and a fourth channel of zeros.

    `mean` and `std` hold three fp32 values each, in grey levels. Tensor cores cannot read three channels, so given
    those cuDNN would pad the batch itself, in a pass of its own.
    """
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"pixels must be uint8 of shape (N, H, W, 3), not {pixels.dtype} of {tuple(pixels.shape)}")
    for name, values in (("mean", mean), ("std", std)):
        if (values.shape, values.dtype, values.device) != ((3,), torch.float32, pixels.device):
            raise ValueError(f"{name} must be three float32 values on {pixels.device}")
    if uses_kernels("input", pixels.device):
        from .kernels import images as kernels

        out = kernels.normalize_images(pixels.contiguous(), mean.contiguous(), std.contiguous(), dtype)
    else:
        out = F.pad(reference.normalize_images(pixels, mean, std).permute(0, 2, 3, 1).to(dtype), (0, 1))
    return out.permute(0, 3, 1, 2)

"""A batch of uint8 images to the network's input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops import reference
from halfstep.ops.runtime.backend import uses_kernels


def normalize_images(
    pixels: Tensor,
    mean: Tensor,
    std: Tensor,
    *,
    dtype: torch.dtype = torch.float16,
    mix: Tensor | None = None,
    channels: int = 4,
) -> Tensor:
    """uint8 (N, H, W, 3) to channels-last (N, 4, H, W): `(pixels - mean) / std`, and a fourth channel of zeros.

    `mean` and `std` hold three fp32 values each, in grey levels. Tensor cores cannot read three channels, so given
    those cuDNN would pad the batch itself, in a pass of its own. `channels=3` leaves the zeros out, for a stock model.

    `mix` holds five fp32 values on the device: (share, left, top, right, bottom). Each image keeps that share of itself
    and takes the rest from the one before it, as in mixup, and inside the box takes all from that one, as in cutmix.
    """
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"pixels must be uint8 of shape (N, H, W, 3), not {pixels.dtype} of {tuple(pixels.shape)}")
    if channels not in (3, 4):
        raise ValueError(f"channels must be 3 or 4, not {channels!r}")
    for name, values in (("mean", mean), ("std", std)):
        if (values.shape, values.dtype, values.device) != ((3,), torch.float32, pixels.device):
            raise ValueError(f"{name} must be three float32 values on {pixels.device}")
    if mix is not None and (mix.shape, mix.dtype, mix.device) != ((5,), torch.float32, pixels.device):
        raise ValueError(f"mix must be five float32 values on {pixels.device}")
    if uses_kernels("input", pixels.device):
        from halfstep.ops.kernels import images as kernels

        out = kernels.normalize_images(pixels, mean, std, mix, dtype, channels)
    else:
        out = reference.normalize_images(pixels, mean, std, mix).permute(0, 2, 3, 1).to(dtype)
        out = F.pad(out, (0, 1)) if channels == 4 else out.contiguous()
    return out.permute(0, 3, 1, 2)

"""A batch of uint8 images to the network's input."""

import torch
from torch import Tensor

from halfstep.ops.portable import images as portable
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
    """`(pixels - mean) / std`, with mixup and cutmix, in one pass.

    Args:
        pixels: uint8 (N, H, W, 3).
        mean, std: fp32 (3,) on the same device, in grey levels.
        dtype: The result's type.
        mix: fp32 (5,) on the same device: share, left, top, right, bottom. Each image keeps that share of itself and
            takes the rest from the one before it, as in mixup. Inside the box it takes all from that one, as in cutmix.
        channels: 4 adds a channel of zeros. Tensor cores cannot read three channels, so given those cuDNN would pad
            the batch itself, in a pass of its own. 3 is for a stock model.

    Returns:
        Channels-last (N, channels, H, W).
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
        out = portable.normalize_images(pixels, mean, std, mix, dtype, channels)
    return out.permute(0, 3, 1, 2)

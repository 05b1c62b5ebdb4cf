"""A batch of uint8 images to the network's input."""

import torch
from torch import Tensor

from halfstep.ops.portable import images as portable
from halfstep.ops.runtime.backend import uses_kernels

_LONGEST_SIDE = 30_000  # so that twice the product of two sides fits in 32 bits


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
    _check_options(mean, std, mix, channels, pixels.device)
    if uses_kernels("input", pixels.device):
        from halfstep.ops.kernels import images as kernels

        out = kernels.normalize_images(pixels, mean, std, mix, dtype, channels)
    else:
        out = portable.normalize_images(pixels, mean, std, mix, dtype, channels)
    return out.permute(0, 3, 1, 2)


def resize_and_normalize(
    pixels: Tensor,
    crops: Tensor,
    size: int,
    mean: Tensor,
    std: Tensor,
    *,
    max_side: int,
    dtype: torch.dtype = torch.float16,
    mix: Tensor | None = None,
    channels: int = 4,
) -> Tensor:
    """`normalize_images` for crops of any sizes, which the same pass resizes and flips.

    The filter is Pillow's antialiased bilinear one. The resized pixels are not rounded.

    Args:
        pixels: uint8 (bytes,), which holds each crop as a contiguous (height, width, 3).
        crops: int64 (N, 5) on the same device. For each crop: its first byte, its height and width, and whether to
            flip it left to right and top to bottom.
        size: The side of the result.
        max_side: The longest side that a crop may have. The host never reads `crops`, so a crop that is larger than
            this, or empty, or not within `pixels`, raises no error and gives an image of NaNs.
        mean, std, dtype, mix, channels: As in `normalize_images`.

    Returns:
        Channels-last (N, channels, size, size).
    """
    if pixels.dtype != torch.uint8 or pixels.ndim != 1:
        raise ValueError(f"pixels must be uint8 of one dimension, not {pixels.dtype} of {tuple(pixels.shape)}")
    if (crops.shape[1:], crops.dtype, crops.device) != ((5,), torch.int64, pixels.device):
        raise ValueError(f"crops must be int64 of shape (N, 5) on {pixels.device}")
    for name, side in (("size", size), ("max_side", max_side)):
        if not 1 <= side <= _LONGEST_SIDE:
            raise ValueError(f"{name} must be between 1 and {_LONGEST_SIDE:,}, not {side!r}")
    _check_options(mean, std, mix, channels, pixels.device)
    if uses_kernels("input", pixels.device):
        from halfstep.ops.kernels import images as kernels

        out = kernels.resize_and_normalize(pixels, crops, size, max_side, mean, std, mix, dtype, channels)
    else:
        resized = portable.resize_crops(pixels, crops, size, max_side)
        out = portable.normalize_images(resized, mean, std, mix, dtype, channels)
    return out.permute(0, 3, 1, 2)


def _check_options(mean: Tensor, std: Tensor, mix: Tensor | None, channels: int, device: torch.device) -> None:
    if channels not in (3, 4):
        raise ValueError(f"channels must be 3 or 4, not {channels!r}")
    for name, values in (("mean", mean), ("std", std)):
        if (values.shape, values.dtype, values.device) != ((3,), torch.float32, device):
            raise ValueError(f"{name} must be three float32 values on {device}")
    if mix is not None and (mix.shape, mix.dtype, mix.device) != ((5,), torch.float32, device):
        raise ValueError(f"mix must be five float32 values on {device}")

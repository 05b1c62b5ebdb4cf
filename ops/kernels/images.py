# mypy: allow-untyped-defs
"""uint8 pixels to normalised ones of three or four channels, mixed with the image before if asked, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch


@triton.jit
def normalize_images_kernel(
    pixels_ptr, out_ptr, mean_ptr, std_ptr, mix_ptr, count, area, width,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * PIXELS
    remaining = tl.minimum(count - first, PIXELS).to(tl.int32)
    # Three bytes a pixel suit no vector load, so the block is read as plain bytes and rearranged on the chip.
    index = tl.arange(0, 4 * PIXELS)
    channel, inside = index % CHANNELS, index < remaining * 3
    levels = _spread(tl.load(pixels_ptr + first * 3 + index, mask=inside, other=0), index, CHANNELS)
    if mix_ptr is not None:
        wraps = first * 3 + index < area * 3  # the first image's partner is the last
        before = tl.load(pixels_ptr + (first - area) * 3 + index, mask=inside & ~wraps, other=0)
        before |= tl.load(pixels_ptr + (first - area + count) * 3 + index, mask=inside & wraps, other=0)
        place = ((first % area).to(tl.int32) + index // CHANNELS) % area
        x, y = (place % width).to(tl.float32), (place // width).to(tl.float32)
        in_box = (x >= tl.load(mix_ptr + 1)) & (y >= tl.load(mix_ptr + 2))
        in_box &= (x < tl.load(mix_ptr + 3)) & (y < tl.load(mix_ptr + 4))
        share = tl.where(in_box, 0.0, tl.load(mix_ptr))
        levels = share * levels + (1 - share) * _spread(before, index, CHANNELS)
    mean = _by_channel(channel, tl.load(mean_ptr), tl.load(mean_ptr + 1), tl.load(mean_ptr + 2))
    scale = _by_channel(channel, 1 / tl.load(std_ptr), 1 / tl.load(std_ptr + 1), 1 / tl.load(std_ptr + 2))
    tl.store(out_ptr + first * CHANNELS + index, (levels - mean) * scale, mask=index < remaining * CHANNELS)


@triton.jit
def _spread(levels, index, CHANNELS: tl.constexpr):
    if CHANNELS == 4:
        levels = tl.gather(levels, index // 4 * 3 + index % 4, 0)
    return levels.to(tl.float32)


@triton.jit
def _by_channel(channel, red, green, blue):
    return tl.where(channel == 0, red, tl.where(channel == 1, green, tl.where(channel == 2, blue, 0.0)))


@opaque(pixels=Tensor.contiguous)
def normalize_images(
    pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype, channels: int
) -> Tensor:
    """Computes `(pixels - mean) / std`.

    Args:
        pixels: uint8 (N, H, W, 3).
        mean, std: fp32 (3,), in grey levels.
        mix: fp32 (5,), as in `ops.normalize_images`, or None.
        dtype: The result's type.
        channels: 3, or 4 for a last channel of zeros.

    Returns:
        (N, H, W, channels).
    """
    images, height, width, _ = pixels.shape
    out, count = pixels.new_empty((images, height, width, channels), dtype=dtype), images * height * width
    interpreting_many = backend_of("input", pixels.device) == "triton-interpreter" and count > 2**14
    block = 2**14 if interpreting_many else 1024
    launch(
        normalize_images_kernel, (-(-count // block),), pixels.device,
        pixels, out, mean, std, mix, count, height * width, width,
        CHANNELS=channels, PIXELS=block, num_warps=4, maxnreg=255,
    )  # fmt: skip
    return out

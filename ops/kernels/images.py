# mypy: allow-untyped-defs
"""uint8 pixels to normalised ones of four channels, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import backend_of
from ..launch import launch
from .opaque import opaque


@triton.jit
def normalize_images_kernel(pixels_ptr, out_ptr, mean_ptr, std_ptr, count, PIXELS: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * PIXELS
    remaining = tl.minimum(count - first, PIXELS).to(tl.int32)
    # Three bytes a pixel suit no vector load, so the block is read as plain bytes and rearranged on the chip.
    index = tl.arange(0, 4 * PIXELS)
    block = tl.load(pixels_ptr + first * 3 + index, mask=index < remaining * 3, other=0)
    channel = index % 4
    levels = tl.gather(block, index // 4 * 3 + channel, 0).to(tl.float32)
    mean = _by_channel(channel, tl.load(mean_ptr), tl.load(mean_ptr + 1), tl.load(mean_ptr + 2))
    scale = _by_channel(channel, 1 / tl.load(std_ptr), 1 / tl.load(std_ptr + 1), 1 / tl.load(std_ptr + 2))
    tl.store(out_ptr + first * 4 + index, (levels - mean) * scale, mask=index < remaining * 4)


@triton.jit
def _by_channel(channel, red, green, blue):
    return tl.where(channel == 0, red, tl.where(channel == 1, green, tl.where(channel == 2, blue, 0.0)))


@opaque()
def normalize_images(pixels: Tensor, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    out, count = pixels.new_empty((*pixels.shape[:3], 4), dtype=dtype), pixels.numel() // 3
    interpreting_many = backend_of("input", pixels.device) == "triton-interpreter" and count > 2**14
    block = 2**14 if interpreting_many else 1024
    grid = (-(-count // block),)
    launch(normalize_images_kernel, grid, pixels.device, pixels, out, mean, std, count, PIXELS=block, num_warps=4)
    return out

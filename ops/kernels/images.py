# mypy: allow-untyped-defs
"""uint8 pixels to normalised ones of four channels, mixed with the image before if asked, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.backend import backend_of
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.launch import launch


@triton.jit
def normalize_images_kernel(
    pixels_ptr, out_ptr, mean_ptr, std_ptr, mix_ptr, count, area, width, PIXELS: tl.constexpr, maxnreg: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * PIXELS
    remaining = tl.minimum(count - first, PIXELS).to(tl.int32)
    # Three bytes a pixel suit no vector load, so the block is read as plain bytes and rearranged on the chip.
    index = tl.arange(0, 4 * PIXELS)
    channel, source, inside = index % 4, index // 4 * 3 + index % 4, index < remaining * 3
    levels = tl.gather(tl.load(pixels_ptr + first * 3 + index, mask=inside, other=0), source, 0).to(tl.float32)
    if mix_ptr is not None:
        wraps = first * 3 + index < area * 3  # the first image's partner is the last
        before = tl.load(pixels_ptr + (first - area) * 3 + index, mask=inside & ~wraps, other=0)
        before |= tl.load(pixels_ptr + (first - area + count) * 3 + index, mask=inside & wraps, other=0)
        place = ((first % area).to(tl.int32) + index // 4) % area
        x, y = (place % width).to(tl.float32), (place // width).to(tl.float32)
        in_box = (x >= tl.load(mix_ptr + 1)) & (y >= tl.load(mix_ptr + 2))
        in_box &= (x < tl.load(mix_ptr + 3)) & (y < tl.load(mix_ptr + 4))
        share = tl.where(in_box, 0.0, tl.load(mix_ptr))
        levels = share * levels + (1 - share) * tl.gather(before, source, 0).to(tl.float32)
    mean = _by_channel(channel, tl.load(mean_ptr), tl.load(mean_ptr + 1), tl.load(mean_ptr + 2))
    scale = _by_channel(channel, 1 / tl.load(std_ptr), 1 / tl.load(std_ptr + 1), 1 / tl.load(std_ptr + 2))
    tl.store(out_ptr + first * 4 + index, (levels - mean) * scale, mask=index < remaining * 4)


@triton.jit
def _by_channel(channel, red, green, blue):
    return tl.where(channel == 0, red, tl.where(channel == 1, green, tl.where(channel == 2, blue, 0.0)))


@opaque()
def normalize_images(pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype) -> Tensor:
    images, height, width, _ = pixels.shape
    out, count = pixels.new_empty((images, height, width, 4), dtype=dtype), images * height * width
    interpreting_many = backend_of("input", pixels.device) == "triton-interpreter" and count > 2**14
    block = 2**14 if interpreting_many else 1024
    launch(
        normalize_images_kernel, (-(-count // block),), pixels.device,
        pixels, out, mean, std, mix, count, height * width, width,
        PIXELS=block, num_warps=4, maxnreg=255,
    )  # fmt: skip
    return out

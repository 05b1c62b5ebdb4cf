# mypy: allow-untyped-defs
"""The stem's 3×3 max pool of stride 2, on channels-last tensors.

A program owns a tile of output pixels by channels, in both directions. Forward notes which of a window's nine taps won,
in a byte where PyTorch keeps an int64. Backward writes the 2×2 input pixels that begin at each window's centre. Those
blocks cover the input once, and only four windows reach each, so it needs neither zero-fill nor atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import backend_of
from ..launch import launch
from .opaque import opaque

TILE = {"PIXELS": 32, "CHANNELS": 64, "num_warps": 4, "maxnreg": 255}
UNALIGNED_TILE = TILE | {"PIXELS": 4}  # for channel counts that force an address for every element
INTERPRETED_AS_ON_A_GPU = 256  # with more pixels than this, the interpreter gets larger tiles


@triton.jit
def _tile(pixels, height, width, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each element's offset in the output, its window's centre as an offset, row and column, and whether it exists."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    # Left alone, Triton gives a thread 16 channels for the taps' sake, and moves the rest through shared memory.
    channel = tl.max_contiguous(tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), 8)[None, :]
    out_height, out_width = (height + 1) // 2, (width + 1) // 2
    line = pixel // out_width
    image = line // out_height
    y, x = 2 * (line - image * out_height).to(tl.int32), 2 * (pixel - line * out_width).to(tl.int32)
    centre = ((image * height + y) * width + x) * channels + channel
    return pixel * channels + channel, centre, y, x, (pixel < pixels) & (channel < channels)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def max_pool_kernel(
    x_ptr, y_ptr, taps_ptr, pixels, height, width, channels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """As in PyTorch, the first of equal taps wins, and the last NaN."""
    offsets, centre, y, x, exists = _tile(pixels, height, width, channels, PIXELS, CHANNELS)
    best = tl.full([PIXELS, CHANNELS], float("-inf"), tl.float32)
    best_tap = tl.zeros([PIXELS, CHANNELS], tl.int32) + tl.where(y == 0, 3, 0) + tl.where(x == 0, 1, 0)
    for tap in tl.static_range(9):
        down, right = tap // 3 - 1, tap % 3 - 1
        inside = exists & (y + down >= 0) & (y + down < height) & (x + right >= 0) & (x + right < width)
        pointers = x_ptr + centre + (down * width + right) * channels
        value = tl.load(pointers, mask=inside, other=float("-inf")).to(tl.float32)
        wins = (value > best) | (value != value)
        best, best_tap = tl.where(wins, value, best), tl.where(wins, tap, best_tap)
    tl.store(y_ptr + offsets, best, mask=exists)
    if taps_ptr is not None:
        tl.store(taps_ptr + offsets, best_tap.to(tl.uint8), mask=exists)


@triton.jit
def _window(grad_ptr, other_grad_ptr, taps_ptr, offsets, exists):
    """A window's gradient, which is 0 if it does not exist, and the tap to which that goes."""
    grad = tl.load(grad_ptr + offsets, mask=exists, other=0.0).to(tl.float32)
    if other_grad_ptr is not None:
        grad += tl.load(other_grad_ptr + offsets, mask=exists, other=0.0).to(tl.float32)
    return grad, tl.load(taps_ptr + offsets, mask=exists, other=0)


@triton.jit
def _share(window, TAP: tl.constexpr):
    return tl.where(window[1] == TAP, window[0], 0.0)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def max_pool_gradient_kernel(
    grad_ptr, other_grad_ptr, taps_ptr, grad_x_ptr, pixels, height, width, channels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    offsets, centre, y, x, exists = _tile(pixels, height, width, channels, PIXELS, CHANNELS)
    out_line, has_right, has_below = (width + 1) // 2 * channels, x + 2 < width, y + 2 < height
    own = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets, exists)
    right = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + channels, exists & has_right)
    below = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + out_line, exists & has_below)
    corner = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + out_line + channels, exists & has_right & has_below)

    upper, lower = grad_x_ptr + centre, grad_x_ptr + centre + width * channels
    tl.store(upper, _share(own, 4), mask=exists)
    tl.store(upper + channels, _share(own, 5) + _share(right, 3), mask=exists & (x + 1 < width))
    tl.store(lower, _share(own, 7) + _share(below, 1), mask=exists & (y + 1 < height))
    between_four = _share(own, 8) + _share(right, 6) + _share(below, 2) + _share(corner, 0)
    tl.store(lower + channels, between_four, mask=exists & (x + 1 < width) & (y + 1 < height))


def _launch(kernel: Any, pooled: Tensor, height: int, width: int, *tensors: Tensor | None) -> None:
    channels = pooled.shape[1]
    pixels, tile = pooled.numel() // channels, UNALIGNED_TILE if channels % 16 else TILE
    if backend_of("norm", pooled.device) == "triton-interpreter" and pixels > INTERPRETED_AS_ON_A_GPU:
        tile = TILE | {"PIXELS": 2048}
    grid = (-(-pixels // tile["PIXELS"]), -(-channels // tile["CHANNELS"]))
    launch(kernel, grid, pooled.device, *tensors, pixels, height, width, channels, **tile)


def _resized(like: Tensor, height: int, width: int) -> Tensor:
    shape = (*like.shape[:2], height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


@opaque()
def max_pool(x: Tensor, with_taps: bool) -> tuple[Tensor, Tensor]:
    """The output and the winning taps, which are empty unless asked for."""
    height, width = x.shape[2:]
    y = _resized(x, (height + 1) // 2, (width + 1) // 2)
    taps = x.new_empty(y.numel() * with_taps, dtype=torch.uint8)
    _launch(max_pool_kernel, y, height, width, x, y, taps if with_taps else None)
    return y, taps


@opaque()
def max_pool_gradient(grad: Tensor, other_grad: Tensor | None, taps: Tensor, height: int, width: int) -> Tensor:
    """Adds the two gradients of a forked output, and sends them back to an input of that size."""
    grad_x = _resized(grad, height, width)
    _launch(max_pool_gradient_kernel, grad, height, width, grad, other_grad, taps, grad_x)
    return grad_x

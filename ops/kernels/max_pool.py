# mypy: allow-untyped-defs
"""The stem's 3×3 max pool of stride 2, on channels-last tensors.

A program owns a tile of output pixels by channels, in both directions. Forward notes which of a window's nine taps won,
in a byte where PyTorch keeps an int64. Backward writes the 2×2 input pixels that begin at each window's centre. Those
blocks cover the input once, and only four windows reach each, so it needs neither zero-fill nor atomics.

Given BatchNorm's statistics and parameters, the same kernels also do the norm and the ReLU before the pool, whose
result is then never stored. Forward keeps each winner as it was before the norm: only winners have a gradient, so
BatchNorm's sums need no other pixel.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import is_closed, load_affine, per_channel
from halfstep.ops.kernels.matmul import like_images
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.runtime.operands import Affine, NormGradients

TILE = {"PIXELS": 32, "CHANNELS": 64, "num_warps": 4, "maxnreg": 255}
NORM_TILE = TILE | {"PIXELS": 16}  # half the elements for each thread, whose registers also hold the norm
UNALIGNED_TILE = TILE | {"PIXELS": 4}  # for channel counts that force an address for every element
INTERPRETED_AS_ON_A_GPU = 256  # with more pixels than this, the interpreter gets larger tiles
NO_TAP = tl.constexpr(9)  # where the ReLU gives 0, no tap gets the window's gradient


@triton.jit
def _channel(CHANNELS: tl.constexpr):
    return tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _tile(pixels, height, width, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each element's offset in the output, its window's centre as an offset, row and column, and whether it exists."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    # Left alone, Triton gives a thread 16 channels for the taps' sake, and moves the rest through shared memory.
    channel = tl.max_contiguous(_channel(CHANNELS), 8)[None, :]
    out_height, out_width = (height + 1) // 2, (width + 1) // 2
    line = pixel // out_width
    image = line // out_height
    y, x = 2 * (line - image * out_height).to(tl.int32), 2 * (pixel - line * out_width).to(tl.int32)
    centre = ((image * height + y) * width + x) * channels + channel
    return pixel * channels + channel, centre, y, x, (pixel < pixels) & (channel < channels)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def max_pool_kernel(
    x_ptr, y_ptr, taps_ptr, winners_ptr, mean_ptr, variance_ptr, weight_ptr, bias_ptr,
    pixels, height, width, channels, eps,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """As in PyTorch, the first of equal taps wins, and the last NaN."""
    offsets, centre, y, x, exists = _tile(pixels, height, width, channels, PIXELS, CHANNELS)
    best = tl.full([PIXELS, CHANNELS], float("-inf"), tl.float32)
    best_tap = tl.zeros([PIXELS, CHANNELS], tl.int32) + tl.where(y == 0, 3, 0) + tl.where(x == 0, 1, 0)
    winner = tl.zeros([PIXELS, CHANNELS], tl.float32)
    if mean_ptr is not None:
        mean, scale, bias, _ = load_affine(
            mean_ptr, variance_ptr, weight_ptr, bias_ptr, _channel(CHANNELS), channels, eps
        )
    for tap in tl.static_range(9):
        down, right = tap // 3 - 1, tap % 3 - 1
        inside = exists & (y + down >= 0) & (y + down < height) & (x + right >= 0) & (x + right < width)
        pointers = x_ptr + centre + (down * width + right) * channels
        pixel = tl.load(pointers, mask=inside, other=float("-inf") if mean_ptr is None else 0.0).to(tl.float32)
        value = pixel
        if mean_ptr is not None:  # rounded as if it had been stored, so that the same taps tie
            value = tl.fma(pixel - mean, scale, bias).to(y_ptr.dtype.element_ty).to(tl.float32)
            value = tl.where(inside, value, float("-inf"))
        wins = (value > best) | (value != value)
        best = tl.where(wins, value, best)
        best_tap = tl.where(wins, tap, best_tap)
        winner = tl.where(wins, pixel, winner)
    if mean_ptr is not None:
        closed = is_closed(best, y_ptr.dtype.element_ty)
        best, best_tap = tl.where(closed, 0.0, best), tl.where(closed, NO_TAP, best_tap)
    if winners_ptr is not None:
        tl.store(winners_ptr + offsets, winner, mask=exists)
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
def _at_tap(window, TAP: tl.constexpr):
    return tl.where(window[1] == TAP, window[0], 0.0)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def max_pool_gradient_kernel(
    grad_ptr, other_grad_ptr, taps_ptr, grad_x_ptr, x_ptr, grad_bias_ptr, grad_weight_ptr,
    mean_ptr, variance_ptr, weight_ptr, bias_ptr, pixels, height, width, channels, eps, per_row,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    offsets, centre, y, x, exists = _tile(pixels, height, width, channels, PIXELS, CHANNELS)
    out_line, has_right, has_below = (width + 1) // 2 * channels, x + 2 < width, y + 2 < height
    own = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets, exists)
    right = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + channels, exists & has_right)
    below = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + out_line, exists & has_below)
    corner = _window(grad_ptr, other_grad_ptr, taps_ptr, offsets + out_line + channels, exists & has_right & has_below)

    if x_ptr is not None:
        channel = _channel(CHANNELS)
        mean, scale, _, inverse_std = load_affine(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, channels, eps)
        through_mean = per_channel(grad_bias_ptr, channel, channels) * per_row
        through_variance = per_channel(grad_weight_ptr, channel, channels) * per_row * inverse_std
    between_four = _at_tap(own, 8) + _at_tap(right, 6) + _at_tap(below, 2) + _at_tap(corner, 0)
    grads = _at_tap(own, 4), _at_tap(own, 5) + _at_tap(right, 3), _at_tap(own, 7) + _at_tap(below, 1), between_four
    for place in tl.static_range(4):
        grad, pixel = grads[place], centre + (place // 2 * width + place % 2) * channels
        inside = exists & (y + place // 2 < height) & (x + place % 2 < width)
        if x_ptr is not None:
            centred = tl.load(x_ptr + pixel, mask=inside, other=0.0).to(tl.float32) - mean
            grad = (grad - through_mean - centred * through_variance) * scale
        tl.store(grad_x_ptr + pixel, grad, mask=inside)


def _launch(kernel: Any, pooled: Tensor, x: Tensor, tensors: Sequence[Tensor | None], *args: float, norm: bool) -> None:
    channels = pooled.shape[1]
    pixels, tile = rows_of(pooled), NORM_TILE if norm else TILE
    if channels % 16:
        tile = UNALIGNED_TILE
    if backend_of("norm", pooled.device) == "triton-interpreter" and pixels > INTERPRETED_AS_ON_A_GPU:
        tile = TILE | {"PIXELS": 2048}
    grid = (-(-pixels // tile["PIXELS"]), -(-channels // tile["CHANNELS"]))
    launch(kernel, grid, pooled.device, *tensors, pixels, *x.shape[2:], channels, *args, **tile)


@opaque()
def max_pool(x: Tensor, affine: Affine | None, eps: float, with_taps: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `max_pool(x)`, or `max_pool(relu(norm(x)))`.

    Args:
        x: Float images.
        affine, eps: The norm. With None for `affine`, there is no norm and no ReLU.
        with_taps: Whether to save what backward needs.

    Returns:
        The output, (N, C, H / 2, W / 2) rounded up; the winning taps, flat uint8 with one for each output; and, with a
        norm, the winning inputs, like the output.
    """
    y = like_images(x, x.shape[1], stride=2)
    with_winners = with_taps and affine is not None
    taps = x.new_empty(y.numel() if with_taps else 0, dtype=torch.uint8)
    winners = torch.empty_like(y) if with_winners else x.new_empty(0)
    tensors = (x, y, taps if with_taps else None, winners if with_winners else None, *(affine or (None,) * 4))
    _launch(max_pool_kernel, y, x, tensors, eps, norm=affine is not None)
    return y, taps, winners


@opaque()
def max_pool_gradient(grad: Tensor, other_grad: Tensor | None, taps: Tensor, height: int, width: int) -> Tensor:
    """The backward pass of the pool alone.

    Args:
        grad: The output's gradient.
        other_grad: The second gradient of a forked output, or None.
        taps: From `max_pool`.
        height, width: The input's.

    Returns:
        The gradient of the input.
    """
    shape = (*grad.shape[:2], height, width)
    grad_x = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)
    no_norm = (None,) * 7  # for its input, its two sums and its four vectors
    tensors = (grad, other_grad, taps, grad_x, *no_norm)
    _launch(max_pool_gradient_kernel, grad, grad_x, tensors, 0.0, 0.0, norm=False)
    return grad_x


@opaque()
def norm_pool_gradient(
    grad: Tensor, taps: Tensor, x: Tensor, sums: NormGradients, affine: Affine, eps: float, per_row: float
) -> Tensor:
    """The backward pass through the pool, the ReLU and the norm.

    Args:
        grad: The output's gradient.
        taps: From `max_pool`.
        x, affine, eps: As given to `max_pool`.
        sums: From `batch_norm.parameter_gradients`, over the winning inputs.
        per_row: The factor that turns those into means over all of `x`.

    Returns:
        The gradient of `x`.
    """
    grad_x = torch.empty_like(x)
    tensors = (grad, None, taps, grad_x, x, *sums, *affine)
    _launch(max_pool_gradient_kernel, grad, x, tensors, eps, per_row, norm=True)
    return grad_x

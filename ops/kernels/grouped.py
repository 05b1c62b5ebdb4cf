# mypy: allow-untyped-defs
"""ResNeXt's grouped 3×3 convolution, as nine matrix products with block-diagonal weights.

A group of 4 to 64 channels is too narrow for a tensor core. So a program takes a strip of several whole groups, and
its weight tile is zero wherever an input and an output are in different ones. The weight is channels-last:
(channels, 3, 3, group width).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import is_closed, load_affine, store_partials
from halfstep.ops.kernels.matmul import (
    constants,
    dot,
    elements,
    floats,
    like_images,
    merge_moments,
    moment_spans,
    output_span,
    output_tile,
    pixel_of,
    rounded,
    split_rows,
    tile_count,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.runtime.operands import Affine
from halfstep.ops.tiles import INTERPRETED, Tiles, multiprocessors

TAPS = 9  # given at run time, or ptxas unrolls the loop and runs out of registers
STRIP = 64  # channels: one cache line, and the least that Hopper's widest tensor-core instruction takes


@triton.jit
def _weights(weight_ptr, output, input, tap, channels, GROUP: tl.constexpr):
    """The pointers to one tap's weights between these channels, and which pairs of them are connected."""
    connected = (output // GROUP == input // GROUP) & (output < channels)
    return weight_ptr + (output * 9 + tap) * GROUP + input % GROUP, connected


@triton.jit
def _pixels(x_ptr, image, y, x, exists, channel, height, width, channels):
    """Zeros beyond the image's edges. Pixels lie along one axis, and channels along the other."""
    inside = exists & (y >= 0) & (y < height) & (x >= 0) & (x < width) & (channel < channels)
    return tl.load(x_ptr + ((image * height + y) * width + x).to(tl.int64) * channels + channel, mask=inside, other=0.0)


@triton.jit(do_not_specialize=["rows", "span", "height", "width"])
def grouped_kernel(
    x_ptr, weight_ptr, z_ptr, partials_ptr, mean_ptr, variance_ptr, gamma_ptr, beta_ptr,
    rows, span, channels, height, width, taps, eps,
    GROUP: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """In training it also takes BatchNorm's moments. In evaluation it applies the norm and the ReLU."""
    left, first, count, index = output_span(rows, channels, span, COLUMNS)
    channel = left + tl.arange(0, COLUMNS)
    span_mean, squares = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for done in tl.range(0, count, ROWS, disable_licm=True):  # or Triton 3.6's ptxas serialises the products
        row = first + done + tl.arange(0, ROWS)
        image, y, x = pixel_of(row[:, None], tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE))
        z = tl.zeros([COLUMNS, ROWS], tl.float32)  # transposed, as in matmul.add_product
        for tap in range(taps):
            at_y, at_x = y * STRIDE + tap // 3 - 1, x * STRIDE + tap % 3 - 1
            pixels = _pixels(x_ptr, image, at_y, at_x, row[:, None] < rows, channel[None, :], height, width, channels)
            pointers, connected = _weights(weight_ptr, channel[:, None], channel[None, :], tap, channels, GROUP)
            z = dot(tl.load(pointers, mask=connected, other=0.0), tl.trans(pixels), z)
        z = tl.trans(z)
        if mean_ptr is not None:
            mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, channel, channels, eps)
            z = tl.fma(z - mean, scale, bias)
            z = tl.where(is_closed(z, z_ptr.dtype.element_ty), 0.0, z)
        z = rounded(z, z_ptr.dtype.element_ty)
        offsets, inside = elements(row, channel, rows, channels)
        tl.store(z_ptr + offsets, z, mask=inside)
        if partials_ptr is not None:
            span_mean, squares = merge_moments(span_mean, squares, done, z, tl.minimum(count - done, ROWS))
    if partials_ptr is not None:
        store_partials(partials_ptr, index, channel, channels, (span_mean, squares, count), 3)


@triton.jit(do_not_specialize=["rows", "height", "width"])
def grouped_gradient_kernel(
    grad_ptr, weight_ptr, grad_x_ptr, rows, channels, height, width, taps,
    GROUP: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """Each input pixel gathers from the outputs that read it, so nothing is scattered."""
    row, channel = output_tile(channels, ROWS, COLUMNS)
    image, y, x = pixel_of(row[:, None], height, width)
    out_height, out_width = tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(taps):
        at_y, at_x = y + 1 - tap // 3, x + 1 - tap % 3
        reads = (row[:, None] < rows) & (at_y % STRIDE == 0) & (at_x % STRIDE == 0)
        at_y, at_x = at_y // STRIDE, at_x // STRIDE
        grad = _pixels(grad_ptr, image, at_y, at_x, reads, channel[None, :], out_height, out_width, channels)
        pointers, connected = _weights(weight_ptr, channel[:, None], channel[None, :], tap, channels, GROUP)
        total = dot(grad, tl.load(pointers, mask=connected, other=0.0), total)
    offsets, inside = elements(row, channel, rows, channels)
    tl.store(grad_x_ptr + offsets, total, mask=inside)


@triton.jit(do_not_specialize=["rows", "span", "height", "width"])
def grouped_weight_gradient_kernel(
    grad_ptr, x_ptr, partials_ptr, rows, span, channels, height, width,
    GROUP: tl.constexpr, STRIDE: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """One row of three taps over one span. The taps lie side by side in one tile, with a fourth of padding."""
    down, strip = tl.program_id(0) % 3, tl.program_id(0) // 3
    output = strip * COLUMNS + tl.arange(0, COLUMNS)
    right, input = tl.arange(0, 4 * COLUMNS) // COLUMNS, strip * COLUMNS + tl.arange(0, 4 * COLUMNS) % COLUMNS
    total = tl.zeros([4 * COLUMNS, COLUMNS], tl.float32)
    end = tl.minimum(rows, (tl.program_id(1) + 1) * span)
    for first in range(tl.program_id(1) * span, end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        image, y, x = pixel_of(row[None, :], tl.cdiv(height, STRIDE), tl.cdiv(width, STRIDE))
        at_y, at_x = y * STRIDE + down - 1, x * STRIDE + right[:, None] - 1
        exists = (row[None, :] < end) & (right[:, None] < 3)
        pixels = _pixels(x_ptr, image, at_y, at_x, exists, input[:, None], height, width, channels)
        offsets, inside = elements(row, output, end, channels)
        total = dot(pixels, tl.load(grad_ptr + offsets, mask=inside, other=0.0), total)
    partials_ptr += tl.program_id(1).to(tl.int64) * channels * 9 * GROUP
    tap = down * 3 + right[:, None]
    pointers, connected = _weights(partials_ptr, output[None, :], input[:, None], tap, channels, GROUP)
    tl.store(pointers, total, mask=connected & (right[:, None] < 3))


def _options(tiles: Tiles, rows: int, channels: int, group: int, stride: int) -> dict[str, Any]:
    options = constants(tiles, rows, channels, channels)
    depth = options.pop("DEPTH")
    strip = min(depth, 256) if tiles == INTERPRETED else STRIP
    return options | {"COLUMNS": strip, "GROUP": group, "STRIDE": stride}


@opaque()
def convolve(
    x: Tensor, stride: int, weight: Tensor, affine: Affine | None, eps: float, tiles: Tiles
) -> tuple[Tensor, Tensor]:
    """Convolves, with a padding of 1.

    Args:
        x: Half images.
        stride: 1 or 2.
        weight: (C, group width, 3, 3), in the type of `x`.
        affine, eps: In evaluation, the norm to apply, with a ReLU after it. In training `affine` is None.
        tiles: The tile sizes.

    Returns:
        The output, half (N, C, H / stride, W / stride) rounded up, and in training its moments, fp32 (spans, 3, C).
    """
    channels, group = weight.shape[:2]
    z = like_images(x, channels, stride)
    rows = rows_of(z)
    options = _options(tiles, rows, channels, group, stride)
    span, spans = split_rows(rows, options["ROWS"], moment_spans(options["COLUMNS"], channels, x.device))
    moments = floats(x, 0 if affine else spans, 3, channels)
    launch(
        grouped_kernel, (spans * triton.cdiv(channels, options["COLUMNS"]),), x.device,
        x, weight, z, None if affine else moments, *(affine or (None,) * 4), rows, span, channels, *x.shape[2:],
        TAPS, eps, **options,
    )  # fmt: skip
    return z, moments


@opaque()
def input_gradient(grad: Tensor, height: int, width: int, stride: int, weight: Tensor, tiles: Tiles) -> Tensor:
    """Computes the gradient of the convolution's input.

    Args:
        grad: The output's gradient.
        height, width: The input's.
        stride, weight, tiles: As given to `convolve`.

    Returns:
        Half (N, C, height, width).
    """
    channels, group = weight.shape[:2]
    shape = (len(grad), channels, height, width)
    grad_x = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)
    rows = rows_of(grad_x)
    options = _options(tiles, rows, channels, group, stride)
    launch(
        grouped_gradient_kernel, (tile_count(options, rows, channels),), grad.device,
        grad, weight, grad_x, rows, channels, height, width, TAPS, **options,
    )  # fmt: skip
    return grad_x


@opaque()
def weight_gradient(grad: Tensor, x: Tensor, stride: int, group: int, tiles: Tiles) -> Tensor:
    """Computes the gradient of the convolution's weight.

    Args:
        grad: The output's gradient.
        x, stride, tiles: As given to `convolve`.
        group: The channels in one.

    Returns:
        fp32 (C, 3, 3, group).
    """
    rows, channels = rows_of(grad), x.shape[1]
    options = _options(tiles, rows_of(x), channels, group, stride)
    depth = options.pop("ROWS") // 4
    programs = 3 * triton.cdiv(channels, options["COLUMNS"])
    span, spans = split_rows(rows, depth, 3 * multiprocessors(x.device) // programs)
    partials = floats(x, spans, channels, 3, 3, group)
    launch(
        grouped_weight_gradient_kernel, (programs, spans), x.device,
        grad, x, partials, rows, span, channels, *x.shape[2:], DEPTH=depth, **options,
    )  # fmt: skip
    return partials.sum(0)

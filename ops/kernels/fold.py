# mypy: allow-untyped-defs
"""A 1×1 convolution with its BatchNorm folded in: one matrix product each way, and no pre-norm tensor in between.

These two kernels pass over the activations. fold_algebra.py prepares their small operands, and
docs/ops.md#convolutions has the formulas.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import is_closed, load_affine, per_channel
from halfstep.ops.kernels.fold_algebra import factors, gradient_sums, statistics
from halfstep.ops.kernels.matmul import (
    accumulate,
    constants,
    convolution,
    elements,
    keep_arguments,
    layout_of,
    like_images,
    load_keep,
    output_tile,
    tile_count,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.relu_mask import gate, gate_bytes
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import adjacent_channels, rows_of

__all__ = ["convolve", "gate", "gradient_sums", "gradients", "statistics"]  # as in portable_fold.py


@triton.jit
def _keep_by_image(keep_ptr, pixels, row, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`load_keep` without its division and load for each row: a thread has dozens of rows here, from a few images."""
    first = tl.program_id(0) // tl.cdiv(columns, COLUMNS) * ROWS
    keep = tl.zeros([ROWS], tl.float32)
    for image in range(first // pixels, tl.cdiv(tl.minimum(first + ROWS, rows), pixels)):
        keep = tl.where(row >= image * pixels, tl.load(keep_ptr + image), keep)
    return keep


@triton.jit(do_not_specialize=["rows", "pixels"])
def fold_kernel(
    x_ptr, weight_ptr, residual_ptr, y_ptr, gates_ptr, mean_ptr, variance_ptr, gamma_ptr, beta_ptr,
    rows, inputs, outputs, layout, eps, keep_ptr, pixels, RELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, column = output_tile(outputs, ROWS, COLUMNS)
    z = convolution(x_ptr, layout, row, rows, inputs, weight_ptr, column, outputs, DEPTH)
    mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, column, outputs, eps)
    y = tl.fma(z - mean, scale, bias)
    if keep_ptr is not None:
        y *= _keep_by_image(keep_ptr, pixels, row, rows, outputs, ROWS, COLUMNS)[:, None]
    # From here on in runs of eight channels, so that one thread has all of a 16-byte store and of a byte of gates.
    y = tl.reshape(y, [ROWS, COLUMNS // 8, 8])
    runs, exist = gate_bytes(row, rows, outputs, COLUMNS)
    offsets, inside = runs[:, :, None] * 8 + tl.arange(0, 8)[None, None, :], exist[:, :, None]
    if residual_ptr is not None:
        y = tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32) + y
    if RELU:
        closed = is_closed(y, y_ptr.dtype.element_ty)
        y = tl.where(closed, 0.0, y)
        if gates_ptr is not None:
            bits = closed.to(tl.int32) << tl.arange(0, 8)[None, None, :]
            tl.store(gates_ptr + runs, tl.sum(bits, 2).to(tl.uint8), mask=exist)
    tl.store(y_ptr + offsets, y, mask=inside)


@triton.jit(do_not_specialize=["rows", "pixels"])
def fold_gradient_kernel(
    grad_ptr, x_ptr, factors_ptr, offset_ptr, unscale_ptr, grad_x_ptr, rows, inputs, outputs, layout, keep_ptr, pixels,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """(keep × grad · A + x · K + offset) × unscale, where `factors` is A above K."""
    row, column = output_tile(inputs, ROWS, COLUMNS)
    through_variance_ptr = factors_ptr + outputs * inputs
    grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad = accumulate(grad, grad_ptr, None, row, rows, outputs, factors_ptr, column, inputs, DEPTH)
    if keep_ptr is not None:
        grad *= load_keep(keep_ptr, pixels, row, rows)[:, None]
    grad = accumulate(grad, x_ptr, layout, row, rows, inputs, through_variance_ptr, column, inputs, DEPTH)
    grad = (grad + per_channel(offset_ptr, column, inputs)) * tl.load(unscale_ptr)
    offsets, inside = elements(row, column, rows, inputs)
    tl.store(grad_x_ptr + offsets, grad, mask=inside)


@opaque(x=adjacent_channels)
def convolve(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    affine: list[Tensor],
    eps: float,
    relu: bool,
    with_gates: bool,
    tiles: Sequence[int],
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the ReLU's bits, which are empty unless asked for. `affine` is mean, variance, γ and β."""
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    y, options = like_images(x, outputs), constants(tiles, rows, outputs, inputs)
    gates = x.new_empty((rows * with_gates, outputs // 8), dtype=torch.uint8)
    launch(
        fold_kernel, (tile_count(options, rows, outputs),), x.device,
        x, weight, residual, y, gates if with_gates else None, *affine,
        rows, inputs, outputs, layout_of(x), eps, *keep_arguments(keep, x), RELU=relu, **options,
    )  # fmt: skip
    return y, gates


@opaque(x=adjacent_channels)
def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: list[Tensor],
    sums: list[Tensor],
    synced: list[Tensor],
    eps: float,
    per_row: float,
    tiles: Sequence[int],
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and, in fp32, of the weight. The arguments are explained at `factors`."""
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    grad_weight, *operands = factors(weight, terms, sums, synced, rows, eps, per_row)
    grad_x, options = like_images(grad, inputs), constants(tiles, rows, inputs, outputs)
    launch(
        fold_gradient_kernel, (tile_count(options, rows, inputs),), x.device,
        grad, x, *operands, grad_x, rows, inputs, outputs, layout_of(x), *keep_arguments(keep, x), **options,
    )  # fmt: skip
    return grad_x, grad_weight

# mypy: allow-untyped-defs
"""A 1×1 convolution with its BatchNorm folded in: one matrix product each way, and no pre-norm tensor in between.

These two kernels pass over the activations. fold_algebra.py prepares their small operands, and
docs/ops.md#convolutions has the formulas.
"""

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
    drop_path_arguments,
    elements,
    layout_of,
    like_images,
    load_drop_path,
    output_tile,
    tile_count,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.relu_mask import mask_bytes, relu_backward
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import adjacent_channels, rows_of
from halfstep.ops.runtime.operands import Affine, FoldTerms, NormGradients, RankTerms
from halfstep.ops.tiles import Tiles

__all__ = ["convolve", "gradient_sums", "gradients", "relu_backward", "statistics"]  # as in portable/fold.py


@triton.jit
def _drop_path_by_image(drop_path_ptr, pixels, row, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`load_drop_path` without a division and a load for each row: a thread has dozens of rows, from a few images."""
    first = tl.program_id(0) // tl.cdiv(columns, COLUMNS) * ROWS
    drop_path = tl.zeros([ROWS], tl.float32)
    for image in range(first // pixels, tl.cdiv(tl.minimum(first + ROWS, rows), pixels)):
        drop_path = tl.where(row >= image * pixels, tl.load(drop_path_ptr + image), drop_path)
    return drop_path


@triton.jit(do_not_specialize=["rows", "pixels"])
def fold_kernel(
    x_ptr, weight_ptr, residual_ptr, y_ptr, relu_mask_ptr, mean_ptr, variance_ptr, gamma_ptr, beta_ptr,
    rows, inputs, outputs, layout, eps, drop_path_ptr, pixels, RELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, column = output_tile(outputs, ROWS, COLUMNS)
    z = convolution(x_ptr, layout, row, rows, inputs, weight_ptr, column, outputs, DEPTH)
    mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, column, outputs, eps)
    y = tl.fma(z - mean, scale, bias)
    if drop_path_ptr is not None:
        y *= _drop_path_by_image(drop_path_ptr, pixels, row, rows, outputs, ROWS, COLUMNS)[:, None]
    # From here on in runs of eight channels, so that one thread has all of a 16-byte store and of a byte of the mask.
    y = tl.reshape(y, [ROWS, COLUMNS // 8, 8])
    runs, exist = mask_bytes(row, rows, outputs, COLUMNS)
    offsets, inside = runs[:, :, None] * 8 + tl.arange(0, 8)[None, None, :], exist[:, :, None]
    if residual_ptr is not None:
        y = tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32) + y
    if RELU:
        closed = is_closed(y, y_ptr.dtype.element_ty)
        y = tl.where(closed, 0.0, y)
        if relu_mask_ptr is not None:
            bits = closed.to(tl.int32) << tl.arange(0, 8)[None, None, :]
            tl.store(relu_mask_ptr + runs, tl.sum(bits, 2).to(tl.uint8), mask=exist)
    tl.store(y_ptr + offsets, y, mask=inside)


@triton.jit(do_not_specialize=["rows", "pixels"])
def fold_gradient_kernel(
    grad_ptr, x_ptr, factors_ptr, offset_ptr, unscale_ptr, grad_x_ptr, rows, inputs, outputs, layout,
    drop_path_ptr, pixels, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """(drop_path × grad · A + x · K + offset) × unscale, where `factors` is A above K."""
    row, column = output_tile(inputs, ROWS, COLUMNS)
    through_variance_ptr = factors_ptr + outputs * inputs
    grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad = accumulate(grad, grad_ptr, None, row, rows, outputs, factors_ptr, column, inputs, DEPTH)
    if drop_path_ptr is not None:
        grad *= load_drop_path(drop_path_ptr, pixels, row, rows)[:, None]
    grad = accumulate(grad, x_ptr, layout, row, rows, inputs, through_variance_ptr, column, inputs, DEPTH)
    grad = (grad + per_channel(offset_ptr, column, inputs)) * tl.load(unscale_ptr)
    offsets, inside = elements(row, column, rows, inputs)
    tl.store(grad_x_ptr + offsets, grad, mask=inside)


@opaque(x=adjacent_channels)
def convolve(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    affine: Affine,
    eps: float,
    relu: bool,
    with_relu_mask: bool,
    tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Computes `relu(drop_path * norm(conv(x)) + residual)` as one matrix product.

    Args:
        x: Half (N, I, H, W). It may be a view of every n-th pixel.
        weight: (O, I, 1, 1), in the type of `x`.
        residual: Like the output, or None.
        affine, eps: The norm.
        relu: Whether to apply the ReLU.
        with_relu_mask: Whether to save where it gave 0.
        tiles: The tile sizes.
        drop_path: fp32 (N,), each image's factor before the add, or None.

    Returns:
        The output, half (N, O, H, W), and the ReLU's mask, uint8 (P, O / 8).
    """
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    y, options = like_images(x, outputs), constants(tiles, rows, outputs, inputs)
    relu_mask = x.new_empty((rows if with_relu_mask else 0, outputs // 8), dtype=torch.uint8)
    launch(
        fold_kernel, (tile_count(options, rows, outputs),), x.device,
        x, weight, residual, y, relu_mask if with_relu_mask else None, *affine,
        rows, inputs, outputs, layout_of(x), eps, *drop_path_arguments(drop_path, x), RELU=relu, **options,
    )  # fmt: skip
    return y, relu_mask


@opaque(x=adjacent_channels)
def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: FoldTerms,
    sums: NormGradients,
    synced: RankTerms | None,
    eps: float,
    per_row: float,
    tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Backward's second pass.

    Args:
        grad: Half (N, O, H, W), the gradient of the ReLU's input.
        x, weight, eps, tiles, drop_path: As given to `convolve`.
        terms: From `statistics` and `gradient_sums`.
        sums: dβ and dγ, over all ranks in a synced norm.
        synced: None unless the norm is synced.
        per_row: The factor that turns `sums` into means.

    Returns:
        The gradient of `x`, and that of the weight as fp32 (O, I).
    """
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    small = factors(weight, terms, sums, synced, rows, eps, per_row)
    grad_x, options = like_images(grad, inputs), constants(tiles, rows, inputs, outputs)
    launch(
        fold_gradient_kernel, (tile_count(options, rows, inputs),), x.device,
        grad, x, small.matrices, small.offset, small.unscale, grad_x,
        rows, inputs, outputs, layout_of(x), *drop_path_arguments(drop_path, x), **options,
    )  # fmt: skip
    return grad_x, small.grad_weight

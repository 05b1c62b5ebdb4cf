# mypy: allow-untyped-defs
"""A 1×1 convolution with its BatchNorm folded in: one matrix product each way, and no pre-norm tensor in between.

These two kernels pass over the activations. fold_algebra.py prepares their small operands, and
docs/design/kernels.md#the-algebra has the formulas.
"""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import is_closed, load_affine, store_partials
from halfstep.ops.kernels.fold_algebra import factors, gradient_sums, statistics, vector_total
from halfstep.ops.kernels.matmul import (
    Product,
    add_product,
    column_sums,
    drop_path_arguments,
    floats,
    layout_of,
    like_images,
    load_tile,
    load_weights,
    output_span,
    product,
    rounded_for,
    store_tile,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.outer_products import outer_products
from halfstep.ops.kernels.relu_mask import empty_relu_mask, relu_backward, store_relu_mask
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import adjacent_channels, rows_of
from halfstep.ops.runtime.operands import Affine, FoldTerms, NormGradients, NormInput, RankTerms
from halfstep.ops.tiles import Tiles

# As in portable/fold.py.
__all__ = ["convolve", "gradient_products", "gradient_sums", "gradients", "relu_backward", "statistics"]

SUMMING_SPANS = 264  # at most, since each program of the next kernel adds them all up


@triton.jit
def _drop_path_by_image(drop_path_ptr, pixels, top, rows, ROWS: tl.constexpr):
    """`load_drop_path` without a division and a load for each row: a thread has dozens of rows, from a few images."""
    row, drop_path = top + tl.arange(0, ROWS), tl.zeros([ROWS], tl.float32)
    for image in range(top // pixels, tl.cdiv(tl.minimum(top + ROWS, rows), pixels)):
        drop_path = tl.where(row >= image * pixels, tl.load(drop_path_ptr + image), drop_path)
    return drop_path


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def fold_kernel(
    x, weight, residual, y, relu_mask_ptr, mean_ptr, variance_ptr, gamma_ptr, beta_ptr,
    rows, span, inputs, outputs, layout, eps, drop_path_ptr, pixels, RELU: tl.constexpr, PERSISTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    left, first, count, _ = output_span(rows, outputs, span, COLUMNS)
    column = left + tl.arange(0, COLUMNS)
    mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, column, outputs, eps)
    kept = load_weights(weight, 0, left, inputs, outputs, DEPTH, COLUMNS, False) if PERSISTS else None
    for done in tl.range(0, count if PERSISTS else 1, ROWS, num_stages=3):
        top = first + done
        z = product(x, layout, weight, kept, top, left, rows, inputs, outputs, ROWS, COLUMNS, DEPTH, False)
        z = tl.fma(z - mean, scale, bias)
        if drop_path_ptr is not None:
            z *= _drop_path_by_image(drop_path_ptr, pixels, top, rows, ROWS)[:, None]
        if residual is not None:
            z += load_tile(residual, None, top, left, rows, outputs, ROWS, COLUMNS).to(tl.float32)
        z = rounded_for(y, z)
        if RELU:
            closed = is_closed(z, z.dtype)
            z = tl.where(closed, 0.0, z)
            if relu_mask_ptr is not None:
                store_relu_mask(relu_mask_ptr, top, left, rows, outputs, closed)
        store_tile(y, top, left, rows, outputs, z)


@triton.jit(do_not_specialize=["rows", "span", "bands", "pixels"])
def fold_gradient_kernel(
    grad, x, direct, through_variance, grad_x, offsets_ptr, unscale_ptr, rows, span, inputs, outputs, bands, layout,
    drop_path_ptr, pixels, partials_ptr, source, mean_ptr, variance_ptr, gamma_ptr, beta_ptr, eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """(drop_path × grad · A + x · K + offset) × unscale.

    If x is `relu(norm(source))`, it also takes that norm's sums, as `batch_norm.gradient_sums_kernel` would.
    """
    left, first, count, index = output_span(rows, inputs, span, COLUMNS)
    column = left + tl.arange(0, COLUMNS)
    offset, unscale = vector_total(offsets_ptr, column, inputs, bands, 16)[None, :], tl.load(unscale_ptr)
    if source is not None:
        mean, scale, bias, inverse_std = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, column, inputs, eps)
        sums, products = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    # Addresses that were kept from tile to tile would spill.
    for done in tl.range(0, count if source is not None else 1, ROWS, disable_licm=True):
        top = first + done
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
        total = add_product(total, grad, None, direct, None, top, left, rows, outputs, inputs, DEPTH, True)
        if drop_path_ptr is not None:
            total *= _drop_path_by_image(drop_path_ptr, pixels, top, rows, ROWS)[None, :]
        total = add_product(total, x, layout, through_variance, None, top, left, rows, inputs, inputs, DEPTH, True)
        tile = rounded_for(grad_x, (tl.trans(total) + offset) * unscale)
        store_tile(grad_x, top, left, rows, inputs, tile)
        if source is not None:
            centred = load_tile(source, None, top, left, rows, inputs, ROWS, COLUMNS).to(tl.float32) - mean
            closed = is_closed(tl.fma(centred, scale, bias), tile.dtype) | (tl.arange(0, ROWS)[:, None] >= count - done)
            passed = tl.where(closed, 0.0, tile.to(tl.float32))
            sums += column_sums(passed)
            products += column_sums(passed * centred)
    if source is not None:
        store_partials(partials_ptr, index, column, inputs, (sums, products * tl.reshape(inverse_std, [COLUMNS])), 2)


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
        The output, half (N, O, H, W), and the ReLU's mask, as relu_mask.py lays it out.
    """
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    y, relu_mask = like_images(x, outputs), empty_relu_mask(x, rows if with_relu_mask else 0, outputs)
    plan = Product(tiles, rows, outputs, inputs, x.device)
    launch(
        fold_kernel, plan.grid, x.device,
        plan.pixels(x), plan.weights(weight), plan.result(residual), plan.result(y),
        relu_mask if with_relu_mask else None, *affine, rows, plan.span, inputs, outputs, layout_of(x), eps,
        *drop_path_arguments(drop_path, x), RELU=relu, PERSISTS=plan.persists, **plan.options,
    )  # fmt: skip
    return y, relu_mask


@opaque(x=adjacent_channels)
def gradient_products(
    grad: Tensor, x: Tensor, _centre: Tensor, tiles: Tiles, drop_path: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Backward's first pass, which sums over each span of pixels.

    Args:
        grad: Half (N, O, H, W), the gradient of the ReLU's input.
        x, tiles, drop_path: As given to `convolve`.
        _centre: Only the portable form subtracts it here.

    Returns:
        gradᵀ · x, fp32 (spans, O, I), and the sums of `grad`, fp32 (spans, O).
    """
    return outer_products(grad, x, tiles, True, drop_path)


@opaque(x=adjacent_channels)
def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: FoldTerms,
    sums: NormGradients,
    synced: RankTerms | None,
    before: NormInput | None,
    eps: float,
    per_row: float,
    tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Backward's second pass.

    Args:
        grad: Half (N, O, H, W), the gradient of the ReLU's input.
        x, weight, eps, tiles, drop_path: As given to `convolve`.
        terms: From `statistics` and `gradient_sums`.
        sums: dβ and dγ, over all ranks in a synced norm.
        synced: None unless the norm is synced.
        before: The norm that gave `x`, or None.
        per_row: The factor that turns `sums` into means.

    Returns:
        The gradient of `x`; that of the weight, as fp32 (O, I); and for `before`, the partial sums that
        `batch_norm.gradient_sums` would give.
    """
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    small = factors(weight, terms, sums, synced, rows, eps, per_row)
    spans = SUMMING_SPANS if before else None
    plan = Product(tiles._replace(persistent=False), rows, inputs, outputs, x.device, spans)
    grad_x, partials = like_images(grad, inputs), floats(x, plan.spans if before else 0, 2, inputs)
    of_norm = (partials, plan.result(before.x), *before[1:]) if before else (None,) * 7
    launch(
        fold_gradient_kernel, plan.grid, x.device,
        plan.pixels(grad), plan.pixels(x), plan.weights(small.direct, back=True),
        plan.weights(small.through_variance, back=True), grad_x, small.offsets, small.unscale,
        rows, plan.span, inputs, outputs, len(small.offsets), layout_of(x), *drop_path_arguments(drop_path, x),
        *of_norm, **plan.options,
    )  # fmt: skip
    return grad_x, small.grad_weight, partials

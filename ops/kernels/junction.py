# mypy: allow-untyped-defs
"""Where two narrow bottlenecks meet: the folded conv3 of one and the conv1 of the next, in one pass each way.

The wide tensor between them is the largest in the network. Forward multiplies each strip of it by conv1's weight before
it leaves the chip. Backward makes both weights' gradients while it writes that tensor's. Both need a whole narrow pixel
in a tile, and so at most `tiles.WIDEST_JUNCTION` channels.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import is_closed, load_affine, store_partials
from halfstep.ops.kernels.matmul import (
    add_row_sums,
    dot,
    drop_path_arguments,
    fitted,
    floats,
    like_images,
    load_drop_path,
    load_tile,
    load_transposed,
    merge_moments,
    moment_spans,
    output_span,
    rounded,
    rounded_for,
    split_rows,
    store_tile,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.outer_products import most_spans, store_products, store_sums
from halfstep.ops.kernels.pointwise import load_shortcut_grad
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.runtime.operands import Affine
from halfstep.ops.tiles import INTERPRETED, WIDEST_JUNCTION, Tiles


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def junction_kernel(
    x, weight, residual, y, next_weight, z, partials_ptr, mean_ptr, variance_ptr, gamma_ptr, beta_ptr,
    rows, span, inputs, outputs, narrow, eps, drop_path_ptr, pixels,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr, NARROW: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    _left, first, count, index = output_span(rows, narrow, span, NARROW)
    span_mean, squares = tl.zeros([NARROW], tl.float32), tl.zeros([NARROW], tl.float32)
    tl.assume(outputs > 0)
    for done in tl.range(0, count, ROWS, disable_licm=True):  # addresses kept across tiles would spill
        top = first + done
        row = top + tl.arange(0, ROWS)
        branch = load_tile(x, None, top, 0, rows, inputs, ROWS, INPUTS)
        if drop_path_ptr is not None:
            drop_path = load_drop_path(drop_path_ptr, pixels, row, rows)[:, None]
        total = tl.zeros([NARROW, ROWS], tl.float32)  # transposed, as in matmul.add_product
        for left in range(0, outputs, COLUMNS):
            column = left + tl.arange(0, COLUMNS)
            mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, gamma_ptr, beta_ptr, column, outputs, eps)
            weights = load_tile(weight, None, left, 0, outputs, inputs, COLUMNS, INPUTS)
            tile = dot(branch, tl.trans(weights), tl.zeros([ROWS, COLUMNS], tl.float32))
            tile = tl.fma(tile - mean, scale, bias)
            if drop_path_ptr is not None:
                tile *= drop_path
            tile = rounded_for(y, tile + load_tile(residual, None, top, left, rows, outputs, ROWS, COLUMNS))
            tile = tl.where(is_closed(tile, tile.dtype), 0.0, tile)
            store_tile(y, top, left, rows, outputs, tile)
            total = dot(load_tile(next_weight, None, 0, left, narrow, outputs, NARROW, COLUMNS), tl.trans(tile), total)
        result = rounded_for(z, tl.where(row[:, None] < rows, tl.trans(total) + 0.0, 0.0))
        store_tile(z, top, 0, rows, narrow, result)
        span_mean, squares = merge_moments(span_mean, squares, done, result, tl.minimum(count - done, ROWS))
    store_partials(partials_ptr, index, tl.arange(0, NARROW), narrow, (span_mean, squares, count), 3)


@triton.jit(do_not_specialize=["rows", "span", "height", "width", "pixels"])
def junction_gradient_kernel(
    grad_z, next_weight, shortcut_grad, y, x, grad_y, next_products_ptr, products_ptr, sums_ptr,
    rows, span, inputs, outputs, narrow, height, width, drop_path_ptr, pixels, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr, NARROW: tl.constexpr, STAGES: tl.constexpr,
    maxnreg: tl.constexpr,
):  # fmt: skip
    """Wide tiles are transposed, (COLUMNS, ROWS), so that one product's result is the next one's left side."""
    left, first, count, index = output_span(rows, outputs, span, COLUMNS)
    weights = load_transposed(next_weight, None, 0, left, narrow, outputs, NARROW, COLUMNS)
    next_products = tl.zeros([COLUMNS, NARROW], tl.float32)
    products, sums = tl.zeros([COLUMNS, INPUTS], tl.float32), tl.zeros([COLUMNS, 16], tl.float32)
    tl.assume(count > 0)
    for done in tl.range(0, count, ROWS, num_stages=STAGES):
        top = first + done
        incoming = load_tile(grad_z, None, top, 0, rows, narrow, ROWS, NARROW)
        output = load_transposed(y, None, top, left, rows, outputs, ROWS, COLUMNS)
        # The ReLU reads `output` too, so this product goes first: the wait for the next one then covers it.
        next_products = dot(output, incoming, next_products)
        grad = tl.trans(dot(weights, tl.trans(incoming), tl.zeros([COLUMNS, ROWS], tl.float32)))
        if shortcut_grad is not None:
            grad += load_shortcut_grad(shortcut_grad, top, left, rows, outputs, height, width, STRIDE, ROWS, COLUMNS)
        grad = rounded_for(grad_y, tl.where(is_closed(output, output.dtype), 0.0, tl.trans(grad)))
        store_tile(grad_y, top, left, rows, outputs, tl.trans(grad))
        if drop_path_ptr is not None:
            drop_path = load_drop_path(drop_path_ptr, pixels, top + tl.arange(0, ROWS), rows)
            grad = rounded(grad.to(tl.float32) * drop_path[None, :], grad.dtype)
        products = dot(grad, load_tile(x, None, top, 0, rows, inputs, ROWS, INPUTS), products)
        sums = add_row_sums(grad, sums)
    store_products(next_products_ptr, index, 0, left, narrow, outputs, tl.trans(next_products))
    store_products(products_ptr, index, left, 0, outputs, inputs, products)
    store_sums(sums_ptr, index, left, outputs, sums, True)


def _options(
    tiles: Tiles, height: int, width: int, rows: int, inputs: int, outputs: int, narrow: int
) -> dict[str, Any]:
    """Small tiles, since these kernels hold much at once. Two programs then fit, and one works while one waits."""
    if tiles == INTERPRETED:
        height, width = fitted(tiles.rows, rows), fitted(tiles.columns, outputs)
    sides = {"INPUTS": fitted(WIDEST_JUNCTION, inputs), "NARROW": fitted(WIDEST_JUNCTION, narrow)}
    return sides | {"ROWS": height, "COLUMNS": width, "num_warps": 4, "num_stages": tiles.stages, "maxnreg": 255}


@opaque()
def convolve(
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    affine: Affine,
    eps: float,
    next_weight: Tensor,
    tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`fold.convolve` with its ReLU, and then `pointwise.convolve` of the result.

    Args:
        x, weight, residual, affine, eps, drop_path: As for `fold.convolve`, from I channels to O.
        next_weight: (C, O, 1, 1), in the type of `x`.
        tiles: The tile sizes.

    Returns:
        The first output, half (N, O, H, W); the second, half (N, C, H, W); and its moments, fp32 (spans, 3, C).
    """
    rows, (outputs, inputs), narrow = rows_of(x), weight.shape[:2], len(next_weight)
    options = _options(tiles, tiles.rows // 2, 32, rows, inputs, outputs, narrow)
    span, spans = split_rows(rows, options["ROWS"], moment_spans(narrow, narrow, x.device))
    y, z, moments = like_images(x, outputs), like_images(x, narrow), floats(x, spans, 3, narrow)
    launch(
        junction_kernel, (spans,), x.device,
        x, weight, residual, y, next_weight, z, moments, *affine,
        rows, span, inputs, outputs, narrow, eps, *drop_path_arguments(drop_path, x), **options,
    )  # fmt: skip
    return y, z, moments


@opaque()
def gradients(
    grad_z: Tensor,
    shortcut_grad: Tensor | None,
    stride: int,
    x: Tensor,
    y: Tensor,
    next_weight: Tensor,
    tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both gradients of the second convolution, and the first one's pass over the pixels.

    Args:
        grad_z: Half (N, C, H, W), the second output's gradient.
        shortcut_grad: The gradient of every `stride`-th pixel of the first output, or None.
        stride: The shortcut's.
        x, next_weight, tiles, drop_path: As given to `convolve`.
        y: Its first output.

    Returns:
        The gradient of the ReLU's input, like `y`; that of `next_weight`, as fp32 (C, O); and the products and the sums
        that `fold.gradient_products` would give.
    """
    rows, inputs, outputs, narrow = rows_of(x), x.shape[1], y.shape[1], len(next_weight)
    options = _options(tiles, tiles.columns // 4, 64, rows, inputs, outputs, narrow)
    span, spans = split_rows(rows, options["ROWS"], most_spans(outputs, max(inputs, narrow), x.device))
    grad_y, next_products = like_images(y, outputs), floats(x, spans, narrow, outputs)
    products, sums = floats(x, spans, outputs, inputs), floats(x, spans, outputs)
    launch(
        junction_gradient_kernel, (spans * triton.cdiv(outputs, options["COLUMNS"]),), x.device,
        grad_z, next_weight, shortcut_grad, y, x, grad_y, next_products, products, sums,
        rows, span, inputs, outputs, narrow, *y.shape[2:], *drop_path_arguments(drop_path, x),
        STRIDE=stride, STAGES=tiles.stages, **options,
    )  # fmt: skip
    return grad_y, next_products.sum(0), products, sums

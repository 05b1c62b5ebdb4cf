# mypy: allow-untyped-defs
"""A bottleneck's first convolution, 1×1 from wide to narrow.

Forward takes BatchNorm's moments while the result is still in registers. Backward is the last to write the gradient of
the block's input, so it adds the shortcut's share and applies the ReLU that ended the block before.
"""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import store_partials
from halfstep.ops.kernels.matmul import (
    Product,
    elements,
    floats,
    like_images,
    load_tile,
    load_weights,
    merge_moments,
    moment_spans,
    output_span,
    pixel_of,
    product,
    rounded_for,
    store_tile,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.outer_products import outer_products
from halfstep.ops.kernels.relu_mask import apply_relu_mask, load_relu_mask
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import Tiles


@triton.jit(do_not_specialize=["rows", "span"])
def pointwise_kernel(
    x, weight, z, partials_ptr, rows, span, inputs, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    left, first, count, index = output_span(rows, outputs, span, COLUMNS)
    mean, squares = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for done in range(0, count, ROWS):
        top = first + done
        tile = product(x, None, weight, None, top, left, rows, inputs, outputs, ROWS, COLUMNS, DEPTH, False)
        tile = rounded_for(z, tile)  # the moments are those of what the next kernel reads
        store_tile(z, top, left, rows, outputs, tile)
        mean, squares = merge_moments(mean, squares, done, tile, tl.minimum(count - done, ROWS))
    store_partials(partials_ptr, index, left + tl.arange(0, COLUMNS), outputs, (mean, squares, count), 3)


@triton.jit
def load_shortcut_grad(
    grad, top, left, rows, columns, height, width, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The gradient of every STRIDE-th pixel, with zeros for those between."""
    if STRIDE == 1:
        tile = load_tile(grad, None, top, left, rows, columns, ROWS, COLUMNS)
    else:
        row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        image, y, x = pixel_of(row, height, width)
        shortcut_row = (image * tl.cdiv(height, STRIDE) + y // STRIDE) * tl.cdiv(width, STRIDE) + x // STRIDE
        offsets, _ = elements(shortcut_row, column, rows, columns)
        reached = (row < rows) & (y % STRIDE == 0) & (x % STRIDE == 0)
        tile = tl.load(grad + offsets, mask=reached[:, None] & (column[None, :] < columns), other=0.0)
    return tile.to(tl.float32)


@triton.jit(do_not_specialize=["rows", "span", "height", "width"])
def pointwise_gradient_kernel(
    grad, weight, shortcut_grad, relu_mask_ptr, grad_x, rows, span, inputs, outputs, height, width,
    STRIDE: tl.constexpr, PERSISTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    left, first, count, _ = output_span(rows, inputs, span, COLUMNS)
    kept = load_weights(weight, 0, left, outputs, inputs, DEPTH, COLUMNS, True) if PERSISTS else None
    for done in tl.range(0, count if PERSISTS else 1, ROWS, num_stages=3):
        top = first + done
        if relu_mask_ptr is not None:  # loaded first, so that it arrives during the product
            relu_mask = load_relu_mask(relu_mask_ptr, top, left, rows, inputs, ROWS, COLUMNS)
        tile = product(grad, None, weight, kept, top, left, rows, outputs, inputs, ROWS, COLUMNS, DEPTH, True)
        if shortcut_grad is not None:
            tile += load_shortcut_grad(shortcut_grad, top, left, rows, inputs, height, width, STRIDE, ROWS, COLUMNS)
        if relu_mask_ptr is not None:
            tile = apply_relu_mask(relu_mask, tile)
        store_tile(grad_x, top, left, rows, inputs, rounded_for(grad_x, tile))


@opaque()
def convolve(x: Tensor, weight: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Convolves, and takes the result's moments.

    Args:
        x: Half (N, I, H, W).
        weight: (O, I, 1, 1), in the type of `x`.
        tiles: The tile sizes.

    Returns:
        The output, half (N, O, H, W), and its moments for `batch_norm.statistics`, fp32 (spans, 3, O).
    """
    rows, (outputs, inputs) = rows_of(x), weight.shape[:2]
    plan = Product(tiles, rows, outputs, inputs, x.device, moment_spans(tiles.columns, outputs, x.device))
    z, moments = like_images(x, outputs), floats(x, plan.spans, 3, outputs)
    launch(
        pointwise_kernel, plan.grid, x.device,
        plan.pixels(x), plan.weights(weight), z, moments, rows, plan.span, inputs, outputs, **plan.options,
    )  # fmt: skip
    return z, moments


@opaque()
def input_gradient(
    grad: Tensor, weight: Tensor, shortcut_grad: Tensor | None, stride: int, relu_mask: Tensor | None, tiles: Tiles
) -> Tensor:
    """Computes the whole gradient of a block's input.

    Args:
        grad: Half (N, O, H, W), the output's gradient.
        weight, tiles: As given to `convolve`.
        shortcut_grad: The gradient of every `stride`-th pixel of the input, or None.
        stride: The shortcut's.
        relu_mask: Of the ReLU that ended the block before, or None.

    Returns:
        Half (N, I, H, W). With `relu_mask`, it has passed back through that ReLU.
    """
    rows, (outputs, inputs) = rows_of(grad), weight.shape[:2]
    grad_x, plan = like_images(grad, inputs), Product(tiles, rows, inputs, outputs, grad.device)
    if stride == 1:
        shortcut_grad = plan.result(shortcut_grad)
    launch(
        pointwise_gradient_kernel, plan.grid, grad.device,
        plan.pixels(grad), plan.weights(weight, back=True), shortcut_grad, relu_mask, plan.result(grad_x),
        rows, plan.span, inputs, outputs, *grad.shape[2:], STRIDE=stride, PERSISTS=plan.persists, **plan.options,
    )  # fmt: skip
    return grad_x


@opaque()
def weight_gradient(grad: Tensor, x: Tensor, tiles: Tiles) -> Tensor:
    """Computes the weight's gradient.

    Args:
        grad: Half (N, O, H, W), the output's gradient.
        x, tiles: As given to `convolve`.

    Returns:
        fp32 (O, I).
    """
    return outer_products(grad, x, tiles, False, None)[0].sum(0)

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
    accumulate,
    constants,
    convolution,
    elements,
    floats,
    like_images,
    merge_moments,
    moment_spans,
    outer_products,
    output_span,
    output_tile,
    pixel_of,
    rounded,
    tile_count,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.relu_mask import apply_relu_mask
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import Tiles


@triton.jit(do_not_specialize=["rows", "span"])
def pointwise_kernel(
    x_ptr, weight_ptr, z_ptr, partials_ptr, rows, span, inputs, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    column, first, count = output_span(rows, span, COLUMNS)
    mean, squares = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for done in range(0, count, ROWS):
        row = first + done + tl.arange(0, ROWS)
        z = convolution(x_ptr, None, row, rows, inputs, weight_ptr, column, outputs, DEPTH)
        z = rounded(z, z_ptr.dtype.element_ty)  # the moments are those of what the next kernel reads
        offsets, inside = elements(row, column, rows, outputs)
        tl.store(z_ptr + offsets, z, mask=inside)
        mean, squares = merge_moments(mean, squares, done, z, row < rows, tl.minimum(count - done, ROWS))
    store_partials(partials_ptr, column, outputs, (mean, squares, count), 3)


@triton.jit(do_not_specialize=["rows", "height", "width"])
def pointwise_gradient_kernel(
    grad_ptr, weight_ptr, shortcut_grad_ptr, relu_mask_ptr, grad_x_ptr, rows, inputs, outputs, height, width,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, column = output_tile(inputs, ROWS, COLUMNS)
    offsets, inside = elements(row, column, rows, inputs)
    if shortcut_grad_ptr is not None:  # loaded first, so that it arrives during the product
        shortcut_offsets, reached = offsets, inside
        if STRIDE != 1:
            image, y, x = pixel_of(row, height, width)
            shortcut_row = (image * tl.cdiv(height, STRIDE) + y // STRIDE) * tl.cdiv(width, STRIDE) + x // STRIDE
            shortcut_offsets, _ = elements(shortcut_row, column, rows, inputs)
            reached &= ((y % STRIDE == 0) & (x % STRIDE == 0))[:, None]
        shortcut = tl.load(shortcut_grad_ptr + shortcut_offsets, mask=reached, other=0.0)
    grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad = accumulate(grad, grad_ptr, None, row, rows, outputs, weight_ptr, column, inputs, DEPTH)
    if shortcut_grad_ptr is not None:
        grad += shortcut.to(tl.float32)
    if relu_mask_ptr is not None:
        grad = apply_relu_mask(relu_mask_ptr, grad, row, rows, inputs, ROWS, COLUMNS)
    tl.store(grad_x_ptr + offsets, grad, mask=inside)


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
    z, options = like_images(x, outputs), constants(tiles, rows, outputs, inputs)
    span, spans = moment_spans(options, rows, outputs, x.device)
    moments, grid = floats(x, spans, 3, outputs), (triton.cdiv(outputs, options["COLUMNS"]), spans)
    launch(pointwise_kernel, grid, x.device, x, weight, z, moments, rows, span, inputs, outputs, **options)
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
        relu_mask: uint8 (P, I / 8), of the ReLU that ended the block before, or None.

    Returns:
        Half (N, I, H, W). With `relu_mask`, it has passed back through that ReLU.
    """
    rows, (outputs, inputs) = rows_of(grad), weight.shape[:2]
    grad_x, options = like_images(grad, inputs), constants(tiles, rows, inputs, outputs)
    launch(
        pointwise_gradient_kernel, (tile_count(options, rows, inputs),), grad.device,
        grad, weight, shortcut_grad, relu_mask, grad_x,
        rows, inputs, outputs, *grad.shape[2:], STRIDE=stride, **options,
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
    return outer_products(grad, x, tiles).products.sum(0)

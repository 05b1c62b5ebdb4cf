# mypy: allow-untyped-defs
"""A folded block's ReLU mask: a bit per element, 1 where the output was 0.

A byte holds one channel of every eighth pixel in a block of 64. A tensor core leaves just those with one thread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.matmul import load_tile, store_tile, tile_count
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of

TILE = {"ROWS": 64, "COLUMNS": 64, "num_warps": 8, "maxnreg": 128}
INTERPRETED_TILE = TILE | {"ROWS": 256, "COLUMNS": 512}


@triton.jit
def store_relu_mask(relu_mask_ptr, top, left, rows, columns, closed):
    blocks = tl.reshape(closed.to(tl.int32), [closed.shape[0] // 64, 8, 8, closed.shape[1]])
    packed = tl.sum(blocks << tl.arange(0, 8)[None, :, None, None], 1).to(tl.uint8)
    packed = tl.reshape(packed, [closed.shape[0] // 8, closed.shape[1]])
    store_tile(relu_mask_ptr, top // 8, left, tl.cdiv(rows, 64) * 8, columns, packed)


@triton.jit
def load_relu_mask(relu_mask_ptr, top, left, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return load_tile(relu_mask_ptr, None, top // 8, left, tl.cdiv(rows, 64) * 8, columns, ROWS // 8, COLUMNS)


@triton.jit
def apply_relu_mask(packed, grad):
    blocks = tl.reshape(packed, [grad.shape[0] // 64, 1, 8, grad.shape[1]]).to(tl.int32)
    bits = blocks & (1 << tl.arange(0, 8)[None, :, None, None])
    return tl.where(tl.reshape(bits, grad.shape) != 0, 0.0, grad)


@triton.jit(do_not_specialize=["rows"])
def relu_backward_kernel(
    grad_ptr, other_grad_ptr, relu_mask_ptr, masked_ptr, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    strips = tl.cdiv(columns, COLUMNS)
    top, left = tl.program_id(0) // strips * ROWS, tl.program_id(0) % strips * COLUMNS
    grad = load_tile(grad_ptr, None, top, left, rows, columns, ROWS, COLUMNS).to(tl.float32)
    if other_grad_ptr is not None:
        grad += load_tile(other_grad_ptr, None, top, left, rows, columns, ROWS, COLUMNS).to(tl.float32)
    grad = apply_relu_mask(load_relu_mask(relu_mask_ptr, top, left, rows, columns, ROWS, COLUMNS), grad)
    store_tile(masked_ptr, top, left, rows, columns, grad)


def empty_relu_mask(like: Tensor, rows: int, columns: int) -> Tensor:
    return like.new_empty((triton.cdiv(rows, 64) * 8, columns), dtype=torch.uint8)


@opaque()
def relu_backward(grad: Tensor, other_grad: Tensor | None, relu_mask: Tensor) -> Tensor:
    """Passes a folded block's gradient back through its ReLU.

    Args:
        grad: Half images, the output's gradient.
        other_grad: The second gradient of a forked output, or None.
        relu_mask: From `fold.convolve`.

    Returns:
        The gradient of the ReLU's input.
    """
    masked, sizes = torch.empty_like(grad), (rows_of(grad), grad.shape[1])
    tile = INTERPRETED_TILE if backend_of("conv", grad.device) == "triton-interpreter" else TILE
    grid = (tile_count(tile, *sizes),)
    launch(relu_backward_kernel, grid, grad.device, grad, other_grad, relu_mask, masked, *sizes, **tile)
    return masked

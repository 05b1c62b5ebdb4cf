# mypy: allow-untyped-defs
"""A folded block's ReLU mask: a bit per element, 1 where the output was 0, eight channels to a byte."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.matmul import elements, output_tile, tile_count
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch

TILE = {"ROWS": 32, "COLUMNS": 128, "num_warps": 8, "maxnreg": 128}
INTERPRETED_TILE = TILE | {"ROWS": 256, "COLUMNS": 512}


@triton.jit
def mask_bytes(row, rows, columns, COLUMNS: tl.constexpr):
    """The offsets of the bytes for this program's `output_tile`, and which of them exist."""
    strip = tl.program_id(0) % tl.cdiv(columns, COLUMNS)
    return elements(row, strip * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8), rows, columns // 8)


@triton.jit
def apply_relu_mask(relu_mask_ptr, grad, row, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets, exist = mask_bytes(row, rows, columns, COLUMNS)
    packed = tl.load(relu_mask_ptr + offsets, mask=exist, other=0).to(tl.int32)
    bits = packed[:, :, None] >> tl.arange(0, 8)[None, None, :]
    return tl.where(tl.reshape(bits & 1, [ROWS, COLUMNS]) != 0, 0.0, grad)


@triton.jit(do_not_specialize=["rows"])
def relu_backward_kernel(
    grad_ptr, other_grad_ptr, relu_mask_ptr, masked_ptr, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, column = output_tile(columns, ROWS, COLUMNS)
    offsets, inside = elements(row, column, rows, columns)
    grad = tl.load(grad_ptr + offsets, mask=inside).to(tl.float32)
    if other_grad_ptr is not None:
        grad += tl.load(other_grad_ptr + offsets, mask=inside).to(tl.float32)
    tl.store(masked_ptr + offsets, apply_relu_mask(relu_mask_ptr, grad, row, rows, columns, ROWS, COLUMNS), mask=inside)


@opaque()
def relu_backward(grad: Tensor, other_grad: Tensor | None, relu_mask: Tensor) -> Tensor:
    """Passes a folded block's gradient back through its ReLU.

    Args:
        grad: Half images, the output's gradient.
        other_grad: The second gradient of a forked output, or None.
        relu_mask: uint8 (P, C / 8), from `fold.convolve`.

    Returns:
        The gradient of the ReLU's input.
    """
    masked, sizes = torch.empty_like(grad), (len(relu_mask), grad.shape[1])
    tile = INTERPRETED_TILE if backend_of("conv", grad.device) == "triton-interpreter" else TILE
    grid = (tile_count(tile, *sizes),)
    launch(relu_backward_kernel, grid, grad.device, grad, other_grad, relu_mask, masked, *sizes, **tile)
    return masked

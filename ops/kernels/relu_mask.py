# mypy: allow-untyped-defs
"""A folded block's ReLU mask, its gates: a bit per element, 1 where the output was 0, eight channels to a byte."""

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
def gate_bytes(row, rows, columns, COLUMNS: tl.constexpr):
    """The offsets of the bytes for this program's `output_tile`, and which of them exist."""
    strip = tl.program_id(0) % tl.cdiv(columns, COLUMNS)
    return elements(row, strip * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8), rows, columns // 8)


@triton.jit
def apply_gates(gates_ptr, grad, row, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets, exist = gate_bytes(row, rows, columns, COLUMNS)
    bits = tl.load(gates_ptr + offsets, mask=exist, other=0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
    return tl.where(tl.reshape(bits & 1, [ROWS, COLUMNS]) != 0, 0.0, grad)


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    grad_ptr, other_grad_ptr, gates_ptr, gated_ptr, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, column = output_tile(columns, ROWS, COLUMNS)
    offsets, inside = elements(row, column, rows, columns)
    grad = tl.load(grad_ptr + offsets, mask=inside).to(tl.float32)
    if other_grad_ptr is not None:
        grad += tl.load(other_grad_ptr + offsets, mask=inside).to(tl.float32)
    tl.store(gated_ptr + offsets, apply_gates(gates_ptr, grad, row, rows, columns, ROWS, COLUMNS), mask=inside)


@opaque()
def gate(grad: Tensor, other_grad: Tensor | None, gates: Tensor) -> Tensor:
    """Adds the two gradients of a forked output, and passes them back through the ReLU."""
    gated, sizes = torch.empty_like(grad), (len(gates), grad.shape[1])
    tile = INTERPRETED_TILE if backend_of("conv", grad.device) == "triton-interpreter" else TILE
    launch(gate_kernel, (tile_count(tile, *sizes),), grad.device, grad, other_grad, gates, gated, *sizes, **tile)
    return gated

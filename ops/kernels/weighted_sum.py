"""`out = a * x + b * y` over flat memory. Longer sums take a launch for each further term."""
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.runtime.launch import launch

BLOCK = 2048
NUM_WARPS = 4


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask).to(tl.float32)


@triton.jit
def _sum_block(out, x, a, y, b, offsets, mask):
    total = a * _load(x + offsets, mask)
    if y is not None:
        total += b * _load(y + offsets, mask)
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["a", "b"])
def weighted_sum_kernel(
    out, x, a, y, b, count, A_ON_DEVICE: tl.constexpr, B_ON_DEVICE: tl.constexpr, BLOCK: tl.constexpr
):
    if A_ON_DEVICE:
        a = _load(a, None)
    if B_ON_DEVICE:
        b = _load(b, None)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= count:  # a mask that may end anywhere would break the 16-byte accesses into single elements
        _sum_block(out, x, a, y, b, offsets, None)
    else:
        _sum_block(out, x, a, y, b, offsets, offsets < count)


def sum_into(out: Tensor, tensors: Sequence[Tensor], weights: Sequence[float | Tensor]) -> None:
    """Writes the weighted sum into `out`.

    Args:
        out: Float, of any shape, and dense. It may be `tensors[0]`.
        tensors: Each with the shape, type and layout of `out`.
        weights: For each tensor a number, or a 0-d tensor on its device.
    """
    terms = list(zip(tensors, weights, strict=True))
    if len(terms) == 1:
        _launch(out, *terms[0], None, None)
        return
    partial = out if len(terms) == 2 or out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    so_far = terms[0]
    for term in terms[1:-1]:
        _launch(partial, *so_far, *term)
        so_far = (partial, 1.0)
    _launch(out, *so_far, *terms[-1])


def _launch(out: Tensor, x: Tensor, a: float | Tensor, y: Tensor | None, b: float | Tensor | None) -> None:
    count = out.numel()
    options = {"A_ON_DEVICE": isinstance(a, Tensor), "B_ON_DEVICE": isinstance(b, Tensor), "num_warps": NUM_WARPS}
    launch(weighted_sum_kernel, (-(-count // BLOCK),), out.device, out, x, a, y, b, count, BLOCK=BLOCK, **options)

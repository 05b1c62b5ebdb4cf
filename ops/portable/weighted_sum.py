"""The weighted sum, term by term, in an accumulator of at least fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.runtime.memory_layout import flat_runs, same_order


def sum_into(out: Tensor, tensors: Sequence[Tensor], weights: Sequence[float | Tensor]) -> None:
    """Unlike the kernel, it takes tensors in any layout."""
    if all(same_order(tensor, out) for tensor in tensors):
        for out_run, *runs in zip(*map(flat_runs, (out, *tensors)), strict=True):  # each run is summed in cache
            _accumulate(out_run, runs, weights)
    else:
        _accumulate(out, tensors, weights)


def accumulator_type(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _accumulate(out: Tensor, tensors: Sequence[Tensor], weights: Sequence[float | Tensor]) -> None:
    wide = accumulator_type(out)
    total = torch.mul(tensors[0], weights[0], out=out) if out.dtype == wide else tensors[0].to(wide).mul_(weights[0])
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        if isinstance(weight, Tensor):
            total.addcmul_(tensor, weight)
        else:
            total.add_(tensor, alpha=weight)
    if total is not out:
        out.copy_(total)

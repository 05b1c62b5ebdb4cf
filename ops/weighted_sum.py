"""The sum of tensors, each times a scalar, added up in fp32 and rounded once."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.portable import weighted_sum as portable
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.memory_layout import is_dense, may_overlap, ordered_like, same_order

Weight = float | Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def weighted_sum(tensors: Sequence[Tensor], weights: Sequence[Weight], *, out: Tensor | None = None) -> Tensor:
    """`weights[0] * tensors[0] + weights[1] * tensors[1] + ...`.

    Args:
        tensors: At least one, all of one shape, device and type: fp16, bf16, fp32 or fp64.
        weights: For each tensor a number, or a one-element tensor on its device.
        out: Where to write the sum. It may be `tensors[0]`, and must overlap nothing else.

    Returns:
        The sum, like `tensors[0]`. Without `out` it is differentiable in the tensors and the weights.
    """
    tensors, weights = list(tensors), list(weights)
    _check_terms(tensors, weights)
    weights = [weight.reshape(()) if isinstance(weight, Tensor) else float(weight) for weight in weights]
    if torch.compiler.is_compiling():  # the compiler fuses the sum itself, along with neighbouring ops
        wide = portable.accumulator_type(tensors[0])
        terms = [tensor.to(wide) * weight for tensor, weight in zip(tensors, weights, strict=True)]
        total = sum(terms[1:], terms[0]).to(tensors[0].dtype)
        return total if out is None else out.copy_(total)
    operands = tensors + [weight for weight in weights if isinstance(weight, Tensor)]
    if out is None:
        if _needs_grad(operands):
            return _WeightedSum.apply(*tensors, *weights)
        return _sum_into(torch.empty_like(tensors[0]), tensors, weights)
    _check_out(out, operands)
    if not is_dense(out):
        return out.copy_(_sum_into(torch.empty_like(out), tensors, weights))
    torch.autograd.graph.increment_version(out)  # a kernel's writes are invisible to autograd
    return _sum_into(out, tensors, weights)


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *terms: Any) -> Tensor:
        count = len(terms) // 2
        tensors, weights = terms[:count], terms[count:]
        ctx.numbers = [None if isinstance(weight, Tensor) else weight for weight in weights]
        # Each factor is kept only if the other one needs a gradient.
        partners = zip((*weights, *tensors), ctx.needs_input_grad, strict=True)
        ctx.save_for_backward(*(each if needed and isinstance(each, Tensor) else None for each, needed in partners))
        return _sum_into(torch.empty_like(tensors[0]), tensors, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, saved = len(ctx.numbers), ctx.saved_tensors
        weights = [number if kept is None else kept for number, kept in zip(ctx.numbers, saved[:count], strict=True)]
        tensor_grads = [
            weighted_sum([grad], [weight]) if needed else None
            for weight, needed in zip(weights, ctx.needs_input_grad[:count], strict=True)
        ]
        wide = portable.accumulator_type(grad)
        weight_grads = [None if tensor is None else (grad.to(wide) * tensor).sum() for tensor in saved[count:]]
        return *tensor_grads, *weight_grads


def _sum_into(out: Tensor, tensors: Sequence[Tensor], weights: Sequence[Weight]) -> Tensor:
    if out.dtype != torch.float64 and uses_kernels("weighted_sum", out.device):
        from halfstep.ops.kernels import weighted_sum as kernels

        kernels.sum_into(out, [ordered_like(tensor, out) for tensor in tensors], weights)
    else:
        portable.sum_into(out, tensors, weights)
    return out


def _needs_grad(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


def _check_alike(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.shape != first.shape or tensor.dtype != first.dtype or tensor.device != first.device:
        raise ValueError(f"{name} is {_describe(tensor)}, but tensors[0] is {_describe(first)}")


def _check_terms(tensors: Sequence[Tensor], weights: Sequence[Weight]) -> None:
    if not tensors or len(tensors) != len(weights):
        raise ValueError(f"need one weight for each of at least one tensor, but got {len(weights)} for {len(tensors)}")
    first = tensors[0]
    for index, (tensor, weight) in enumerate(zip(tensors, weights, strict=True)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            found = tensor.type() if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"tensors[{index}] must be a dense floating-point tensor, but is {found}")
        if index:
            _check_alike(f"tensors[{index}]", tensor, first)
        if isinstance(weight, Tensor):
            if weight.numel() != 1 or weight.device != first.device or weight.is_complex():
                raise ValueError(f"weights[{index}] must be one real on {first.device}, but is {_describe(weight)}")
        elif not isinstance(weight, float | Real):
            raise TypeError(f"weights[{index}] must be a number or a tensor, but is {type(weight).__name__}")


def _check_out(out: Tensor, operands: Sequence[Tensor]) -> None:
    first, *others = operands
    _check_alike("out", out, first)
    if _needs_grad([out, *operands]):
        raise RuntimeError("weighted_sum is not differentiable with `out`: leave it out, or use torch.no_grad()")
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)) and out.numel():
        raise ValueError("out is expanded, so its own elements overlap")
    is_first = out.data_ptr() == first.data_ptr() and same_order(out, first)
    if any(may_overlap(out, operand) for operand in (others if is_first else operands)):
        raise ValueError("out overlaps an input or a weight: it may be exactly tensors[0], or apart from them all")

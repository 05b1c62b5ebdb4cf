"""The max pool of a ResNet's stem, alone or with the BatchNorm and the ReLU before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.ops.batch_norm import Statistics, averaged, given_gradients, statistics
from halfstep.ops.reference import MaxPool
from halfstep.ops.runtime.backend import KERNEL_TYPES, uses_kernels
from halfstep.ops.runtime.memory_layout import channels_last, rows_of
from halfstep.ops.runtime.operands import Affine


class FusedMaxPool(MaxPool):
    """`nn.MaxPool2d(3, stride=2, padding=1)`, which keeps one byte for each output and nothing of its input.

    `MaxPool.forward` describes a call. With `fork=True`, the two outputs' gradients are added inside the backward
    kernel.
    """

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.ndim != 4 or 0 in x.shape[1:]:
            raise ValueError(f"expected an input of shape (N, C, H, W), not {tuple(x.shape)}")
        if x.dtype in KERNEL_TYPES and uses_kernels("norm", x.device):
            return _Pool.apply(x, torch.is_grad_enabled() and x.requires_grad)
        return super().compute(x)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, will_differentiate: bool) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import max_pool as kernels

        y, taps, _ = kernels.max_pool(x, None, 0.0, will_differentiate)
        ctx.size = x.shape[2:]
        ctx.save_for_backward(taps)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        from halfstep.ops.kernels import max_pool as kernels

        grad, other = given_gradients(grads, "FusedMaxPool", "nn.MaxPool2d")
        if grad is None:
            return None, None
        return kernels.max_pool_gradient(grad, other, *ctx.saved_tensors, *ctx.size), None


def norm_and_pool(norm: nn.BatchNorm2d, x: Tensor) -> tuple[Tensor, Tensor]:
    """`max_pool(relu(norm(x)))` in the kernels, once for each of two consumers. Only training has a gradient."""
    x = channels_last(x)
    constants = _Constants(statistics(norm, x), norm.eps, torch.is_grad_enabled())
    return _NormPool.apply(x, norm.weight, norm.bias, constants)


class _Constants(NamedTuple):
    """The arguments of _NormPool that get no gradient."""

    statistics: Statistics
    eps: float
    will_differentiate: bool


class _NormPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, constants: _Constants) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import max_pool as kernels

        mean, variance, all_rows = constants.statistics
        affine = Affine(mean, variance, weight, bias)
        y, taps, winners = kernels.max_pool(x, affine, constants.eps, constants.will_differentiate)
        ctx.eps = constants.eps
        ctx.save_for_backward(x, taps, winners, all_rows, *affine)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import batch_norm, max_pool

        grad, other = given_gradients(grads, "the fused stem", "ops.conv=reference")
        if grad is None:
            return None, None, None, None
        x, taps, winners, all_rows, *vectors = ctx.saved_tensors
        affine, is_forked = Affine(*vectors), other is not None
        partials, added = batch_norm.gradient_sums(grad, other, winners, None, affine, ctx.eps, True, is_forked, None)
        own = batch_norm.parameter_gradients(partials)
        sums, per_row = averaged(own, rows_of(x), all_rows)
        grad_x = max_pool.norm_pool_gradient(added if is_forked else grad, taps, x, sums, affine, ctx.eps, per_row)
        return grad_x, own.weight, own.bias, None

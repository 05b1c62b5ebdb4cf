"""The max pool of a ResNet's stem."""

from typing import Any

import torch
from torch import Tensor

from .backend import KERNEL_TYPES, uses_kernels
from .memory_layout import channels_last
from .reference import MaxPool


class FusedMaxPool(MaxPool):
    """`nn.MaxPool2d(3, stride=2, padding=1)`, which keeps one byte for each output and nothing of its input.

    With `fork=True` it returns its output twice. Give one to each consumer, and their gradients are added inside the
    backward kernel.
    """

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.ndim != 4 or 0 in x.shape[1:]:
            raise ValueError(f"expected an input of shape (N, C, H, W), not {tuple(x.shape)}")
        if x.dtype in KERNEL_TYPES and uses_kernels("norm", x.device):
            return _Pool.apply(channels_last(x), torch.is_grad_enabled() and x.requires_grad)
        return super().compute(x)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, will_differentiate: bool) -> tuple[Tensor, Tensor]:
        from .kernels import max_pool as kernels

        y, taps = kernels.max_pool(x, will_differentiate)
        ctx.size = x.shape[2:]
        ctx.save_for_backward(taps)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        from .kernels import max_pool as kernels

        if torch.is_grad_enabled():
            raise RuntimeError("FusedMaxPool has no second derivative: use nn.MaxPool2d with create_graph")
        given = [channels_last(grad) for grad in grads if grad is not None]
        if not given:
            return None, None
        other = given[1] if len(given) == 2 else None
        return kernels.max_pool_gradient(given[0], other, *ctx.saved_tensors, *ctx.size), None

"""BatchNorm, residual add and ReLU as one op."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .backend import KERNEL_TYPES, uses_kernels
from .memory_layout import channels_last
from .reference import BatchNormAct


class FusedBatchNormAct(BatchNormAct):
    """`relu(batch_norm(x) + residual)`, with nn.BatchNorm2d's parameters and buffers.

    With `fork=True` it returns its output twice. Give one to each consumer, and their gradients are added inside the
    backward kernel. With `sync=True`, training statistics are taken over all ranks.
    """

    def __init__(self, channels: int, *, relu: bool = True, sync: bool = False) -> None:
        super().__init__(channels, relu=relu)
        self.sync = sync

    def compute(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        self._check(x, residual)
        synced = self.sync and self.training and dist.is_initialized() and dist.get_world_size() > 1
        if x.dtype in KERNEL_TYPES and self.weight.dtype == torch.float32 and uses_kernels("norm", x.device):
            return self._with_kernels(x, residual, synced)
        if not synced:  # without Triton, nothing beats torch's own BatchNorm with the add and the ReLU done in place
            return super().compute(x, residual)
        wide = x.to(self.weight.dtype)
        variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
        mean, variance, _ = self._pool_over_ranks(mean, variance, _rows(x))
        scale = self.weight * (variance + self.eps).rsqrt()
        y = (wide - mean[:, None, None]) * scale[:, None, None] + self.bias[:, None, None]
        return self.add_and_activate(y.to(x.dtype), residual)

    def _with_kernels(self, x: Tensor, residual: Tensor | None, synced: bool) -> tuple[Tensor, Tensor]:
        from .kernels import batch_norm as kernels

        x, all_rows = channels_last(x), None
        if not self.training:
            mean, variance = self.running_mean, self.running_var
        elif synced:
            mean, variance = kernels.statistics(x.detach(), None, None, None, 0.0)
            mean, variance, all_rows = self._pool_over_ranks(mean, variance, _rows(x))
        else:
            running = (self.running_mean, self.running_var, self.num_batches_tracked)
            mean, variance = kernels.statistics(x.detach(), *running, self._momentum)
        residual = None if residual is None else channels_last(residual)
        settings = (self.eps, self.relu, self.training, torch.is_grad_enabled())
        return _Normalize.apply(x, residual, self.weight, self.bias, mean, variance, all_rows, settings)

    def _pool_over_ranks(self, mean: Tensor, variance: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, variance and row count over all ranks. Moves the running statistics."""
        wide = mean.double()  # in which the difference of squares below does not cancel
        sums = _SumOverRanks.apply(rows * torch.stack([wide, variance + wide * wide, torch.ones_like(wide)]))
        all_rows = sums[2].detach()
        wide = sums[0] / all_rows
        mean, variance = wide.to(mean.dtype), (sums[1] / all_rows - wide * wide).clamp(min=0).to(mean.dtype)
        with torch.no_grad():
            self.get_buffer("running_mean").lerp_(mean, self._momentum)
            self.get_buffer("running_var").lerp_(variance * (all_rows / (all_rows - 1)).to(mean.dtype), self._momentum)
            self.get_buffer("num_batches_tracked").add_(1)
        return mean, variance, all_rows.float()

    @property
    def _momentum(self) -> float:
        if self.momentum is None:
            raise ValueError("FusedBatchNormAct needs a momentum: a cumulative average would be a host read")
        return float(self.momentum)

    def _check(self, x: Tensor, residual: Tensor | None) -> None:
        if x.ndim != 4 or x.shape[1] != self.num_features:
            raise ValueError(f"expected an input of shape (N, {self.num_features}, H, W), not {tuple(x.shape)}")
        if x.device != self.weight.device:
            raise ValueError(f"the input is on {x.device}, but the layer is on {self.weight.device}")
        if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
            raise ValueError(
                f"the residual is {residual.dtype} of shape {tuple(residual.shape)} on {residual.device}, "
                f"but the input is {x.dtype} of shape {tuple(x.shape)} on {x.device}"
            )
        if self.training and not self.sync and _rows(x) < 2:
            raise ValueError(f"training needs more than one value a channel, but the input is {tuple(x.shape)}")


class _Normalize(torch.autograd.Function):
    """Takes the statistics as constants. In training, its backward formula allows for their dependence on `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        all_rows: Tensor | None,
        settings: tuple[float, bool, bool, bool],
    ) -> tuple[Tensor, Tensor]:
        from .kernels import batch_norm as kernels

        ctx.eps, ctx.relu, ctx.training, will_differentiate = settings
        ctx.has_residual = residual is not None
        with_gates = ctx.relu and ctx.has_residual and will_differentiate
        y, gates = kernels.normalize(x, residual, [mean, variance, weight, bias], ctx.eps, ctx.relu, with_gates)
        ctx.save_for_backward(x, gates if with_gates else None, all_rows, mean, variance, weight, bias)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        from .kernels import batch_norm as kernels

        if torch.is_grad_enabled():
            raise RuntimeError("FusedBatchNormAct has no second derivative: use nn.BatchNorm2d with create_graph")
        x, gates, all_rows, *affine = ctx.saved_tensors
        given = [channels_last(grad) for grad in grads if grad is not None]
        if not given:
            return (None,) * 8
        grad, other = given[0], given[1] if len(given) == 2 else None
        # Written out once, this is the residual's gradient, and the last kernel has one tensor to read instead of two.
        with_gated = other is not None or gates is not None
        grad_bias, grad_weight, gated = kernels.parameter_gradients(
            grad, other, x, gates, affine, ctx.eps, ctx.relu, with_gated
        )
        grad = gated if with_gated else grad
        sums, per_row = [grad_bias, grad_weight], 1 / _rows(x) if ctx.training else 0.0
        if all_rows is not None:
            sums, per_row = list(_SumOverRanks.apply(torch.stack(sums)) / all_rows), 1.0
        grad_x = kernels.input_gradient(grad, x, sums, affine, ctx.eps, per_row, ctx.relu and not with_gated)
        return grad_x, grad if ctx.has_residual else None, grad_weight, grad_bias, None, None, None, None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.view_as(total)  # under torch.compile, torch 2.11 drops the gradient of an output made in place

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[1]

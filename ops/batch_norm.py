"""BatchNorm, residual add and ReLU as one op."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.ops.reference import BatchNormAct
from halfstep.ops.runtime.backend import KERNEL_TYPES, uses_kernels
from halfstep.ops.runtime.memory_layout import channels_last, rows_of


class FusedBatchNormAct(BatchNormAct):
    """`relu(keep * batch_norm(x) + residual)`, with nn.BatchNorm2d's parameters and buffers.

    With `fork=True` it returns its output twice. Give one to each consumer, and their gradients are added inside the
    backward kernel. With `sync=True`, training statistics are taken over all ranks. `options` are nn.BatchNorm2d's.
    """

    def __init__(self, channels: int, *, relu: bool = True, sync: bool = False, **options: Any) -> None:
        super().__init__(channels, relu=relu, **options)
        self.sync = sync

    def compute(self, x: Tensor, residual: Tensor | None, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self._check(x, residual)
        keep = checked_keep(keep, x, residual)
        if suits_kernels(self, x):
            return normalize(self, x, residual, relu=self.relu, keep=keep)
        if not is_synced(self):  # without Triton, nothing beats torch's own BatchNorm with the add and ReLU in place
            return super().compute(x, residual, keep)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
        mean, variance, _ = pool_over_ranks(self, mean, variance, rows_of(x))
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = self.weight * scale
        y = (wide - mean[:, None, None]) * scale[:, None, None]
        if self.bias is not None:
            y = y + self.bias[:, None, None]
        return self.add_and_activate(y.to(x.dtype), residual, keep)

    def _check(self, x: Tensor, residual: Tensor | None) -> None:
        if x.ndim != 4 or x.shape[1] != self.num_features:
            raise ValueError(f"expected an input of shape (N, {self.num_features}, H, W), not {tuple(x.shape)}")
        if self.weight is not None and x.device != self.weight.device:
            raise ValueError(f"the input is on {x.device}, but the layer is on {self.weight.device}")
        if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
            raise ValueError(
                f"the residual is {residual.dtype} of shape {tuple(residual.shape)} on {residual.device}, "
                f"but the input is {x.dtype} of shape {tuple(x.shape)} on {x.device}"
            )
        if self.training and rows_of(x) < (1 if is_synced(self) else 2):  # other ranks supply the rest
            raise ValueError(f"training needs more than one value a channel, but the input is {tuple(x.shape)}")


def has_usual_settings(norm: Any) -> bool:
    """Whether it has a scale, a shift, and running statistics with a momentum, as the kernels expect."""
    tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
    return norm.track_running_stats and norm.momentum is not None and all(each is not None for each in tensors)


def suits_kernels(norm: Any, x: Tensor) -> bool:
    """Whether the norm kernels compute what this layer, as it is now set, should give for `x`."""
    if not (x.dtype in KERNEL_TYPES and x.numel() > 0 and uses_kernels("norm", x.device) and has_usual_settings(norm)):
        return False
    expected = (x.shape[1:2], torch.float32, x.device)
    return all((each.shape, each.dtype, each.device) == expected for each in (norm.weight, norm.running_mean))


def checked_keep(keep: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """Drop path's factors, in at least fp32. The kernels would read past the end of too few."""
    if keep is None:
        return None
    if residual is None or keep.requires_grad:
        raise ValueError("keep is for drop path: it needs a residual, and gets no gradient")
    if (keep.shape, keep.device) != (x.shape[:1], x.device):
        raise ValueError(f"keep needs shape ({len(x)},) on {x.device}, not {tuple(keep.shape)} on {keep.device}")
    return keep.to(torch.promote_types(x.dtype, torch.float32))


def normalize(
    norm: nn.BatchNorm2d,
    x: Tensor,
    residual: Tensor | None = None,
    moments: Tensor | None = None,
    *,
    relu: bool,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs the kernels, with the parameters and buffers of `norm`."""
    x = channels_last(x)  # once, for all the launches that read it
    settings = (norm.eps, relu, norm.training, torch.is_grad_enabled())
    return _Normalize.apply(x, residual, norm.weight, norm.bias, *statistics(norm, x, moments), keep, settings)


def statistics(norm: nn.BatchNorm2d, x: Tensor, moments: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The mean and variance to normalise with and, for a synced norm, the row count over all ranks."""
    from halfstep.ops.kernels import batch_norm as kernels

    if not norm.training:
        return norm.get_buffer("running_mean"), norm.get_buffer("running_var"), None
    mean, variance = kernels.statistics(x.detach(), *running_update(norm), moments)
    return pool_over_ranks(norm, mean, variance, rows_of(x)) if is_synced(norm) else (mean, variance, None)


def is_synced(norm: nn.BatchNorm2d) -> bool:
    wanted = getattr(norm, "sync", False) or isinstance(norm, nn.SyncBatchNorm)
    return wanted and norm.training and dist.is_initialized() and dist.get_world_size() > 1


def running_update(norm: Any) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
    """The buffers for a kernel to update, and the momentum. A synced norm's are updated by `pool_over_ranks`."""
    if is_synced(norm):
        return None, None, None, 0.0
    return norm.running_mean, norm.running_var, norm.num_batches_tracked, float(norm.momentum)


def pool_over_ranks(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and row count over all ranks. Updates the running statistics."""
    wide = mean.double()  # in fp32 the difference of squares below would cancel
    sums = _SumOverRanks.apply(rows * torch.stack([wide, variance + wide * wide, torch.ones_like(wide)]))
    all_rows = sums[2].detach()
    wide = sums[0] / all_rows
    mean, variance = wide.to(mean.dtype), (sums[1] / all_rows - wide * wide).clamp(min=0).to(mean.dtype)
    if norm.track_running_stats:
        _track(norm, mean.detach(), variance.detach() * (all_rows / (all_rows - 1)).to(mean.dtype))
    return mean, variance, all_rows.float()


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance)):
        if running is not None:
            momentum = 1 / norm.num_batches_tracked.to(running.dtype) if norm.momentum is None else norm.momentum
            running.lerp_(latest.to(running.dtype), momentum)


def averaged(sums: list[Tensor], rows: int, all_rows: Tensor | None) -> tuple[list[Tensor], float]:
    """The backward pass's sums, all-reduced for a synced norm, and the factor that turns them into means."""
    return (sums, 1 / rows) if all_rows is None else (list(_SumOverRanks.apply(torch.stack(sums)) / all_rows), 1.0)


def given_gradients(grads: tuple[Tensor | None, ...], op: str, instead: str) -> tuple[Tensor | None, Tensor | None]:
    """A forked output's two gradients, channels-last. A missing one is None, and comes second."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative: use {instead} with create_graph")
    first, second, *_ = (*(channels_last(grad) for grad in grads if grad is not None), None, None)
    return first, second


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
        keep: Tensor | None,
        settings: tuple[float, bool, bool, bool],
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import batch_norm as kernels

        ctx.eps, ctx.relu, ctx.training, will_differentiate = settings
        ctx.has_residual = residual is not None
        with_gates = ctx.relu and ctx.has_residual and will_differentiate
        y, gates = kernels.normalize(x, residual, [mean, variance, weight, bias], ctx.eps, ctx.relu, with_gates, keep)
        ctx.save_for_backward(x, gates if with_gates else None, all_rows, keep, mean, variance, weight, bias)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import batch_norm as kernels

        grad, other = given_gradients(grads, "FusedBatchNormAct", "nn.BatchNorm2d")
        if grad is None:
            return (None,) * 9
        x, gates, all_rows, keep, *affine = ctx.saved_tensors
        # Written out once, this is the residual's gradient, and the last kernel has one tensor to read instead of two.
        with_gated = other is not None or gates is not None
        grad_bias, grad_weight, gated = kernels.parameter_gradients(
            grad, other, x, gates, affine, ctx.eps, ctx.relu, with_gated, keep
        )
        grad = gated if with_gated else grad
        sums, per_row = averaged([grad_bias, grad_weight], rows_of(x), all_rows)
        per_row *= ctx.training  # in evaluation the statistics really are constants
        grad_x = kernels.input_gradient(grad, x, sums, affine, ctx.eps, per_row, ctx.relu and not with_gated, keep)
        return grad_x, grad if ctx.has_residual else None, grad_weight, grad_bias, *[None] * 5


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.view_as(total)  # under torch.compile, torch 2.11 drops the gradient of an output made in place

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)

"""BatchNorm, residual add and ReLU as one op."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.ops.portable import batch_norm as portable
from halfstep.ops.reference import BatchNormAct
from halfstep.ops.runtime.backend import KERNEL_TYPES, uses_kernels
from halfstep.ops.runtime.memory_layout import channels_last, rows_of
from halfstep.ops.runtime.operands import Affine, NormGradients, RunningStatistics


class FusedBatchNormAct(BatchNormAct):
    """`relu(drop_path * batch_norm(x) + residual)`, with nn.BatchNorm2d's parameters and buffers.

    `BatchNormAct.forward` describes a call. With `fork=True`, the two outputs' gradients are added inside the backward
    kernel.

    Args:
        channels: C, for inputs of shape (N, C, H, W).
        relu: Whether to apply the ReLU.
        sync: Whether training statistics are taken over all ranks.
        options: nn.BatchNorm2d's.
    """

    def __init__(self, channels: int, *, relu: bool = True, sync: bool = False, **options: Any) -> None:
        super().__init__(channels, relu=relu, **options)
        self.sync = sync

    def compute(self, x: Tensor, residual: Tensor | None, drop_path: Tensor | None) -> tuple[Tensor, Tensor]:
        self._check(x, residual)
        drop_path = checked_drop_path(drop_path, x, residual)
        if suits_kernels(self, x):
            return normalize(self, x, residual, relu=self.relu, drop_path=drop_path)
        if not is_synced(self):  # without Triton, nothing beats torch's own BatchNorm with the add and ReLU in place
            return super().compute(x, residual, drop_path)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
        mean, variance, _ = pool_over_ranks(self, mean, variance, rows_of(x))
        y = portable.normalize(wide, mean, variance, self.weight, self.bias, self.eps)
        return self.add_and_activate(y.to(x.dtype), residual, drop_path)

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


class Statistics(NamedTuple):
    """What a norm normalises with. Each is (C,)."""

    mean: Tensor
    variance: Tensor
    all_rows: Tensor | None  # in a synced norm, the number of pixels on all ranks together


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


def checked_drop_path(drop_path: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """Drop path's factors, in at least fp32. The kernels would read past the end of too few."""
    if drop_path is None:
        return None
    if residual is None or drop_path.requires_grad:
        raise ValueError("drop_path needs a residual, and gets no gradient")
    if (drop_path.shape, drop_path.device) != (x.shape[:1], x.device):
        found = f"{tuple(drop_path.shape)} on {drop_path.device}"
        raise ValueError(f"drop_path needs shape ({len(x)},) on {x.device}, not {found}")
    return drop_path.to(torch.promote_types(x.dtype, torch.float32))


def normalize(
    norm: nn.BatchNorm2d,
    x: Tensor,
    residual: Tensor | None = None,
    moments: Tensor | None = None,
    *,
    relu: bool,
    drop_path: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs the kernels, with the parameters and buffers of `norm`."""
    x = channels_last(x)  # once, for all the launches that read it
    with_relu_mask = relu and residual is not None and torch.is_grad_enabled()
    constants = _Constants(statistics(norm, x, moments), drop_path, norm.eps, relu, with_relu_mask, norm.training)
    return _Normalize.apply(x, residual, norm.weight, norm.bias, constants)


def statistics(norm: nn.BatchNorm2d, x: Tensor, moments: Tensor | None = None) -> Statistics:
    """The running statistics in evaluation. In training the batch's, which also update those."""
    from halfstep.ops.kernels import batch_norm as kernels

    if not norm.training:
        return Statistics(norm.get_buffer("running_mean"), norm.get_buffer("running_var"), None)
    mean, variance = kernels.statistics(x.detach(), *running_statistics(norm), moments)
    if is_synced(norm):
        return pool_over_ranks(norm, mean, variance, rows_of(x))
    return Statistics(mean, variance, None)


def is_synced(norm: nn.BatchNorm2d) -> bool:
    wanted = getattr(norm, "sync", False) or isinstance(norm, nn.SyncBatchNorm)
    return wanted and norm.training and dist.is_initialized() and dist.get_world_size() > 1


def running_statistics(norm: Any) -> RunningStatistics:
    """The buffers for a kernel to update. It gets none from a synced norm, whose `pool_over_ranks` updates them."""
    if is_synced(norm):
        return RunningStatistics(None, None, None, 0.0)
    return RunningStatistics(norm.running_mean, norm.running_var, norm.num_batches_tracked, float(norm.momentum))


def pool_over_ranks(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, rows: int) -> Statistics:
    """The mean, variance and row count over all ranks. Updates the running statistics."""
    wide = mean.double()  # in fp32 the difference of squares below would cancel
    sums = _SumOverRanks.apply(rows * torch.stack([wide, variance + wide * wide, torch.ones_like(wide)]))
    all_rows = sums[2].detach()
    wide = sums[0] / all_rows
    mean, variance = wide.to(mean.dtype), (sums[1] / all_rows - wide * wide).clamp(min=0).to(mean.dtype)
    if norm.track_running_stats:
        _track(norm, mean.detach(), variance.detach() * (all_rows / (all_rows - 1)).to(mean.dtype))
    return Statistics(mean, variance, all_rows.float())


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance)):
        if running is not None:
            momentum = 1 / norm.num_batches_tracked.to(running.dtype) if norm.momentum is None else norm.momentum
            running.lerp_(latest.to(running.dtype), momentum)


def averaged(sums: NormGradients, rows: int, all_rows: Tensor | None) -> tuple[NormGradients, float]:
    """The backward pass's sums, all-reduced for a synced norm, and the factor that turns them into means."""
    if all_rows is None:
        return sums, 1 / rows
    means = _SumOverRanks.apply(torch.stack([sums.bias, sums.weight])) / all_rows
    return NormGradients(means[0], means[1]), 1.0


def gradients(
    grad: Tensor,
    x: Tensor,
    partials: Tensor,
    affine: Affine,
    eps: float,
    all_rows: Tensor | None,
    *,
    relu: bool,
    drop_path: Tensor | None = None,
    training: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias, from the partial sums of the kernels' first pass."""
    from halfstep.ops.kernels import batch_norm as kernels

    if all_rows is None:
        per_row = 1 / rows_of(x) if training else 0.0  # in evaluation the statistics really are constants
        return kernels.input_gradient(grad, x, partials, affine, eps, per_row, relu, drop_path)
    own = kernels.parameter_gradients(partials)
    means, per_row = averaged(own, rows_of(x), all_rows)
    grad_x, _, _ = kernels.input_gradient(grad, x, torch.stack([*means])[None], affine, eps, per_row, relu, drop_path)
    return grad_x, own.weight, own.bias


def given_gradients(grads: tuple[Tensor | None, ...], op: str, instead: str) -> tuple[Tensor | None, Tensor | None]:
    """A forked output's two gradients, channels-last. A missing one is None, and comes second."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative: use {instead} with create_graph")
    given = [channels_last(grad) for grad in grads if grad is not None]
    first = given[0] if given else None
    second = given[1] if len(given) == 2 else None
    return first, second


class _Constants(NamedTuple):
    """The arguments of _Normalize that get no gradient."""

    statistics: Statistics
    drop_path: Tensor | None
    eps: float
    relu: bool
    with_relu_mask: bool
    training: bool


class _Normalize(torch.autograd.Function):
    """Takes the statistics as constants. In training, its backward formula allows for their dependence on `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, constants: _Constants
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import batch_norm as kernels

        ctx.eps, ctx.relu, ctx.training = constants.eps, constants.relu, constants.training
        ctx.has_residual = residual is not None
        mean, variance, all_rows = constants.statistics
        affine, drop_path = Affine(mean, variance, weight, bias), constants.drop_path
        y, relu_mask = kernels.normalize(x, residual, affine, ctx.eps, ctx.relu, constants.with_relu_mask, drop_path)
        ctx.save_for_backward(x, relu_mask if constants.with_relu_mask else None, all_rows, drop_path, *affine)
        ctx.set_materialize_grads(False)
        return y, y.view_as(y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import batch_norm as kernels

        grad, other = given_gradients(grads, "FusedBatchNormAct", "nn.BatchNorm2d")
        if grad is None:
            return None, None, None, None, None
        x, relu_mask, all_rows, drop_path, *vectors = ctx.saved_tensors
        affine = Affine(*vectors)
        # Written out once, this is the residual's gradient, and the last kernel has one tensor to read instead of two.
        with_masked = other is not None or relu_mask is not None
        partials, masked = kernels.gradient_sums(
            grad, other, x, relu_mask, affine, ctx.eps, ctx.relu, with_masked, drop_path
        )
        if with_masked:
            grad = masked
        needs_relu = ctx.relu and not with_masked
        grad_x, grad_weight, grad_bias = gradients(
            grad, x, partials, affine, ctx.eps, all_rows, relu=needs_relu, drop_path=drop_path, training=ctx.training
        )
        grad_residual = grad if ctx.has_residual else None
        return grad_x, grad_residual, grad_weight, grad_bias, None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.view_as(total)  # under torch.compile, torch 2.11 drops the gradient of an output made in place

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)

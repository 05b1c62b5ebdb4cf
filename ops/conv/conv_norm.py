"""A convolution with its BatchNorm as one op, in the three forms a bottleneck needs. See docs/ops.md#convolutions.

They work on the parameters and buffers of ordinary layers. In evaluation they have no gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.batch_norm import (
    averaged,
    checked_keep,
    given_gradients,
    is_synced,
    normalize,
    pool_over_ranks,
    running_update,
)
from halfstep.ops.portable import fold as portable_fold
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.memory_layout import adjacent_channels, channels_last, rows_of
from halfstep.ops.tiles import Tiles

HALF_TYPES = (torch.float16, torch.bfloat16)
# With fewer pixels some channels have almost no variance, which the folded formula loses to cancellation.
FEWEST_ROWS = 16
_NO_SECOND_DERIVATIVE = ("a folded convolution", "ops.conv=reference")


class ConvNorm(NamedTuple):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    weight: Tensor  # the convolution's, rounded to the type of the activations
    tiles: list[int]


class Handoff(NamedTuple):
    """A block's output that only the next block may consume.

    With `gates`, the ReLU's mask, that block also runs the ReLU's backward, which saves a pass over the gradient.
    """

    values: Tensor
    gates: Tensor | None = None
    twin: Tensor | None = None  # the second output of a layer that forks

    def fork(self) -> tuple[Tensor, Tensor]:
        """Two ordinary tensors, safe for any consumer."""
        if self.gates is not None:
            return _Gate.apply(self.values, self.gates)
        return self.values, self.values if self.twin is None else self.twin


def has_kernels(x: Tensor) -> bool:
    return x.dtype in HALF_TYPES and uses_kernels("conv", x.device)


def conv_norms(layers: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d, Tiles | None]], dtype: torch.dtype) -> list[ConvNorm]:
    """Casts all their weights to `dtype` in one launch."""
    weights = [conv.weight.detach() for conv, _, _ in layers]
    rounded = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    torch._foreach_copy_(rounded, weights)
    return [
        ConvNorm(conv, norm, channels_last(weight), list(tiles or ()))
        for (conv, norm, tiles), weight in zip(layers, rounded, strict=True)
    ]


def pointwise(layer: ConvNorm, x: Handoff, stride: int) -> tuple[Tensor, Tensor]:
    """`relu(norm(conv(x)))` for a 1×1 convolution, in the kernels, and every `stride`-th pixel of `x`.

    Those are for the shortcut. Their gradient comes back through this op, which is then the one consumer of `x`.
    """
    values = channels_last(x.values)
    if not layer.norm.training:
        return folded(layer, values, relu=True).values, every_nth_pixel(values, stride)
    z, moments, shortcut = _Pointwise.apply(values, layer.conv.weight, layer.weight, x.gates, stride, layer.tiles)
    return normalize(layer.norm, z, None, moments, relu=True)[0], shortcut


def every_nth_pixel(x: Tensor, stride: int) -> Tensor:
    return x if stride == 1 else x[:, :, ::stride, ::stride]


def grouped(layer: ConvNorm, x: Tensor) -> Tensor:
    """`relu(norm(conv(x)))` for a grouped 3×3 convolution, in the kernels."""
    from halfstep.ops.kernels import grouped as kernels

    x, stride, norm = channels_last(x), layer.conv.stride[0], layer.norm
    if not norm.training:
        return kernels.convolve(x, stride, layer.weight, _running_affine(norm), norm.eps, layer.tiles)[0]
    z, moments = _Grouped.apply(x, layer.conv.weight, layer.weight, stride, layer.tiles)
    return normalize(norm, z, None, moments, relu=True)[0]


def stock_convolution(layer: ConvNorm, x: Tensor) -> Tensor:
    """torch's convolution, on the weight that is already cast."""
    conv = layer.conv
    weight = _CastWeight.apply(conv.weight, layer.weight)
    return F.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)


def folded(
    layer: ConvNorm, x: Tensor, residual: Tensor | None = None, keep: Tensor | None = None, *, relu: bool
) -> Handoff:
    """`relu(keep * norm(conv(x)) + residual)` for a 1×1 convolution, whose own result is never stored.

    `keep` is drop path's factor for each image, which evaluation ignores.
    The convolution's stride is not applied: give it `every_nth_pixel`, which it reads in place.
    """
    form, norm = _form_for(x), layer.norm
    x = adjacent_channels(x)
    if not norm.training:
        y, _ = form.convolve(x, layer.weight, residual, _running_affine(norm), norm.eps, relu, False, layer.tiles)
        return Handoff(y)
    keep = checked_keep(keep, x, residual)
    mean, variance, *saved = form.statistics(x.detach(), layer.weight, layer.tiles, *running_update(norm))
    drift = all_rows = None
    if is_synced(norm):
        own_mean = mean
        mean, variance, all_rows = pool_over_ranks(norm, mean, variance, rows_of(x))
        drift = own_mean - mean
    with_gates = relu and torch.is_grad_enabled()
    leaves = (x, residual, layer.conv.weight, norm.weight, norm.bias)
    settings = (norm.eps, relu, with_gates, layer.tiles)
    y, gates = _Fold.apply(*leaves, layer.weight, mean, variance, *saved, drift, all_rows, keep, settings)
    return Handoff(y, gates if with_gates else None)


def _form_for(x: Tensor) -> Any:
    if not has_kernels(x):
        return portable_fold
    from halfstep.ops.kernels import fold

    return fold


def _running_affine(norm: nn.BatchNorm2d) -> list[Tensor]:
    return [norm.get_buffer("running_mean"), norm.get_buffer("running_var"), norm.weight.detach(), norm.bias.detach()]


def _as_filters(grad: Tensor, weight: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A weight's gradient, viewed with the channels-last `strides` that the weight had in forward. DDP expects them."""
    return grad.contiguous().as_strided(weight.shape, strides)


class _CastWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rounded: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        ctx.form = _form_for(values)
        ctx.save_for_backward(gates)
        ctx.set_materialize_grads(False)
        return values.view_as(values), values.view_as(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        grad, other = given_gradients(grads, *_NO_SECOND_DERIVATIVE)
        return None if grad is None else ctx.form.gate(grad, other, *ctx.saved_tensors), None


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _weight: Tensor, rounded: Tensor, gates: Tensor | None, stride: int, tiles: list[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        from halfstep.ops.kernels import pointwise as kernels

        z, moments = kernels.convolve(x, rounded, tiles)
        ctx.stride, ctx.tiles, ctx.weight_strides = stride, tiles, rounded.stride()
        ctx.save_for_backward(x, rounded, gates)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return z, moments, x[:, :, ::stride, ::stride]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _moments: object, shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import pointwise as kernels

        x, rounded, gates = ctx.saved_tensors
        grad_weight = _as_filters(kernels.weight_gradient(grad, x, ctx.tiles), rounded, ctx.weight_strides)
        grad_x = kernels.input_gradient(grad, rounded, shortcut, ctx.stride, gates, ctx.tiles)
        return grad_x, grad_weight, None, None, None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _weight: Tensor, rounded: Tensor, stride: int, tiles: list[int]
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import grouped as kernels

        z, moments = kernels.convolve(x, stride, rounded, [], 0.0, tiles)
        ctx.stride, ctx.tiles, ctx.weight_strides = stride, tiles, rounded.stride()
        ctx.save_for_backward(x, rounded)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return z, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _moments: object) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import grouped as kernels

        x, rounded = ctx.saved_tensors
        grad_x, grad_weight = kernels.gradients(grad, x, ctx.stride, rounded, ctx.tiles)
        return grad_x, _as_filters(grad_weight, rounded, ctx.weight_strides), None, None, None


class _Fold(torch.autograd.Function):
    """Takes the statistics as constants, and allows for them in backward, which expects the ReLU's mask applied."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        _weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
        rounded: Tensor,
        mean: Tensor,
        variance: Tensor,
        centre: Tensor,
        projected: Tensor,
        drift: Tensor | None,
        all_rows: Tensor | None,
        keep: Tensor | None,
        settings: tuple[float, bool, bool, list[int]],
    ) -> tuple[Tensor, Tensor]:
        ctx.eps, relu, with_gates, ctx.tiles = settings
        ctx.form, ctx.has_residual, affine = _form_for(x), residual is not None, [mean, variance, gamma, beta]
        y, gates = ctx.form.convolve(x, rounded, residual, affine, ctx.eps, relu, with_gates, ctx.tiles, keep)
        ctx.weight_strides = rounded.stride()
        ctx.save_for_backward(x, rounded, drift, all_rows, keep, projected, centre, gamma, variance)
        ctx.mark_non_differentiable(gates)
        ctx.set_materialize_grads(False)
        return y, gates

    @staticmethod
    def backward(ctx: Any, given: Tensor | None, _gates: object) -> tuple[Tensor | None, ...]:
        grad, _ = given_gradients((given,), *_NO_SECOND_DERIVATIVE)
        if grad is None:
            return (None,) * 14
        x, rounded, drift, all_rows, keep, projected, centre, gamma, variance = ctx.saved_tensors
        grad_beta, grad_gamma, *terms = ctx.form.gradient_sums(
            grad, x, rounded, centre, variance, drift, ctx.eps, ctx.tiles, keep
        )
        sums, per_row = averaged([grad_beta, grad_gamma], rows_of(x), all_rows)
        terms, synced = [*terms, projected, centre, gamma, variance], [] if drift is None else [grad_beta, drift]
        grad_x, grad_weight = ctx.form.gradients(
            grad, x, rounded, terms, sums, synced, ctx.eps, per_row, ctx.tiles, keep
        )
        grad_residual = grad if ctx.has_residual else None
        grad_weight = _as_filters(grad_weight, rounded, ctx.weight_strides)
        return grad_x, grad_residual, grad_weight, grad_gamma, grad_beta, *[None] * 9

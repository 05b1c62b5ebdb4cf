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
    checked_drop_path,
    given_gradients,
    is_synced,
    normalize,
    pool_over_ranks,
    running_statistics,
)
from halfstep.ops.portable import fold as portable_fold
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.memory_layout import adjacent_channels, channels_last, rows_of
from halfstep.ops.runtime.operands import Affine, FoldStatistics, FoldTerms, NormGradients, RankTerms
from halfstep.ops.tiles import Tiles

HALF_TYPES = (torch.float16, torch.bfloat16)
# With fewer pixels some channels have almost no variance, which the folded formula loses to cancellation.
FEWEST_ROWS = 16
_NO_SECOND_DERIVATIVE = ("a folded convolution", "ops.conv=reference")


class ConvNorm(NamedTuple):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    weight: Tensor  # the convolution's, rounded to the type of the activations
    tiles: Tiles | None  # None for a convolution that stays with torch


class BlockOutput(NamedTuple):
    """A block's output that only the next block may consume.

    With `relu_mask`, that block also runs the backward of this one's ReLU, which saves a pass over the gradient.
    """

    values: Tensor
    relu_mask: Tensor | None = None
    second: Tensor | None = None  # the second output of a layer that forks

    def fork(self) -> tuple[Tensor, Tensor]:
        """Two ordinary tensors, safe for any consumer."""
        if self.relu_mask is not None:
            return _ReluBackward.apply(self.values, self.relu_mask)
        if self.second is not None:
            return self.values, self.second
        return self.values, self.values


def has_kernels(x: Tensor) -> bool:
    return x.dtype in HALF_TYPES and uses_kernels("conv", x.device)


def conv_norms(layers: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d, Tiles | None]], dtype: torch.dtype) -> list[ConvNorm]:
    """Casts all their weights to `dtype` in one launch."""
    weights = [conv.weight.detach() for conv, _, _ in layers]
    rounded = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    torch._foreach_copy_(rounded, weights)
    return [
        ConvNorm(conv, norm, channels_last(weight), tiles)
        for (conv, norm, tiles), weight in zip(layers, rounded, strict=True)
    ]


def pointwise(layer: ConvNorm, x: BlockOutput, stride: int) -> tuple[Tensor, Tensor]:
    """`relu(norm(conv(x)))` for a 1×1 convolution, in the kernels.

    Args:
        layer: From I channels to O, both multiples of 16.
        x: The block's input, (N, I, H, W) in fp16 or bf16.
        stride: The shortcut's.

    Returns:
        The output, (N, O, H, W), and every `stride`-th pixel of `x`, for the shortcut. The gradient of those comes back
        through this op, which is then the one consumer of `x`.
    """
    values = channels_last(x.values)
    if not layer.norm.training:
        return folded(layer, values, relu=True).values, every_nth_pixel(values, stride)
    z, moments, shortcut = _Pointwise.apply(values, layer.conv.weight, layer.weight, x.relu_mask, stride, layer.tiles)
    return normalize(layer.norm, z, None, moments, relu=True)[0], shortcut


def every_nth_pixel(x: Tensor, stride: int) -> Tensor:
    return x if stride == 1 else x[:, :, ::stride, ::stride]


def grouped(layer: ConvNorm, x: Tensor) -> Tensor:
    """`relu(norm(conv(x)))` for a grouped 3×3 convolution, in the kernels.

    Args:
        layer: From C channels to C, with a stride of 1 or 2.
        x: (N, C, H, W), in fp16 or bf16.

    Returns:
        (N, C, H / stride, W / stride), rounded up.
    """
    from halfstep.ops.kernels import grouped as kernels

    x, stride, norm = channels_last(x), layer.conv.stride[0], layer.norm
    if not norm.training:
        assert layer.tiles is not None
        return kernels.convolve(x, stride, layer.weight, _running_affine(norm), norm.eps, layer.tiles)[0]
    z, moments = _Grouped.apply(x, layer.conv.weight, layer.weight, stride, layer.tiles)
    return normalize(norm, z, None, moments, relu=True)[0]


def stock_convolution(layer: ConvNorm, x: Tensor) -> Tensor:
    """torch's convolution, on the weight that is already cast."""
    conv = layer.conv
    weight = _CastWeight.apply(conv.weight, layer.weight)
    return F.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)


def folded(
    layer: ConvNorm, x: Tensor, residual: Tensor | None = None, drop_path: Tensor | None = None, *, relu: bool
) -> BlockOutput:
    """`relu(drop_path * norm(conv(x)) + residual)` for a 1×1 convolution, whose own result is never stored.

    Args:
        layer: From I channels to O, both multiples of 16. Its stride is not applied.
        x: (N, I, H, W). For a stride, give `every_nth_pixel`, which is read in place. The kernels take fp16 and bf16.
        residual: Like the output.
        drop_path: Float (N,), a factor for each image. It needs a residual, and evaluation ignores it.
        relu: Whether to apply the ReLU.

    Returns:
        The output, (N, O, H, W), with the ReLU's mask if backward will need it.
    """
    form, norm = _form_for(x), layer.norm
    x = adjacent_channels(x)
    if not norm.training:
        affine = _running_affine(norm)
        y, _ = form.convolve(x, layer.weight, residual, affine, norm.eps, relu, False, layer.tiles, None)
        return BlockOutput(y)
    drop_path = checked_drop_path(drop_path, x, residual)
    statistics = form.statistics(x.detach(), layer.weight, layer.tiles, *running_statistics(norm))
    drift = all_rows = None
    if is_synced(norm):
        mean, variance, all_rows = pool_over_ranks(norm, statistics.mean, statistics.variance, rows_of(x))
        drift = statistics.mean - mean
        statistics = FoldStatistics(mean, variance, statistics.centre, statistics.projected)
    with_relu_mask = relu and torch.is_grad_enabled()
    constants = _FoldConstants(
        layer.weight, statistics, drift, all_rows, drop_path, norm.eps, relu, with_relu_mask, layer.tiles
    )
    y, relu_mask = _Fold.apply(x, residual, layer.conv.weight, norm.weight, norm.bias, constants)
    return BlockOutput(y, relu_mask if with_relu_mask else None)


def _form_for(x: Tensor) -> Any:
    if not has_kernels(x):
        return portable_fold
    from halfstep.ops.kernels import fold

    return fold


def _running_affine(norm: nn.BatchNorm2d) -> Affine:
    mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    return Affine(mean, variance, norm.weight.detach(), norm.bias.detach())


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


class _ReluBackward(torch.autograd.Function):
    """Forks a folded block's output, and in backward applies its ReLU's mask, since no folded block will."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, relu_mask: Tensor) -> tuple[Tensor, Tensor]:
        ctx.form = _form_for(values)
        ctx.save_for_backward(relu_mask)
        ctx.set_materialize_grads(False)
        return values.view_as(values), values.view_as(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        grad, other = given_gradients(grads, *_NO_SECOND_DERIVATIVE)
        if grad is None:
            return None, None
        (relu_mask,) = ctx.saved_tensors
        return ctx.form.relu_backward(grad, other, relu_mask), None


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _weight: Tensor, rounded: Tensor, relu_mask: Tensor | None, stride: int, tiles: Tiles
    ) -> tuple[Tensor, Tensor, Tensor]:
        from halfstep.ops.kernels import pointwise as kernels

        z, moments = kernels.convolve(x, rounded, tiles)
        ctx.stride, ctx.tiles, ctx.weight_strides = stride, tiles, rounded.stride()
        ctx.save_for_backward(x, rounded, relu_mask)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return z, moments, x[:, :, ::stride, ::stride]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _moments: object, shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import pointwise as kernels

        x, rounded, relu_mask = ctx.saved_tensors
        grad_weight = _as_filters(kernels.weight_gradient(grad, x, ctx.tiles), rounded, ctx.weight_strides)
        grad_x = kernels.input_gradient(grad, rounded, shortcut, ctx.stride, relu_mask, ctx.tiles)
        return grad_x, grad_weight, None, None, None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _weight: Tensor, rounded: Tensor, stride: int, tiles: Tiles
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import grouped as kernels

        z, moments = kernels.convolve(x, stride, rounded, None, 0.0, tiles)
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


class _FoldConstants(NamedTuple):
    """The arguments of _Fold that get no gradient."""

    rounded: Tensor  # the weight, in the type of the activations
    statistics: FoldStatistics  # in a synced norm, with the mean and variance of all ranks
    drift: Tensor | None  # in a synced norm, this rank's mean less that one
    all_rows: Tensor | None  # in a synced norm, the number of pixels on all ranks together
    drop_path: Tensor | None
    eps: float
    relu: bool
    with_relu_mask: bool
    tiles: Tiles | None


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
        constants: _FoldConstants,
    ) -> tuple[Tensor, Tensor]:
        rounded, statistics, drop_path = constants.rounded, constants.statistics, constants.drop_path
        ctx.form, ctx.eps, ctx.tiles = _form_for(x), constants.eps, constants.tiles
        ctx.has_residual = residual is not None
        ctx.weight_strides = rounded.stride()
        affine = Affine(statistics.mean, statistics.variance, gamma, beta)
        y, relu_mask = ctx.form.convolve(
            x, rounded, residual, affine, ctx.eps, constants.relu, constants.with_relu_mask, ctx.tiles, drop_path
        )
        _, variance, centre, projected = statistics
        ctx.save_for_backward(
            x, rounded, constants.drift, constants.all_rows, drop_path, projected, centre, gamma, variance
        )
        ctx.mark_non_differentiable(relu_mask)
        ctx.set_materialize_grads(False)
        return y, relu_mask

    @staticmethod
    def backward(ctx: Any, given: Tensor | None, _relu_mask: object) -> tuple[Tensor | None, ...]:
        grad, _ = given_gradients((given,), *_NO_SECOND_DERIVATIVE)
        if grad is None:
            return None, None, None, None, None, None
        x, rounded, drift, all_rows, drop_path, projected, centre, gamma, variance = ctx.saved_tensors
        own = ctx.form.gradient_sums(grad, x, rounded, centre, variance, drift, ctx.eps, ctx.tiles, drop_path)
        sums, per_row = averaged(NormGradients(own.grad_beta, own.grad_gamma), rows_of(x), all_rows)
        terms = FoldTerms(own.moments, own.lengths, projected, centre, gamma, variance)
        synced = None if drift is None else RankTerms(own.grad_beta, drift)
        grad_x, grad_weight = ctx.form.gradients(
            grad, x, rounded, terms, sums, synced, ctx.eps, per_row, ctx.tiles, drop_path
        )
        grad_residual = grad if ctx.has_residual else None
        grad_weight = _as_filters(grad_weight, rounded, ctx.weight_strides)
        return grad_x, grad_residual, grad_weight, own.grad_gamma, own.grad_beta, None

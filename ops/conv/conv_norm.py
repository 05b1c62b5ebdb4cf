"""A convolution with its BatchNorm as one op. fold.py has a third form, and docs/design/kernels.md an overview.

They work on the parameters and buffers of ordinary layers. In evaluation they have no gradient.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.batch_norm import given_gradients, normalize
from halfstep.ops.portable import fold as portable_fold
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.memory_layout import channels_last
from halfstep.ops.runtime.operands import Affine
from halfstep.ops.tiles import TilesByKernel, Tiling, by_kernel

HALF_TYPES = (torch.float16, torch.bfloat16)
# With fewer pixels some channels have almost no variance, which the folded formula loses to cancellation.
FEWEST_ROWS = 16
NO_SECOND_DERIVATIVE = ("a folded convolution", "ops.conv=reference")


class ConvNorm(NamedTuple):
    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    weight: Tensor  # the convolution's, rounded to the type of the activations
    tiles: TilesByKernel | None  # None for a convolution that stays with torch

    @staticmethod
    def of(conv: nn.Conv2d, norm: nn.BatchNorm2d, weight: Tensor, tiling: Tiling | None) -> "ConvNorm":
        return ConvNorm(conv, norm, weight, None if tiling is None else by_kernel(tiling))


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


def rounded_weights(convs: Iterable[nn.Conv2d], dtype: torch.dtype) -> list[Tensor]:
    """Casts all their weights to `dtype` in one launch."""
    weights = [conv.weight.detach() for conv in convs]
    rounded = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    if weights:
        torch._foreach_copy_(rounded, weights)
    return [channels_last(weight) for weight in rounded]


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
    values, norm = channels_last(x.values), layer.norm
    if not norm.training:
        assert layer.tiles is not None
        affine, tiles = running_affine(norm), layer.tiles.forward
        y, _ = fold_form_for(values).convolve(values, layer.weight, None, affine, norm.eps, True, False, tiles, None)
        return y, every_nth_pixel(values, stride)
    z, moments, shortcut = _Pointwise.apply(values, layer.conv.weight, layer.weight, x.relu_mask, stride, layer.tiles)
    return normalize(norm, z, None, moments, relu=True)[0], shortcut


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

    norm = layer.norm
    if not norm.training:
        assert layer.tiles is not None
        stride, tiles = layer.conv.stride[0], layer.tiles.forward
        return kernels.convolve(x, stride, layer.weight, running_affine(norm), norm.eps, tiles)[0]
    z, moments = grouped_convolution(layer, x)
    return normalize(norm, z, None, moments, relu=True)[0]


def grouped_convolution(layer: ConvNorm, x: Tensor) -> tuple[Tensor, Tensor]:
    """The convolution of `grouped` alone, and its result's moments."""
    return _Grouped.apply(channels_last(x), layer.conv.weight, layer.weight, layer.conv.stride[0], layer.tiles)


def stock_convolution(layer: ConvNorm, x: Tensor) -> Tensor:
    """torch's convolution, on the weight that is already cast."""
    conv = layer.conv
    weight = _CastWeight.apply(conv.weight, layer.weight)
    return F.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)


def fold_form_for(x: Tensor) -> Any:
    if not has_kernels(x):
        return portable_fold
    from halfstep.ops.kernels import fold

    return fold


def running_affine(norm: nn.BatchNorm2d) -> Affine:
    mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    return Affine(mean, variance, norm.weight.detach(), norm.bias.detach())


def as_filters(grad: Tensor, weight: Tensor, strides: tuple[int, ...]) -> Tensor:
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
        ctx.form = fold_form_for(values)
        ctx.save_for_backward(relu_mask)
        ctx.set_materialize_grads(False)
        return values.view_as(values), values.view_as(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        grad, other = given_gradients(grads, *NO_SECOND_DERIVATIVE)
        if grad is None:
            return None, None
        (relu_mask,) = ctx.saved_tensors
        return ctx.form.relu_backward(grad, other, relu_mask), None


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        _weight: Tensor,
        rounded: Tensor,
        relu_mask: Tensor | None,
        stride: int,
        tiles: TilesByKernel,
    ) -> tuple[Tensor, Tensor, Tensor]:
        from halfstep.ops.kernels import pointwise as kernels

        z, moments = kernels.convolve(x, rounded, tiles.forward)
        ctx.stride, ctx.tiles, ctx.weight_strides = stride, tiles, rounded.stride()
        ctx.save_for_backward(x, rounded, relu_mask)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return z, moments, x[:, :, ::stride, ::stride]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _moments: object, shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import pointwise as kernels

        x, rounded, relu_mask = ctx.saved_tensors
        grad_weight = kernels.weight_gradient(grad, x, ctx.tiles.weight_gradient)
        grad_x = kernels.input_gradient(grad, rounded, shortcut, ctx.stride, relu_mask, ctx.tiles.input_gradient)
        return grad_x, as_filters(grad_weight, rounded, ctx.weight_strides), None, None, None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _weight: Tensor, rounded: Tensor, stride: int, tiles: TilesByKernel
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import grouped as kernels

        z, moments = kernels.convolve(x, stride, rounded, None, 0.0, tiles.forward)
        ctx.stride, ctx.tiles, ctx.weight_strides = stride, tiles, rounded.stride()
        ctx.save_for_backward(x, rounded)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return z, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _moments: object) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import grouped as kernels

        x, rounded = ctx.saved_tensors
        height, width = x.shape[2:]
        grad_x = kernels.input_gradient(grad, height, width, ctx.stride, rounded, ctx.tiles.input_gradient)
        grad_weight = kernels.weight_gradient(grad, x, ctx.stride, rounded.shape[1], ctx.tiles.weight_gradient)
        return grad_x, as_filters(grad_weight, rounded, ctx.weight_strides), None, None, None

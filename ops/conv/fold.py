"""A 1×1 convolution with its BatchNorm folded in, so that its own result is never stored.

See docs/design/kernels.md#the-algebra.

It can also take over work from either side: the backward sums of the norm before it, and the next block's conv1.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.ops import batch_norm
from halfstep.ops.batch_norm import Statistics, averaged, checked_drop_path, given_gradients
from halfstep.ops.conv.conv_norm import (
    NO_SECOND_DERIVATIVE,
    BlockOutput,
    ConvNorm,
    as_filters,
    fold_form_for,
    running_affine,
)
from halfstep.ops.runtime.memory_layout import adjacent_channels, channels_last, rows_of
from halfstep.ops.runtime.operands import Affine, FoldStatistics, FoldTerms, NormGradients, NormInput, RankTerms
from halfstep.ops.tiles import TilesByKernel, Tiling, by_kernel


class Normalized(NamedTuple):
    """`relu(norm(source))`, which only a folded convolution may read. That runs the norm's backward with its own."""

    values: Tensor  # outside autograd
    source: Tensor
    norm: nn.BatchNorm2d
    statistics: Statistics


def normalize_for_fold(norm: nn.BatchNorm2d, source: Tensor, moments: Tensor | None = None) -> Normalized:
    """In the kernels, and in training. `moments` is as for `batch_norm.normalize`."""
    from halfstep.ops.kernels import batch_norm as kernels

    source = channels_last(source)
    statistics = batch_norm.statistics(norm, source, moments)
    affine = Affine(statistics.mean, statistics.variance, norm.weight.detach(), norm.bias.detach())
    values, _ = kernels.normalize(source.detach(), None, affine, norm.eps, True, False, None)
    return Normalized(values, source, norm, statistics)


class OpenBlock(NamedTuple):
    """A block in training that has run up to its folded conv3. `junction` can run that with the next block's conv1."""

    residual: Tensor  # first, as in a BlockOutput: a tensor of the output's shape and type
    layer: ConvNorm
    x: Tensor | Normalized
    drop_path: Tensor | None

    def close(self) -> BlockOutput:
        return folded(self.layer, self.x, self.residual, self.drop_path, relu=True)


def folded(
    layer: ConvNorm,
    x: Tensor | Normalized,
    residual: Tensor | None = None,
    drop_path: Tensor | None = None,
    *,
    relu: bool,
) -> BlockOutput:
    """`relu(drop_path * norm(conv(x)) + residual)`.

    Args:
        layer: From I channels to O, both multiples of 16. Its stride is not applied.
        x: (N, I, H, W). For a stride, give `every_nth_pixel`, which is read in place. The kernels take fp16 and bf16.
        residual: Like the output.
        drop_path: Float (N,), a factor for each image. It needs a residual, and evaluation ignores it.
        relu: Whether to apply the ReLU.

    Returns:
        The output, (N, O, H, W), with the ReLU's mask if backward will need it.
    """
    assert layer.tiles is not None
    norm = layer.norm
    if not norm.training:
        assert isinstance(x, Tensor)
        affine, tiles = running_affine(norm), layer.tiles.forward
        y, _ = fold_form_for(x).convolve(x, layer.weight, residual, affine, norm.eps, relu, False, tiles, None)
        return BlockOutput(y)
    inputs, constants = _prepare(layer, x, residual, drop_path, layer.tiles)
    with_relu_mask = relu and torch.is_grad_enabled()
    y, relu_mask = _Fold.apply(*inputs, constants, relu, with_relu_mask)
    return BlockOutput(y, relu_mask if with_relu_mask else None)


def junction(block: OpenBlock, layer: ConvNorm, stride: int, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """`pointwise(layer, block.close(), stride)`, with a single pass over the block's output each way.

    Args:
        block: Its conv3 has at most `WIDEST_JUNCTION` inputs.
        layer: The next block's conv1, in training, with at most as many outputs.
        stride: The next block's shortcut's.
        tiling: For all the kernels of both layers.

    Returns:
        As `pointwise` does.
    """
    inputs, constants = _prepare(block.layer, block.x, block.residual, block.drop_path, by_kernel(tiling))
    z, moments, shortcut = _Junction.apply(*inputs, layer.conv.weight, constants, layer.weight, stride)
    return batch_norm.normalize(layer.norm, z, None, moments, relu=True)[0], shortcut


class _Inputs(NamedTuple):
    """The arguments that get a gradient, or those gradients."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor
    gamma: Tensor
    beta: Tensor
    source: Tensor | None  # these three are those of a Normalized `x`
    source_gamma: Tensor | None
    source_beta: Tensor | None


class _Constants(NamedTuple):
    """The arguments that get none."""

    rounded: Tensor  # the weight, in the type of the activations
    statistics: FoldStatistics  # in a synced norm, with the mean and variance of all ranks
    drift: Tensor | None  # in a synced norm, this rank's mean less that one
    all_rows: Tensor | None  # in a synced norm, the number of pixels on all ranks together
    drop_path: Tensor | None
    eps: float
    tiles: TilesByKernel
    source_statistics: Statistics | None
    source_eps: float


def _prepare(
    layer: ConvNorm, x: Tensor | Normalized, residual: Tensor | None, drop_path: Tensor | None, tiles: TilesByKernel
) -> tuple[_Inputs, _Constants]:
    """Takes the batch's statistics, which also updates the running ones."""
    norm, before = layer.norm, x if isinstance(x, Normalized) else None
    values = x.values if isinstance(x, Normalized) else adjacent_channels(x)
    drop_path = checked_drop_path(drop_path, values, residual)
    running = batch_norm.running_statistics(norm)
    statistics = fold_form_for(values).statistics(values.detach(), layer.weight, tiles.statistics, *running)
    drift = all_rows = None
    if batch_norm.is_synced(norm):
        mean, variance, all_rows = batch_norm.pool_over_ranks(
            norm, statistics.mean, statistics.variance, rows_of(values)
        )
        drift = statistics.mean - mean
        statistics = FoldStatistics(mean, variance, statistics.centre, statistics.projected)
    source = (before.source, before.norm.weight, before.norm.bias) if before else (None, None, None)
    source_constants = (before.statistics, before.norm.eps) if before else (None, 0.0)
    return (
        _Inputs(values, residual, layer.conv.weight, norm.weight, norm.bias, *source),
        _Constants(layer.weight, statistics, drift, all_rows, drop_path, norm.eps, tiles, *source_constants),
    )


class _Saved(NamedTuple):
    """What both functions keep for backward."""

    x: Tensor
    rounded: Tensor
    gamma: Tensor
    variance: Tensor
    centre: Tensor
    projected: Tensor
    drift: Tensor | None
    all_rows: Tensor | None
    drop_path: Tensor | None
    source: Any  # this and the rest are None unless `x` is Normalized
    source_gamma: Any
    source_beta: Any
    source_mean: Any
    source_variance: Any
    source_rows: Tensor | None


def _save(ctx: Any, inputs: _Inputs, constants: _Constants, *more: Tensor) -> None:
    _, variance, centre, projected = constants.statistics
    ctx.form, ctx.tiles, ctx.has_residual = fold_form_for(inputs.x), constants.tiles, inputs.residual is not None
    ctx.eps, ctx.source_eps, ctx.weight_strides = constants.eps, constants.source_eps, constants.rounded.stride()
    saved = _Saved(
        inputs.x, constants.rounded, inputs.gamma, variance, centre, projected,
        constants.drift, constants.all_rows, constants.drop_path,
        inputs.source, inputs.source_gamma, inputs.source_beta, *(constants.source_statistics or (None, None, None)),
    )  # fmt: skip
    ctx.save_for_backward(*more, *saved)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, saved: _Saved, grad: Tensor, products: Tensor, sums: Tensor) -> _Inputs:
    """The rest of backward, from the gradient of the ReLU's input and the results of the first pass over it."""
    x, rounded, drift = saved.x, saved.rounded, saved.drift
    own = ctx.form.gradient_sums(products, sums, rounded, saved.centre, saved.variance, drift, ctx.eps)
    pooled, per_row = averaged(NormGradients(own.grad_beta, own.grad_gamma), rows_of(x), saved.all_rows)
    terms = FoldTerms(own.moments, own.lengths, saved.projected, saved.centre, saved.gamma, saved.variance)
    synced = None if drift is None else RankTerms(own.grad_beta, drift)
    affine = Affine(saved.source_mean, saved.source_variance, saved.source_gamma, saved.source_beta)
    before = None if saved.source is None else NormInput(saved.source, *affine, ctx.source_eps)
    grad_x, grad_weight, source_sums = ctx.form.gradients(
        grad, x, rounded, terms, pooled, synced, before, ctx.eps, per_row, ctx.tiles.input_gradient, saved.drop_path
    )
    of_source: tuple[Tensor | None, ...] = (None, None, None)
    if before is not None:
        of_source = batch_norm.gradients(
            grad_x, before.x, source_sums, affine, before.eps, saved.source_rows, relu=True
        )
    grad_weight = as_filters(grad_weight, rounded, ctx.weight_strides)
    return _Inputs(grad_x, grad if ctx.has_residual else None, grad_weight, own.grad_gamma, own.grad_beta, *of_source)


class _Fold(torch.autograd.Function):
    """Takes the statistics as constants, and allows for them in backward, which expects the ReLU's mask applied."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, constants, relu, with_relu_mask = arguments
        inputs = _Inputs(*tensors)
        _save(ctx, inputs, constants)
        affine = Affine(constants.statistics.mean, constants.statistics.variance, inputs.gamma, inputs.beta)
        y, relu_mask = ctx.form.convolve(
            inputs.x, constants.rounded, inputs.residual, affine, ctx.eps, relu, with_relu_mask,
            ctx.tiles.forward, constants.drop_path,
        )  # fmt: skip
        ctx.mark_non_differentiable(relu_mask)
        return y, relu_mask

    @staticmethod
    def backward(ctx: Any, given: Tensor | None, _relu_mask: object) -> tuple[Tensor | None, ...]:
        grad, _ = given_gradients((given,), *NO_SECOND_DERIVATIVE)
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = _Saved(*ctx.saved_tensors)
        tiles = ctx.tiles.weight_gradient
        products, sums = ctx.form.gradient_products(grad, saved.x, saved.centre, tiles, saved.drop_path)
        return *_gradients(ctx, saved, grad, products, sums), None, None, None


class _Junction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        from halfstep.ops.kernels import junction as kernels

        *tensors, _next_weight, constants, next_rounded, stride = arguments
        inputs = _Inputs(*tensors)
        affine = Affine(constants.statistics.mean, constants.statistics.variance, inputs.gamma, inputs.beta)
        y, z, moments = kernels.convolve(
            inputs.x, constants.rounded, tensors[1], affine, constants.eps, next_rounded,
            constants.tiles.forward, constants.drop_path,
        )  # fmt: skip
        _save(ctx, inputs, constants, y, next_rounded)
        ctx.stride, ctx.next_strides = stride, next_rounded.stride()
        ctx.mark_non_differentiable(moments)
        return z, moments, y[:, :, ::stride, ::stride]

    @staticmethod
    def backward(ctx: Any, grad_z: Tensor, _moments: object, shortcut_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import junction as kernels

        y, next_rounded, *rest = ctx.saved_tensors
        saved = _Saved(*rest)
        grad, grad_next_weight, products, sums = kernels.gradients(
            grad_z, shortcut_grad, ctx.stride, saved.x, y, next_rounded, ctx.tiles.weight_gradient, saved.drop_path
        )
        grad_next_weight = as_filters(grad_next_weight, next_rounded, ctx.next_strides)
        return *_gradients(ctx, saved, grad, products, sums), grad_next_weight, None, None, None

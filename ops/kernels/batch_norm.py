# mypy: allow-untyped-defs
"""BatchNorm, residual add and ReLU on channels-last tensors, which are matrices of (pixels, channels).

Each direction reads the activations twice: once to reduce over the pixels, and once to write the result. A program
owns a strip of channels over a span of rows, and walks down it a tile at a time. It leaves its partial sums in memory,
and the next kernel adds them up in a fixed order, so the results are the same at every run.

Backward needs the ReLU's mask. Without a residual it recomputes that from the input, which it reads anyway. With one,
forward saves it as a bit for each element.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.matmul import column_sums, drop_path_arguments, floats, load_drop_path, split_rows
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.runtime.operands import Affine, NormGradients
from halfstep.ops.tiles import multiprocessors

# 64 channels of fp16 are one cache line, and each thread moves 16 bytes at a time. See rows.py for `maxnreg`.
TILE = {"ROWS": 64, "CHANNELS": 64, "num_warps": 8, "maxnreg": 128}
UNALIGNED_TILE = TILE | {"ROWS": 16}  # for channel counts that force an address for every element
TOTALS_TILE = {"SPANS": 128, "CHANNELS": 8, "num_warps": 4, "maxnreg": 128}
INTERPRETED_AS_ON_A_GPU = 128  # with more rows or channels than this, the interpreter gets larger tiles
PROGRAMS = 2  # for each multiprocessor: as many as it holds at once, so that a launch is one wave


@triton.jit
def _strip(rows, channels, span, CHANNELS: tl.constexpr):
    """This program's channels, its first row, and how many rows it has."""
    first_row = tl.program_id(1).to(tl.int64) * span
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, first_row, tl.minimum(rows - first_row, span).to(tl.int32)


@triton.jit
def _tile(channel, channels, first_row, count, done, ROWS: tl.constexpr):
    """The offsets of the tile `done` rows down the strip, and which of its elements exist."""
    row = tl.arange(0, ROWS)[:, None]
    offsets = (first_row + done) * channels + (row * channels + channel[None, :])
    return offsets, (done + row < count) & (channel[None, :] < channels)


@triton.jit
def _from_the_end(passed, count, ROWS: tl.constexpr):
    """A second pass starts with the tiles that the first one read last, which are still in L2."""
    return (count - 1) // ROWS * ROWS - passed


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def per_channel(pointer, channel, channels):
    return _load(pointer + channel, channel < channels)[None, :]


@triton.jit
def load_affine(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, channels, eps):
    """The mean, scale and bias of `(x - mean) * scale + bias`, and the inverse of the standard deviation."""
    mean, bias = per_channel(mean_ptr, channel, channels), per_channel(bias_ptr, channel, channels)
    # Good to an ulp or two. An exact division is a call, and ptxas serialises any products around a call.
    inverse_std = tl.rsqrt(per_channel(variance_ptr, channel, channels) + eps)
    return mean, per_channel(weight_ptr, channel, channels) * inverse_std, bias, inverse_std


@triton.jit
def _mask_bytes(relu_mask_ptr, rows, first_row, count, done, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """Where a tile's ReLU bits are. They are stored strip by strip, so that a tile's are one run of memory."""
    row = tl.arange(0, ROWS)[:, None]
    first = (tl.program_id(0).to(tl.int64) * rows + first_row + done) * (CHANNELS // 8)
    return relu_mask_ptr + first + (row * (CHANNELS // 8) + tl.arange(0, CHANNELS // 8)[None, :]), done + row < count


@triton.jit
def _drop_path_factors(drop_path_ptr, pixels, rows, first_row, done, ROWS: tl.constexpr):
    row = (first_row + done).to(rows.dtype) + tl.arange(0, ROWS)[:, None]  # a 64-bit division is slow
    return load_drop_path(drop_path_ptr, pixels, row, rows)


@triton.jit
def is_closed(z, dtype: tl.constexpr):
    """Whether the ReLU gives 0. Tests the rounded value, as a separate ReLU would. False for NaN, which propagates."""
    return z.to(dtype).to(tl.float32) <= 0


@triton.jit
def store_partials(partials_ptr, span, channel, channels, values, KINDS: tl.constexpr):
    """Into that span's place in a (spans, KINDS, channels) tensor."""
    partials_ptr += span * KINDS * channels + channel
    for kind in tl.static_range(KINDS):
        tl.store(partials_ptr + kind * channels, values[kind], mask=channel < channels)


@triton.jit
def _load_partials(partials_ptr, channel, channels, index, spans, KIND: tl.constexpr, KINDS: tl.constexpr):
    pointers = partials_ptr + (index * KINDS + KIND) * channels + channel[None, :]
    return _load(pointers, (index < spans) & (channel[None, :] < channels))


@triton.jit(do_not_specialize=["rows", "span"])
def moments_kernel(
    x_ptr, partials_ptr, rows, channels, span,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """Each span's mean, its sum of squares about that mean, and its length."""
    channel, first_row, count = _strip(rows, channels, span, CHANNELS)
    # Subtracting an estimate of the mean avoids cancellation when the mean is large against the spread.
    offsets, inside = _tile(channel, channels, first_row, count, 0, ROWS)
    guess = tl.sum(_load(x_ptr + offsets, inside), 0) / tl.minimum(count, ROWS)
    sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    squares = tl.zeros([ROWS, CHANNELS], tl.float32)
    for done in tl.range(0, count, ROWS, num_stages=STAGES):
        offsets, inside = _tile(channel, channels, first_row, count, done, ROWS)
        centred = tl.where(inside, _load(x_ptr + offsets, inside) - guess[None, :], 0.0)
        sums += centred
        squares += centred * centred
    total = column_sums(sums)
    error = total / count
    moments = (guess + error, column_sums(squares) - total * error, count)
    store_partials(partials_ptr, tl.program_id(1), channel, channels, moments, 3)


@triton.jit(do_not_specialize=["rows", "spans"])
def statistics_kernel(
    partials_ptr, mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
    rows, channels, spans, momentum,
    SPANS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """Merges the spans' moments, in fp64 where that cannot cancel either, and updates the running statistics."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    sums = tl.zeros([SPANS, CHANNELS], tl.float64)
    squares = tl.zeros([SPANS, CHANNELS], tl.float64)
    for done in range(0, spans, SPANS):
        index = done + tl.arange(0, SPANS)[:, None]
        span_mean = _load_partials(partials_ptr, channel, channels, index, spans, 0, 3).to(tl.float64)
        weighted = span_mean * _load_partials(partials_ptr, channel, channels, index, spans, 2, 3)
        sums += weighted
        squares += _load_partials(partials_ptr, channel, channels, index, spans, 1, 3) + weighted * span_mean
    count = rows.to(tl.float64)
    mean = tl.sum(sums, 0) / count
    variance = tl.sum(squares, 0) / count - mean * mean
    store_statistics(
        mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
        channel, channels, mean, variance, count, momentum,
    )  # fmt: skip


@triton.jit
def store_statistics(
    mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
    channel, channels, mean, variance, count, momentum,
):  # fmt: skip
    variance = tl.where(variance < 0, 0.0, variance)  # tl.maximum would hide a NaN
    inside = channel < channels
    tl.store(mean_ptr + channel, mean.to(tl.float32), mask=inside)
    tl.store(variance_ptr + channel, variance.to(tl.float32), mask=inside)
    if running_mean_ptr is not None:
        _update_running(running_mean_ptr + channel, mean, momentum, inside)
        _update_running(running_variance_ptr + channel, variance * count / (count - 1), momentum, inside)
    if batches_ptr is not None:  # noqa: SIM102 (the outer test is settled at compile time)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches_ptr, 1, sem="relaxed")


@triton.jit
def _update_running(pointers, value, momentum, inside):
    old = tl.load(pointers, mask=inside, other=0.0)
    tl.debug_barrier()  # several warps hold each channel, and all must have read it before one writes
    tl.store(pointers, old + momentum * (value.to(tl.float32) - old), mask=inside)


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def normalize_kernel(
    x_ptr, residual_ptr, y_ptr, relu_mask_ptr,
    mean_ptr, variance_ptr, weight_ptr, bias_ptr, rows, channels, span, eps, drop_path_ptr, pixels,
    RELU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    channel, first_row, count = _strip(rows, channels, span, CHANNELS)
    mean, scale, bias, _ = load_affine(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, channels, eps)
    for passed in tl.range(0, count, ROWS, num_stages=STAGES):
        done = _from_the_end(passed, count, ROWS)
        offsets, inside = _tile(channel, channels, first_row, count, done, ROWS)
        z = tl.fma(_load(x_ptr + offsets, inside) - mean, scale, bias)  # backward must round just like this
        if drop_path_ptr is not None:
            z *= _drop_path_factors(drop_path_ptr, pixels, rows, first_row, done, ROWS)
        if residual_ptr is not None:
            z += _load(residual_ptr + offsets, inside)
        if RELU:
            closed = is_closed(z, y_ptr.dtype.element_ty)
            z = tl.where(closed, 0.0, z)
            if relu_mask_ptr is not None:
                bits = tl.reshape(closed.to(tl.int32), [ROWS, CHANNELS // 8, 8]) << tl.arange(0, 8)[None, None, :]
                pointers, exist = _mask_bytes(relu_mask_ptr, rows, first_row, count, done, ROWS, CHANNELS)
                tl.store(pointers, tl.sum(bits, 2).to(tl.uint8), mask=exist)
        tl.store(y_ptr + offsets, z, mask=inside)


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def gradient_sums_kernel(
    grad_ptr, other_grad_ptr, x_ptr, relu_mask_ptr, masked_ptr, partials_ptr,
    mean_ptr, variance_ptr, weight_ptr, bias_ptr, rows, channels, span, eps, drop_path_ptr, pixels,
    RELU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds the two gradients of a forked output, passes them back through the ReLU, and sums them over each span."""
    channel, first_row, count = _strip(rows, channels, span, CHANNELS)
    mean, scale, bias, inverse_std = load_affine(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, channels, eps)
    sums = tl.zeros([ROWS, CHANNELS], tl.float32)
    products = tl.zeros([ROWS, CHANNELS], tl.float32)
    for done in tl.range(0, count, ROWS, num_stages=STAGES):
        offsets, inside = _tile(channel, channels, first_row, count, done, ROWS)
        grad, centred = _load(grad_ptr + offsets, inside), _load(x_ptr + offsets, inside) - mean
        if other_grad_ptr is not None:  # rounded, so that these are the sums of what the next kernel reads
            grad = (grad + _load(other_grad_ptr + offsets, inside)).to(x_ptr.dtype.element_ty).to(tl.float32)
        if relu_mask_ptr is not None:
            pointers, exist = _mask_bytes(relu_mask_ptr, rows, first_row, count, done, ROWS, CHANNELS)
            bits = tl.load(pointers, mask=exist, other=0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
            grad = tl.where(tl.reshape(bits & 1, [ROWS, CHANNELS]) != 0, 0.0, grad)
        elif RELU:
            grad = tl.where(is_closed(tl.fma(centred, scale, bias), x_ptr.dtype.element_ty), 0.0, grad)
        if masked_ptr is not None:
            tl.store(masked_ptr + offsets, grad, mask=inside)
        if drop_path_ptr is not None:  # after the store, which is the residual's gradient
            grad *= _drop_path_factors(drop_path_ptr, pixels, rows, first_row, done, ROWS)
        sums += grad
        products += grad * centred
    products *= inverse_std
    store_partials(partials_ptr, tl.program_id(1), channel, channels, (column_sums(sums), column_sums(products)), 2)


@triton.jit
def _add_up_gradient_sums(
    partials_ptr, grad_bias_ptr, grad_weight_ptr, channel, channels, spans, writes, SPANS: tl.constexpr
):
    sums = tl.zeros([SPANS, channel.shape[0]], tl.float32)
    products = tl.zeros([SPANS, channel.shape[0]], tl.float32)
    for done in range(0, spans, SPANS):
        index = done + tl.arange(0, SPANS)[:, None]
        sums += _load_partials(partials_ptr, channel, channels, index, spans, 0, 2)
        products += _load_partials(partials_ptr, channel, channels, index, spans, 1, 2)
    grad_bias, grad_weight = column_sums(sums), column_sums(products)
    tl.store(grad_bias_ptr + channel, grad_bias, mask=writes & (channel < channels))
    tl.store(grad_weight_ptr + channel, grad_weight, mask=writes & (channel < channels))
    return grad_bias, grad_weight


@triton.jit(do_not_specialize=["spans"])
def parameter_gradients_kernel(
    partials_ptr, grad_bias_ptr, grad_weight_ptr, channels, spans,
    SPANS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    _add_up_gradient_sums(partials_ptr, grad_bias_ptr, grad_weight_ptr, channel, channels, spans, True, SPANS)


@triton.jit(do_not_specialize=["rows", "span", "spans", "pixels"])
def input_gradient_kernel(
    grad_ptr, x_ptr, grad_x_ptr, partials_ptr, grad_bias_ptr, grad_weight_ptr,
    mean_ptr, variance_ptr, weight_ptr, bias_ptr, rows, channels, span, spans, eps, per_row, drop_path_ptr, pixels,
    RELU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, maxnreg: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program adds up its strip's partial sums for itself, which costs less than a launch."""
    channel, first_row, count = _strip(rows, channels, span, CHANNELS)
    grad_bias, grad_weight = _add_up_gradient_sums(
        partials_ptr, grad_bias_ptr, grad_weight_ptr, channel, channels, spans, first_row == 0, ROWS
    )
    mean, scale, bias, inverse_std = load_affine(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, channels, eps)
    through_mean, through_variance = grad_bias[None, :] * per_row, grad_weight[None, :] * per_row * inverse_std
    for passed in tl.range(0, count, ROWS, num_stages=STAGES):
        done = _from_the_end(passed, count, ROWS)
        offsets, inside = _tile(channel, channels, first_row, count, done, ROWS)
        grad, centred = _load(grad_ptr + offsets, inside), _load(x_ptr + offsets, inside) - mean
        if RELU:
            grad = tl.where(is_closed(tl.fma(centred, scale, bias), x_ptr.dtype.element_ty), 0.0, grad)
        if drop_path_ptr is not None:
            grad *= _drop_path_factors(drop_path_ptr, pixels, rows, first_row, done, ROWS)
        tl.store(grad_x_ptr + offsets, (grad - through_mean - centred * through_variance) * scale, mask=inside)


class _Plan:
    """How an (N, C, H, W) tensor is split between programs."""

    def __init__(self, x: Tensor) -> None:
        self.device, self.rows, self.channels = x.device, rows_of(x), x.shape[1]
        self.tile: dict[str, Any] = UNALIGNED_TILE if self.channels % 16 else TILE
        if backend_of("norm", x.device) == "triton-interpreter":  # which is faster with fewer, larger tiles
            width = min(max(triton.next_power_of_2(self.channels), 8), 2048)
            if self.rows > INTERPRETED_AS_ON_A_GPU or self.channels > INTERPRETED_AS_ON_A_GPU:
                self.tile = TILE | {"ROWS": min(2**17 // width, triton.next_power_of_2(self.rows)), "CHANNELS": width}
        # Loads run this far ahead, through at most 48 KB of shared memory. Only aligned ones can.
        stages = 3 if x.element_size() == 2 else 2
        self.tile = self.tile | {"STAGES": 1 if self.channels % 16 else stages}
        self.strips = -(-self.channels // self.tile["CHANNELS"])
        programs = PROGRAMS * multiprocessors(x.device)
        self.span, self.spans = split_rows(self.rows, self.tile["ROWS"], programs // self.strips)

    def over_activations(self, kernel: Any, tensors: tuple[Tensor | None, ...], *rest: object, **flags: bool) -> None:
        sizes = (self.rows, self.channels, self.span)
        launch(kernel, (self.strips, self.spans), self.device, *tensors, *sizes, *rest, **flags, **self.tile)


def _over_partials(kernel: Any, partials: Tensor, *args: object) -> None:
    tile, channels = TOTALS_TILE, partials.shape[2]
    if backend_of("norm", partials.device) == "triton-interpreter":
        tile = tile | {"SPANS": 8, "CHANNELS": min(max(triton.next_power_of_2(channels), 8), 2048)}
    launch(kernel, (triton.cdiv(channels, tile["CHANNELS"]),), partials.device, partials, *args, **tile)


@opaque("running_mean", "running_variance", "batches")
def statistics(
    x: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    moments: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Takes a batch's statistics, and updates the running ones.

    Args:
        x: Float images.
        running_mean, running_variance, batches, momentum: The fields of RunningStatistics.
        moments: fp32 (spans, 3, C), as a convolution took them while it wrote `x`. None costs a pass over `x`.

    Returns:
        The mean and the biased variance, each fp32 (C,).
    """
    plan = _Plan(x)
    if moments is None:
        moments = floats(x, plan.spans, 3, plan.channels)
        plan.over_activations(moments_kernel, (x, moments))
    mean, variance = floats(x, plan.channels), floats(x, plan.channels)
    _over_partials(
        statistics_kernel, moments, mean, variance, running_mean, running_variance, batches,
        plan.rows, plan.channels, len(moments), momentum,
    )  # fmt: skip
    return mean, variance


@opaque()
def normalize(
    x: Tensor,
    residual: Tensor | None,
    affine: Affine,
    eps: float,
    relu: bool,
    with_relu_mask: bool,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Computes `relu(drop_path * norm(x) + residual)`.

    Args:
        x: Float images.
        residual: Like `x`, or None.
        affine, eps: The norm.
        relu: Whether to apply the ReLU.
        with_relu_mask: Whether to save where it gave 0.
        drop_path: fp32 (N,), each image's factor before the add, or None.

    Returns:
        The output, like `x`, and the ReLU's mask, uint8 (strips, P, a strip's channels / 8).
    """
    plan, y = _Plan(x), torch.empty_like(x)
    strips = plan.strips if with_relu_mask else 0
    relu_mask = x.new_empty((strips, plan.rows, plan.tile["CHANNELS"] // 8), dtype=torch.uint8)
    tensors = (x, residual, y, relu_mask if with_relu_mask else None, *affine)
    plan.over_activations(normalize_kernel, tensors, eps, *drop_path_arguments(drop_path, x), RELU=relu)
    return y, relu_mask


@opaque()
def gradient_sums(
    grad: Tensor,
    other_grad: Tensor | None,
    x: Tensor,
    relu_mask: Tensor | None,
    affine: Affine,
    eps: float,
    relu: bool,
    with_masked: bool,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Backward's first pass, which sums over each span of pixels.

    Args:
        grad: The output's gradient.
        other_grad: The second gradient of a forked output, or None.
        x, affine, eps, relu, drop_path: As given to `normalize`.
        relu_mask: From `normalize`. With None, it is worked out again from `x`.
        with_masked: Whether to write out the gradient of the ReLU's input.

    Returns:
        The gradients of the bias and of the weight, fp32 (spans, 2, C), and that of the ReLU's input, like `x`.
    """
    plan = _Plan(x)
    partials = floats(x, plan.spans, 2, plan.channels)
    masked = torch.empty_like(x) if with_masked else x.new_empty(0)
    tensors = (grad, other_grad, x, relu_mask, masked if with_masked else None, partials, *affine)
    plan.over_activations(gradient_sums_kernel, tensors, eps, *drop_path_arguments(drop_path, x), RELU=relu)
    return partials, masked


@opaque()
def parameter_gradients(partials: Tensor) -> NormGradients:
    """Adds up the partial sums, where more than `input_gradient` needs them.

    Args:
        partials: From `gradient_sums`.

    Returns:
        The gradients of the norm's parameters.
    """
    spans, _, channels = partials.shape
    sums = NormGradients(floats(partials, channels), floats(partials, channels))
    _over_partials(parameter_gradients_kernel, partials, *sums, channels, spans)
    return sums


@opaque()
def input_gradient(
    grad: Tensor,
    x: Tensor,
    partials: Tensor,
    affine: Affine,
    eps: float,
    per_row: float,
    relu: bool,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Backward's second pass.

    Args:
        grad: The gradient of the output or, with `relu=False`, of the ReLU's input.
        x, affine, eps, drop_path: As given to `normalize`.
        partials: From `gradient_sums`.
        per_row: The factor that turns their totals into means, or 0 if the statistics are constants.
        relu: Whether `grad` has yet to pass back through the ReLU.

    Returns:
        The gradients of `x`, of the weight and of the bias.
    """
    plan, grad_x = _Plan(x), torch.empty_like(x)
    grad_bias, grad_weight = floats(x, plan.channels), floats(x, plan.channels)
    tensors = (grad, x, grad_x, partials, grad_bias, grad_weight, *affine)
    plan.over_activations(
        input_gradient_kernel, tensors, len(partials), eps, per_row, *drop_path_arguments(drop_path, x), RELU=relu
    )
    return grad_x, grad_weight, grad_bias

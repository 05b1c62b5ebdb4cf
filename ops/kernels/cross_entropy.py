# mypy: allow-untyped-defs
"""Softmax cross-entropy: one pass over the logits forward, one backward.

Labels, smoothing and class weights together give each class of a row a share q, and the shares add up to its mass:

    loss = mass * log_sum + sum(q * (maximum - logit))        gradient = mass * softmax - q

where log_sum = log(sum(exp(logit - maximum))). No term of the loss is negative, so nothing in it cancels.

`kept` is 1 - smoothing and `uniform` is smoothing / classes. Class weights, the softmax output and the mean are
switches at run time, so that there are few variants to compile; the pointer of one that is off is never read.
The switches are integers because Triton 3.6's interpreter cannot take a bool.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.functions import expm1, log1p
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.rows import (
    count_ahead,
    fold,
    load_labels,
    load_tile,
    plan,
    program_rows,
    row_offsets,
    store_tile,
)
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import any_strides
from halfstep.ops.runtime.operands import LossOptions, LossResults
from halfstep.ops.runtime.rows import shape_of_rows

# The running maximum starts here and not at -inf, so that a leading tile of -inf logits does not give inf - inf.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
STATS = tl.constexpr(3)  # saved for each row: maximum, log_sum, mass
PARTIALS = tl.constexpr(5)  # summed by each program: loss, label weight, top-1 hits, top-5 hits, rows counted

_MAX_SPLITS = 16  # programs that share a long row in the backward pass: enough for a small batch to fill a GPU


@triton.jit
def _times(share, value):
    """share * value, but 0 where the share is 0, even if the value is infinite."""
    return share * tl.where(share != 0, value, 0.0)


@triton.jit
def _label_weight(weight_ptr, label, valid, weighted):
    return tl.load(weight_ptr + label, mask=valid & (weighted != 0), other=1.0).to(tl.float32)


@triton.jit
def _dense_shares(target_rows, class_stride, weight_ptr, column, classes, kept, uniform, weighted, SOFT: tl.constexpr):
    """The shares that soft labels and smoothing give a tile's classes. A hard label's own share is not among them."""
    shares = tl.where(column < classes, uniform, 0.0)[None, :]
    if SOFT:
        shares = shares + kept * load_tile(target_rows, class_stride, column, classes, 0.0)
    if weighted:
        shares *= tl.load(weight_ptr + column[None, :], mask=column[None, :] < classes, other=0.0).to(tl.float32)
    return shares


@triton.jit
def store_partials(partials_ptr, loss, weight, counted, scored, rank):
    """This program's sums over its rows, for `reduce_partials`."""
    partials_ptr += tl.program_id(0).to(tl.int64) * PARTIALS
    tl.store(partials_ptr, tl.sum(loss))
    tl.store(partials_ptr + 1, tl.sum(tl.where(counted, weight, 0.0)))
    tl.store(partials_ptr + 2, tl.sum((scored & (rank < 1)).to(tl.float32)))
    tl.store(partials_ptr + 3, tl.sum((scored & (rank < 5)).to(tl.float32)))
    tl.store(partials_ptr + 4, tl.sum(counted.to(tl.float32)))


@triton.jit(do_not_specialize=["rows", "ignore_index", "weighted", "with_softmax"])
def cross_entropy_forward_kernel(
    logits_ptr, outer_stride, class_stride, inner_stride,
    target_ptr, target_outer_stride, target_class_stride, target_inner_stride,
    softmax_ptr, softmax_outer_stride, softmax_class_stride, softmax_inner_stride,
    weight_ptr, losses_ptr, stats_ptr, partials_ptr,
    rows, classes, inner, ignore_index, kept, uniform, weighted, with_softmax,
    SOFT: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, owned = program_rows(rows, ROWS)
    logit_rows = logits_ptr + row_offsets(row, inner, outer_stride, inner_stride)
    target_rows = target_ptr + row_offsets(row, inner, target_outer_stride, target_inner_stride)
    if not SOFT:
        label, valid, counted = load_labels(target_rows, classes, ignore_index)
        label_logit = tl.load(logit_rows + label.to(tl.int64) * class_stride).to(tl.float32)

    # sum(exp(logit - maximum)) is kept as peaks + rest: the terms that are exactly 1, and the others. In one float,
    # the 1 would round away the rest, which is the whole loss of a confident row.
    maximum = tl.full([ROWS], LOWEST, tl.float32)
    peaks = tl.zeros([ROWS], tl.float32)
    rest = tl.zeros([ROWS], tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    weighted_gaps = tl.zeros([ROWS], tl.float32)  # sum(q * (maximum - logit))
    rank = tl.zeros([ROWS], tl.float32)
    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)
        logits = load_tile(logit_rows, class_stride, column, classes, float("-inf"))
        shares = _dense_shares(
            target_rows, target_class_stride, weight_ptr, column, classes, kept, uniform, weighted, SOFT
        )

        previous = maximum
        maximum = tl.maximum(previous, tl.max(logits, 1))
        rise = maximum - previous
        gap = maximum[:, None] - logits  # the maximum drops a NaN, but the gap carries it into `rest`
        rest = tl.where(rise > 0, (rest + peaks) * tl.exp(-rise), rest)
        rest += tl.sum(tl.where(gap == 0, 0.0, tl.exp(-gap)), 1)
        peaks = tl.where(rise > 0, 0.0, peaks) + tl.sum((gap == 0).to(tl.float32), 1)
        weighted_gaps += _times(mass, rise) + tl.sum(_times(shares, gap), 1)
        mass += tl.sum(shares, 1)
        if not SOFT:
            rank += count_ahead(logits, column, label, label_logit)
    log_sum = log1p(rest + (peaks - 1))

    if SOFT:
        loss = mass * log_sum + weighted_gaps
        counted = owned
        label_weight = tl.full([ROWS], 1.0, tl.float32)
        scored = tl.zeros([ROWS], tl.int1)
    else:
        label_weight = _label_weight(weight_ptr, label, valid, weighted)
        mass = tl.where(weighted != 0, mass + kept * label_weight, 1.0)  # the sum would miss 1 by its roundings
        mass = tl.where(valid, mass, float("nan"))  # which reaches both the loss and the gradient
        loss = mass * log_sum + weighted_gaps + _times(kept * label_weight, maximum - label_logit)
        counted &= owned
        scored = counted & valid
    loss = tl.where(counted, loss, 0.0)

    tl.store(losses_ptr + row, loss, mask=owned)
    tl.store(stats_ptr + row * STATS, maximum, mask=owned)
    tl.store(stats_ptr + row * STATS + 1, log_sum, mask=owned)
    tl.store(stats_ptr + row * STATS + 2, mass, mask=owned)

    store_partials(partials_ptr, loss, label_weight, counted, scored, rank)

    if with_softmax:
        softmax_rows = softmax_ptr + row_offsets(row, inner, softmax_outer_stride, softmax_inner_stride)
        for start in range(0, classes, CLASSES):
            column = start + tl.arange(0, CLASSES)
            logits = load_tile(logit_rows, class_stride, column, classes, float("-inf"))
            softmax = tl.exp(logits - maximum[:, None]) / (peaks + rest)[:, None]
            store_tile(softmax_rows, softmax_class_stride, column, classes, owned, softmax)


@triton.jit(do_not_specialize=["programs", "mean"])
def cross_entropy_reduce_kernel(partials_ptr, loss_ptr, divisor_ptr, hits_ptr, programs, mean, BLOCK: tl.constexpr):
    """One program adds up the others' partial sums, in a fixed order and in fp64, where counts are exact."""
    field = tl.arange(0, 8)
    sums = tl.zeros([BLOCK, 8], tl.float64)
    for start in range(0, programs, BLOCK):
        program = (start + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        mask = (program < programs) & (field[None, :] < PARTIALS)
        sums += tl.load(partials_ptr + program * PARTIALS + field[None, :], mask=mask, other=0.0).to(tl.float64)
    totals = tl.sum(sums, 0)

    loss = tl.sum(tl.where(field == 0, totals, 0.0))
    weight = tl.sum(tl.where(field == 1, totals, 0.0))
    counted = tl.sum(tl.where(field == 4, totals, 0.0))
    divisor = tl.where((counted > 0) & (mean != 0), weight, 1.0)
    tl.store(loss_ptr, loss / divisor)
    tl.store(divisor_ptr, divisor)
    is_count = (field >= 2) & (field < PARTIALS)
    tl.store(hits_ptr + field - 2, tl.where(is_count, totals, 0.0).to(tl.int64), mask=is_count)


@triton.jit(do_not_specialize=["grad_loss_stride", "rows", "ignore_index", "weighted", "mean"])
def cross_entropy_backward_kernel(
    logits_ptr, outer_stride, class_stride, inner_stride,
    target_ptr, target_outer_stride, target_class_stride, target_inner_stride,
    grad_ptr, grad_outer_stride, grad_class_stride, grad_inner_stride,
    weight_ptr, stats_ptr, divisor_ptr, grad_loss_ptr, grad_loss_stride,
    rows, classes, inner, ignore_index, kept, uniform, weighted, mean,
    SOFT: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, owned = program_rows(rows, ROWS)
    logit_rows = logits_ptr + row_offsets(row, inner, outer_stride, inner_stride)
    target_rows = target_ptr + row_offsets(row, inner, target_outer_stride, target_inner_stride)
    grad_rows = grad_ptr + row_offsets(row, inner, grad_outer_stride, grad_inner_stride)
    maximum = tl.load(stats_ptr + row * STATS)[:, None]
    log_sum = tl.load(stats_ptr + row * STATS + 1)[:, None]
    mass = tl.load(stats_ptr + row * STATS + 2)[:, None]
    scale = tl.load(grad_loss_ptr + row * grad_loss_stride)[:, None]
    if mean:
        scale = tl.div_rn(scale, tl.load(divisor_ptr))
    if not SOFT:
        label, valid, counted = load_labels(target_rows, classes, ignore_index)
        label_share = kept * _label_weight(weight_ptr, label, valid, weighted)
    peak_less_one = expm1(-log_sum)

    # With the statistics known the tiles of a row are independent, so long rows are split between programs.
    for start in range(tl.program_id(1) * CLASSES, classes, tl.num_programs(1) * CLASSES):
        column = start + tl.arange(0, CLASSES)
        logits = load_tile(logit_rows, class_stride, column, classes, float("-inf"))
        shares = _dense_shares(
            target_rows, target_class_stride, weight_ptr, column, classes, kept, uniform, weighted, SOFT
        )
        if not SOFT:
            shares = shares + tl.where(column[None, :] == label[:, None], label_share[:, None], 0.0)

        log_softmax = (logits - maximum) - log_sum
        # Only a row's peak can have a softmax near 1, where subtracting its share would cancel the digits that matter.
        grad = tl.where(log_softmax > -0.5, (mass - shares) + mass * peak_less_one, mass * tl.exp(log_softmax) - shares)
        grad *= scale
        if not SOFT:
            grad = tl.where(counted[:, None], grad, 0.0)
        store_tile(grad_rows, grad_class_stride, column, classes, owned, grad)


class Totals(NamedTuple):
    loss: Tensor  # fp32, 0-d
    hits: Tensor  # int64 (3,): top-1 hits, top-5 hits, rows counted
    divisor: Tensor  # fp32, 0-d: what the sum of the rows' losses was divided by


class _Outputs(NamedTuple):
    loss: Tensor
    softmax: Tensor
    hits: Tensor
    stats: Tensor  # fp32 (rows, STATS)
    divisor: Tensor


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, with_softmax: bool, with_hits: bool
) -> LossResults:
    """Computes the loss.

    Args:
        logits: Float, of any shape, with C classes along `options.dim`.
        target: int64 class indices, in the logits' shape without that axis, or float soft labels in the logits' shape.
        weight: Float (C,), or None.
        options: How to compute and reduce the loss.
        with_softmax: Whether to return the softmax too.
        with_hits: Whether to return the hits too. They need class indices, and a reduction.

    Returns:
        The fp32 loss, whatever else was asked for, and the tensors that `backward` needs.
    """
    outputs = _forward(logits, target, weight, options, with_softmax)
    softmax = outputs.softmax if with_softmax else None
    hits = outputs.hits if with_hits else None
    return LossResults(outputs.loss, softmax, hits, saved=(outputs.stats, outputs.divisor))


@opaque(logits=any_strides, target=any_strides)
def _forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, with_softmax: bool
) -> _Outputs:
    dim, ignore_index, smoothing, reduction = options
    folded, device = fold(logits, dim), logits.device
    _, classes, inner = folded.shape
    rows, programs, tile = plan(folded)
    softmax = torch.empty_like(folded) if with_softmax else folded.new_empty((0, 0, 0))
    loss = torch.empty(shape_of_rows(logits, dim), dtype=torch.float32, device=device)
    stats = loss.new_empty((rows, STATS.value))
    partials = loss.new_empty((programs, PARTIALS.value))
    launch(
        cross_entropy_forward_kernel, (programs,), device,
        *_strided(folded), *_strided(_fold_target(target, folded)), *_strided(softmax),
        stats if weight is None else weight, loss, stats, partials,
        rows, classes, inner, ignore_index, 1 - smoothing, smoothing / classes,
        int(weight is not None), int(with_softmax),
        SOFT=target.is_floating_point(), **tile,
    )  # fmt: skip

    if reduction == "none":
        hits, divisor = loss.new_empty(3, dtype=torch.int64), loss.new_empty(())
    else:
        loss, hits, divisor = reduce_partials(partials, reduction)
    if with_softmax:
        softmax = softmax.view(logits.shape).detach()  # autograd forbids in-place changes to a Function's views
    return _Outputs(loss, softmax, hits, stats, divisor)


def reduce_partials(partials: Tensor, reduction: str) -> Totals:
    """Adds up the programs' partial sums, fp32 (programs, PARTIALS). `reduction` is `mean` or `sum`."""
    loss, hits, divisor = partials.new_empty(()), partials.new_empty(3, dtype=torch.int64), partials.new_empty(())
    launch(
        cross_entropy_reduce_kernel, (1,), partials.device,
        partials, loss, divisor, hits, len(partials), int(reduction == "mean"),
        BLOCK=256, num_warps=4,
    )  # fmt: skip
    return Totals(loss, hits, divisor)


def backward(
    grad_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    saved: Sequence[Tensor],
) -> Tensor:
    """Computes the logits' gradient in fp32, and rounds it once.

    Args:
        grad_loss: fp32, in the loss's shape.
        logits, target, weight, options: As given to `forward`.
        saved: From `forward`.

    Returns:
        The gradient of the logits.
    """
    stats, divisor = saved
    return _backward(grad_loss, logits, target, weight, options, stats, divisor)


@opaque(grad_loss=any_strides, logits=any_strides, target=any_strides)
def _backward(
    grad_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    stats: Tensor,
    divisor: Tensor,
) -> Tensor:
    dim, ignore_index, smoothing, reduction = options
    folded = fold(logits, dim)
    _, classes, inner = folded.shape
    rows, programs, tile = plan(folded)
    splits = min(-(-classes // tile["CLASSES"]), _MAX_SPLITS)
    grad = torch.empty_like(folded)
    grad_loss_stride = 0
    if reduction == "none":
        grad_loss = grad_loss.reshape(-1)
        grad_loss_stride = grad_loss.stride(0)
    launch(
        cross_entropy_backward_kernel, (programs, splits), logits.device,
        *_strided(folded), *_strided(_fold_target(target, folded)), *_strided(grad),
        stats if weight is None else weight, stats, divisor, grad_loss, grad_loss_stride,
        rows, classes, inner, ignore_index, 1 - smoothing, smoothing / classes,
        int(weight is not None), int(reduction == "mean"),
        SOFT=target.is_floating_point(), **tile,
    )  # fmt: skip
    return grad.view(logits.shape)


def _fold_target(target: Tensor, folded: Tensor) -> Tensor:
    outer, classes, inner = folded.shape
    return target.reshape(outer, classes if target.is_floating_point() else 1, inner)


def _strided(folded: Tensor) -> tuple[Tensor | int, ...]:
    return folded, *folded.stride()

# mypy: allow-untyped-defs
"""Binary cross-entropy: one pass over the logits forward, one backward.

With a logit x and its target t, let `miss` be 1 - t where x is positive and t elsewhere. Then

    loss = log(1 + exp(-|x|)) + miss * |x|        gradient = sign(x) * (miss - sigmoid(-|x|))

so nothing overflows, and a confident logit keeps its precision. A negative `threshold` means none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.cross_entropy import PARTIALS, Totals, reduce_partials, store_partials
from halfstep.ops.kernels.functions import log1p
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.rows import count_ahead, fold, load_labels, load_tile, plan, program_rows, store_tile
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import any_strides


@triton.jit
def _misses(logits, target_rows, class_stride, column, classes, kept, uniform, threshold, SOFT: tl.constexpr):
    if SOFT:
        targets = load_tile(target_rows, class_stride, column, classes, 0.0)
    else:
        label, valid, _ = load_labels(target_rows, classes, 0)
        targets = (column[None, :] == label[:, None]).to(tl.float32)
    targets = targets * kept + uniform
    targets = tl.where(threshold < 0, targets, (targets > threshold).to(tl.float32))
    if not SOFT:
        targets = tl.where(valid[:, None], targets, float("nan"))  # which reaches both the loss and the gradient
    return tl.where(logits > 0, 1 - targets, targets)


@triton.jit(do_not_specialize=["rows", "row_weight"])
def bce_forward_kernel(
    logits_ptr, row_stride, class_stride, target_ptr, target_row_stride, target_class_stride, partials_ptr,
    rows, classes, kept, uniform, threshold, row_weight,
    SOFT: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, owned = program_rows(rows, ROWS)
    logit_rows, target_rows = logits_ptr + row * row_stride, target_ptr + row * target_row_stride
    scored = tl.zeros([ROWS], tl.int1)
    if not SOFT:
        label, valid, _ = load_labels(target_rows, classes, 0)
        label_logit = tl.load(logit_rows + label.to(tl.int64) * class_stride).to(tl.float32)
        scored = owned & valid
    loss, rank = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)
        inside = column[None, :] < classes
        logits = load_tile(logit_rows, class_stride, column, classes, 0.0)
        miss = _misses(logits, target_rows, target_class_stride, column, classes, kept, uniform, threshold, SOFT)
        loss += tl.sum(tl.where(inside, log1p(tl.exp(-tl.abs(logits))) + miss * tl.abs(logits), 0.0), 1)
        if not SOFT:
            rank += count_ahead(tl.where(inside, logits, float("-inf")), column, label, label_logit)
    store_partials(partials_ptr, tl.where(owned, loss, 0.0), row_weight.to(tl.float32), owned, scored, rank)


@triton.jit(do_not_specialize=["rows"])
def bce_backward_kernel(
    logits_ptr, row_stride, class_stride, target_ptr, target_row_stride, target_class_stride,
    grad_ptr, grad_row_stride, grad_class_stride, divisor_ptr, grad_loss_ptr,
    rows, classes, kept, uniform, threshold,
    SOFT: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, owned = program_rows(rows, ROWS)
    column = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)
    logits = load_tile(logits_ptr + row * row_stride, class_stride, column, classes, 0.0)
    target_rows = target_ptr + row * target_row_stride
    miss = _misses(logits, target_rows, target_class_stride, column, classes, kept, uniform, threshold, SOFT)
    small = tl.exp(-tl.abs(logits))
    scale = tl.div_rn(tl.load(grad_loss_ptr), tl.load(divisor_ptr))
    grad = (miss - small / (1 + small)) * tl.where(logits > 0, scale, -scale)
    store_tile(grad_ptr + row * grad_row_stride, grad_class_stride, column, classes, owned, grad)


@opaque(logits=any_strides, target=any_strides)
def forward(logits: Tensor, target: Tensor, smoothing: float, threshold: float, sum_classes: bool) -> Totals:
    """Computes the mean loss.

    Args:
        logits: Float (N, C).
        target: int64 (N,) class indices, or float (N, C) soft labels.
        smoothing: The share of each label that is spread over all classes.
        threshold: Smoothed labels become 1 above this and 0 elsewhere. Negative for none.
        sum_classes: Whether the mean is over the rows alone.

    Returns:
        The batch's totals. Soft labels have no hits.
    """
    rows, programs, tile = plan(fold(logits, 1))
    classes = logits.shape[1]
    partials = logits.new_empty((programs, PARTIALS.value), dtype=torch.float32)
    launch(
        bce_forward_kernel, (programs,), logits.device,
        *_strided(logits), *_strided(target), partials,
        rows, classes, 1 - smoothing, smoothing / classes, threshold, 1 if sum_classes else classes,
        SOFT=target.is_floating_point(), **tile,
    )  # fmt: skip
    return reduce_partials(partials, "mean")


@opaque(logits=any_strides, target=any_strides)
def backward(
    grad_loss: Tensor, logits: Tensor, target: Tensor, divisor: Tensor, smoothing: float, threshold: float
) -> Tensor:
    """Computes the logits' gradient in fp32, and rounds it once.

    Args:
        grad_loss: fp32, 0-d.
        logits, target, smoothing, threshold: As given to `forward`.
        divisor: From `forward`.

    Returns:
        The gradient of the logits.
    """
    rows, programs, tile = plan(fold(logits, 1))
    classes = logits.shape[1]
    grad = torch.empty_like(logits)
    launch(
        bce_backward_kernel, (programs, -(-classes // tile["CLASSES"])), logits.device,
        *_strided(logits), *_strided(target), *_strided(grad), divisor, grad_loss,
        rows, classes, 1 - smoothing, smoothing / classes, threshold,
        SOFT=target.is_floating_point(), **tile,
    )  # fmt: skip
    return grad


def _strided(rows: Tensor) -> tuple[Tensor, int, int]:
    return rows, rows.stride(0), rows.stride(-1)

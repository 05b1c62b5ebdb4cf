"""The loss in PyTorch ops, for devices without Triton. Same interface and results as `kernels.cross_entropy`.

Values that exist once per row keep the class axis, with size 1, so that they broadcast against the logits.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from halfstep.ops.portable.accuracy import count_masked_hits
from halfstep.ops.runtime.operands import LossOptions, LossResults


def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, with_softmax: bool, with_hits: bool
) -> LossResults:
    dim, ignore_index, smoothing, reduction = options
    classes = logits.shape[dim]
    hits = None
    saved: tuple[Tensor, ...]

    if target.is_floating_point():
        log_probs = _widened(torch.log_softmax, logits, dim)
        weight = along_classes(weight, log_probs, dim)
        shares = target.to(log_probs.dtype)
        if smoothing:
            shares = shares.mul(1 - smoothing).add_(smoothing / classes)
        if weight is not None:
            shares = shares * weight
        mass = shares.sum(dim, keepdim=True)
        # nansum drops 0 * -inf. The first term brings back the NaNs that were in the inputs.
        losses = mass * _zero_or_nan(log_probs.narrow(dim, 0, 1)) - (shares * log_probs).nansum(dim, keepdim=True)
        divisor = log_probs.new_full((), max(1, losses.numel()))
        saved = (divisor, shares, mass)
    else:
        target = target.unsqueeze(dim)
        labels = target.clamp(0, classes - 1)
        valid, counted = labels == target, target != ignore_index
        if with_hits:  # first, so that `log_probs` can take over the memory of its temporary
            hits = count_masked_hits(logits, labels, valid, counted, (1, 5))
        log_probs = _widened(torch.log_softmax, logits, dim)
        weight = along_classes(weight, log_probs, dim)
        picked = torch.where(valid, log_probs.gather(dim, labels), math.nan)
        fault = _zero_or_nan(picked)
        losses = picked * (smoothing - 1) if smoothing < 1 else fault
        if weight is not None:
            label_weight = weight.take(labels)
            losses = torch.where(label_weight != 0, losses * label_weight, fault)
        if smoothing:
            terms = log_probs.sum(dim, True) if weight is None else (log_probs * weight).nansum(dim, True)
            losses = losses.sub(terms, alpha=smoothing / classes)
        losses = torch.where(counted, losses, 0)
        if weight is None:
            divisor = counted.count_nonzero().clamp_(min=1)
        else:
            divisor = torch.where(counted.any(), (torch.where(valid, label_weight, 1) * counted).sum(), 1)
        saved = (divisor, labels, counted, fault)

    # Both are fresh tensors. Under torch.compile, torch 2.11 drops the gradient of an output that was made in place.
    loss = losses.sum(dim) if reduction == "none" else losses.sum()
    if reduction == "mean":
        loss = loss / divisor
    softmax = _widened(torch.softmax, logits, dim).to(logits.dtype, copy=True) if with_softmax else None
    return LossResults(loss, softmax, hits, saved)


def backward(
    grad_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    saved: Sequence[Tensor],
) -> Tensor:
    dim, _, smoothing, reduction = options
    divisor, *rest = saved
    if reduction == "none":
        grad_loss = grad_loss.unsqueeze(dim)
    elif reduction == "mean":
        grad_loss = grad_loss / divisor
    grad = _widened(torch.softmax, logits, dim)

    if target.is_floating_point():
        shares, mass = rest
        return grad.mul_(mass).sub_(shares).mul_(grad_loss).to(logits.dtype)

    labels, counted, fault = rest
    uniform = smoothing / logits.shape[dim]
    grad.nan_to_num_()  # an ignored row gets 0 whatever it holds; `fault` restores the NaNs of the others
    weight = along_classes(weight, grad, dim)
    if weight is None:
        if smoothing:
            grad.sub_(uniform)
        grad.scatter_add_(dim, labels, torch.full_like(fault, smoothing - 1))
    else:
        label_share = weight.take(labels) * (1 - smoothing)
        shares = (uniform * weight).expand_as(grad).scatter_add(dim, labels, label_share)
        grad.mul_(label_share + uniform * weight.sum()).sub_(shares)
    return grad.mul_(torch.where(counted, grad_loss + fault, 0)).to(logits.dtype)


def along_classes(weight: Tensor | None, like: Tensor, dim: int) -> Tensor | None:
    """Class weights in the type of `like`, shaped to broadcast against it."""
    return None if weight is None else weight.to(like.dtype).view(-1, *[1] * (like.ndim - dim - 1))


def _widened(function: Callable[..., Tensor], logits: Tensor, dim: int) -> Tensor:
    """A softmax or its log in at least fp32, with one allocation: on a CPU a second costs as much as the arithmetic."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    copy = logits.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return function(copy, dim, out=copy)


def _zero_or_nan(log_probs: Tensor) -> Tensor:
    """Unlike a product with 0, this takes -inf to 0."""
    return log_probs.clamp(min=0)

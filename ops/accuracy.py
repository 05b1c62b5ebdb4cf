"""Top-k accuracy without a sort: a row is a hit when fewer than k classes come before its label."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .backend import uses_kernels
from .rows import checked_labels, class_axis

_CHUNK_ELEMENTS = 2**16  # the portable form's temporaries then stay in a CPU's cache


def accuracy(logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int = -100) -> Tensor:
    """For each k, the fp32 fraction of rows whose label is among their k largest logits; 0 if no row counts.

    `logits` is (N, C, ...) and `target` is (N, ...). A tie goes to the lower class index. A row that holds a NaN, or
    whose label is out of range, is wrong.
    """
    counts = count_hits(logits, target, topk=topk, ignore_index=ignore_index).float()
    return counts[:-1] / counts[-1].clamp(min=1)


def count_hits(logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int = -100) -> Tensor:
    """`accuracy` as int64 counts that add up exactly over batches: the hits for each k, then the rows counted."""
    dim = class_axis(logits, 1)
    labels = checked_labels(logits, target, dim)
    if not isinstance(topk, Sequence) or not topk or not all(isinstance(k, int) and k >= 1 for k in topk):
        raise ValueError(f"topk must be a sequence of positive integers, such as (1, 5), not {topk!r}")
    topk = tuple(min(k, logits.shape[dim]) for k in topk)
    if dim == 0:
        logits, labels = logits[None], labels[None]

    if logits.dtype != torch.float64 and uses_kernels("accuracy", logits.device):
        from .kernels import accuracy as kernels

        return kernels.count_hits(logits.detach(), labels, topk, ignore_index)

    labels = labels.unsqueeze(1)
    in_range = labels.clamp(0, logits.shape[1] - 1)
    return portable_hits(logits.detach(), in_range, in_range == labels, labels != ignore_index, topk)


def portable_hits(logits: Tensor, labels: Tensor, valid: Tensor, counted: Tensor, topk: tuple[int, ...]) -> Tensor:
    """`count_hits` in PyTorch ops. `labels` are clamped into range; they and the two masks are (N, 1, ...)."""
    chunk = max(1, _CHUNK_ELEMENTS // max(1, math.prod(logits.shape[1:])))
    if logits.is_cpu and len(logits) > chunk:
        ranks = torch.cat([_ranks(*pair) for pair in zip(logits.split(chunk), labels.split(chunk), strict=True)])
    else:
        ranks = _ranks(logits, labels)
    ranks = torch.where(valid & counted, ranks, math.nan)
    return torch.stack([*(ranks < k for k in topk), counted]).flatten(1).sum(1)


def _ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before each label in a stable descending sort; NaN for a row that holds one."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    own = logits.gather(1, labels)
    classes = torch.arange(logits.shape[1], dtype=logits.dtype, device=logits.device)
    classes = classes.view(-1, *[1] * (logits.ndim - 2))
    # On a CPU, comparisons are vectorised only when they write their inputs' type.
    ahead = logits.clamp(0, 0)  # 0, or NaN
    scratch = torch.empty_like(ahead)
    earlier = torch.lt(classes, labels.to(logits.dtype), out=torch.empty_like(ahead))
    ahead.addcmul_(torch.eq(logits, own, out=scratch), earlier)
    return ahead.add_(torch.gt(logits, own, out=scratch)).sum(1, keepdim=True)

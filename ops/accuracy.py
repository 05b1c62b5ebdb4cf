"""Top-k accuracy without a sort: a row is a hit when fewer than k classes come before its label."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .backend import uses_kernels
from .rows import checked_labels, class_axis

_CHUNK_ELEMENTS = 2**19  # few enough for a CPU's cache to hold the temporaries, and enough to pay for waking threads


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
    beaten = _count_beaten(logits, labels).mul_(valid & counted)
    return torch.stack([*(beaten > max(0, logits.shape[1] - k) for k in topk), counted]).flatten(1).sum(1)


def _count_beaten(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes a stable descending sort puts at or after each label; 0 for a row that holds a NaN."""
    rows, classes, *map_shape = logits.shape
    dtype = torch.float64 if logits.dtype == torch.float64 or classes > 2**24 else torch.float32  # counts stay exact
    index = torch.arange(classes, dtype=dtype, device=logits.device).view(-1, *[1] * len(map_shape))
    step = max(1, _CHUNK_ELEMENTS // max(1, classes * math.prod(map_shape))) if logits.is_cpu else rows
    # On a CPU, a comparison is vectorised only when it writes its inputs' type, hence floats and not booleans.
    scratch = index.new_empty((4, min(step, rows), classes, *map_shape))

    def count(logits: Tensor, labels: Tensor) -> Tensor:
        widened, lower, tied, later = scratch[:, : logits.shape[0]].unbind()
        logits = logits if logits.dtype == dtype else widened.copy_(logits)
        own = logits.gather(1, labels).minimum(logits.amax(1, keepdim=True))  # NaN if any logit is
        torch.lt(logits, own, out=lower)
        torch.eq(logits, own, out=tied)
        torch.ge(index, labels.to(dtype), out=later)
        return lower.addcmul_(tied, later).sum(1, keepdim=True)

    if rows <= step:
        return count(logits, labels)
    return torch.cat([count(*chunk) for chunk in zip(logits.split(step), labels.split(step), strict=True)])

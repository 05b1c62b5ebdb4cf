"""Top-k accuracy without a sort: a row is a hit when fewer than k classes come before its label."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.rows import checked_labels, class_axis, ignored_label

_CHUNK_ELEMENTS = 2**19  # small enough for the temporaries to fit in cache, large enough to be worth threading


def accuracy(logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int | None = -100) -> Tensor:
    """For each k, the fp32 fraction of rows whose label is among their k largest logits; 0 if no row counts.

    `logits` is (N, C, ...) and `target` is (N, ...) or (N, 1, ...). A tie goes to the lower class index. A row that
    holds a NaN, or whose label is out of range, is wrong.
    """
    counts = count_hits(logits, target, topk=topk, ignore_index=ignore_index).float()
    return counts[:-1] / counts[-1].clamp(min=1)


def count_hits(
    logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int | None = -100
) -> Tensor:
    """`accuracy` as int64 counts that add up exactly over batches: the hits for each k, then the rows counted."""
    dim = class_axis(logits, 1)
    labels, ignore_index = checked_labels(logits, target, dim), ignored_label(ignore_index)
    if not isinstance(topk, Sequence) or not topk or not all(isinstance(k, int) and k >= 1 for k in topk):
        raise ValueError(f"topk must be a sequence of positive integers, such as (1, 5), not {topk!r}")
    topk = tuple(min(k, logits.shape[dim]) for k in topk)
    if dim == 0:
        logits, labels = logits[None], labels[None]

    if logits.dtype != torch.float64 and uses_kernels("accuracy", logits.device):
        from halfstep.ops.kernels import accuracy as kernels

        return kernels.count_hits(logits.detach(), labels, topk, ignore_index)

    labels = labels.unsqueeze(1)
    in_range = labels.clamp(0, logits.shape[1] - 1)
    return portable_hits(logits.detach(), in_range, in_range == labels, labels != ignore_index, topk)


def portable_hits(logits: Tensor, labels: Tensor, valid: Tensor, counted: Tensor, topk: tuple[int, ...]) -> Tensor:
    """`count_hits` in PyTorch ops. `labels` are clamped into range; they and the two masks are (N, 1, ...)."""
    step = max(1, _CHUNK_ELEMENTS // max(1, math.prod(logits.shape[1:])))
    if logits.is_cpu and logits.shape[0] > step:
        beaten = torch.cat([_count_beaten(*rows) for rows in zip(logits.split(step), labels.split(step), strict=True)])
    else:
        beaten = _count_beaten(logits, labels)
    beaten.mul_(valid & counted)
    return torch.stack([*(beaten > max(0, logits.shape[1] - k) for k in topk), counted]).flatten(1).sum(1)


def _count_beaten(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes a stable descending sort puts at or after each label; 0 for a row that holds a NaN."""
    _, classes, *map_shape = logits.shape
    dtype = torch.float64 if logits.dtype == torch.float64 or classes > 2**24 else torch.float32  # counts stay exact
    index = torch.arange(classes, dtype=dtype, device=logits.device).view(-1, *[1] * len(map_shape))
    # One float temporary, reused: on a CPU allocation is slow, and a comparison into booleans is not vectorised.
    work = logits.to(dtype, copy=True)
    start = labels + work.amax(1, keepdim=True).clamp_(0, 0)  # NaN if any logit is
    work.sub_(work.gather(1, labels)).sign_()  # equal infinities tie as well, since torch's sign of NaN is 0
    # `<= index` holds for every lower logit, for no higher one, and for ties from the label onwards.
    return torch.add(start, work, alpha=classes, out=work).le_(index).sum(1, keepdim=True)

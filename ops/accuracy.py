"""Top-k accuracy without a sort: a row is a hit when fewer than k classes come before its label."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.portable import accuracy as portable
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.rows import checked_labels, class_axis, ignored_label


def accuracy(logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int | None = -100) -> Tensor:
    """The fraction of rows whose label is among their k largest logits.

    A tie goes to the lower class index. A row that holds a NaN, or whose label is out of range, is wrong.

    Args:
        logits: (N, C, ...) or (C,), in fp16, bf16, fp32 or fp64.
        target: Integer class indices, (N, ...) or (N, 1, ...).
        topk: Each k. It may exceed C.
        ignore_index: The label of rows that do not count, or None to count them all.

    Returns:
        fp32 (len(topk),). All are 0 if no row counts.
    """
    counts = count_hits(logits, target, topk=topk, ignore_index=ignore_index).float()
    return counts[:-1] / counts[-1].clamp(min=1)


def count_hits(
    logits: Tensor, target: Tensor, *, topk: Sequence[int] = (1,), ignore_index: int | None = -100
) -> Tensor:
    """`accuracy` as counts, which add up exactly over batches.

    Args:
        logits, target, topk, ignore_index: As in `accuracy`.

    Returns:
        int64 (len(topk) + 1,): the hits for each k, then the rows counted.
    """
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
    return portable.count_hits(logits.detach(), labels, topk, ignore_index)

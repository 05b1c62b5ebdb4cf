"""Top-k hits, by counting the classes that each label beats."""

import math

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**19  # small enough for the temporaries to fit in cache, large enough to be worth threading


def count_hits(logits: Tensor, labels: Tensor, topk: tuple[int, ...], ignore_index: int) -> Tensor:
    labels = labels.unsqueeze(1)
    in_range = labels.clamp(0, logits.shape[1] - 1)
    return count_masked_hits(logits, in_range, in_range == labels, labels != ignore_index, topk)


def count_masked_hits(logits: Tensor, labels: Tensor, valid: Tensor, counted: Tensor, topk: tuple[int, ...]) -> Tensor:
    """For a loss, which has the masks already. They and `labels`, which are clamped into range, are (N, 1, ...)."""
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

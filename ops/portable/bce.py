"""Binary cross-entropy as torch's own loss, with the kernels' hits and their NaN for a label out of range."""

import torch
from torch import Tensor

from halfstep.ops import reference
from halfstep.ops.portable.accuracy import count_masked_hits


def loss_and_hits(
    logits: Tensor, target: Tensor, smoothing: float, threshold: float | None, sum_classes: bool, with_hits: bool
) -> tuple[Tensor, Tensor | None]:
    """Autograd differentiates it, so there is no `backward`."""
    hits = None
    if not target.is_floating_point():
        labels = target[:, None].clamp(0, logits.shape[1] - 1)
        valid = labels == target[:, None]
        if with_hits:
            hits = count_masked_hits(logits.detach(), labels, valid, torch.ones_like(valid), (1, 5))
        logits = logits + torch.where(valid, 0, torch.nan).to(logits.dtype)
    loss = reference.binary_cross_entropy(
        logits, target, label_smoothing=smoothing, threshold=threshold, sum_classes=sum_classes
    )
    return loss, hits

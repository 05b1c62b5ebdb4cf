"""Binary cross-entropy, which takes each class as a yes-or-no question of its own."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.portable import bce as portable
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.rows import check_device, check_smoothing, checked_labels, class_axis


def binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    threshold: float | None = None,
    sum_classes: bool = False,
) -> Tensor:
    """The mean loss, as timm's BinaryCrossEntropy gives it.

    Args:
        logits: (N, C), in fp16, bf16, fp32 or fp64.
        target: Integer class indices, (N,) or (N, 1), or (N, C) soft labels. It gets no gradient.
        label_smoothing: The share of each label that is spread over all classes, from 0 to 1.
        threshold: Smoothed labels become 1 above this and 0 elsewhere. None leaves them as they are.
        sum_classes: Whether to sum over the classes, so that the mean is over the rows alone.

    Returns:
        The 0-d loss, in fp32, or fp64 for fp64 logits. A label out of range makes it NaN.
    """
    return _loss(logits, target, label_smoothing, threshold, sum_classes, with_hits=False)[0]


def binary_cross_entropy_with_hits(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    threshold: float | None = None,
    sum_classes: bool = False,
) -> tuple[Tensor, Tensor]:
    """`binary_cross_entropy`, and the top-1 and top-5 hits from the same pass.

    Args:
        logits, label_smoothing, threshold, sum_classes: As in `binary_cross_entropy`.
        target: Integer class indices, (N,) or (N, 1).

    Returns:
        The loss, and int64 (3,): top-1 hits, top-5 hits, rows.
    """
    return _loss(logits, target, label_smoothing, threshold, sum_classes, with_hits=True)


def _loss(
    logits: Tensor, target: Tensor, smoothing: float, threshold: float | None, sum_classes: bool, with_hits: bool
) -> Any:
    target = _checked_target(logits, target, with_hits)
    check_smoothing(smoothing)
    if threshold is not None and not 0 <= threshold < 1:
        raise ValueError(f"threshold must be at least 0 and less than 1, not {threshold}")
    if logits.dtype != torch.float64 and uses_kernels("loss", logits.device):
        return _Kernels.apply(logits, target, float(smoothing), threshold, sum_classes)
    return portable.loss_and_hits(logits, target, smoothing, threshold, sum_classes, with_hits)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float, threshold: float | None, sum_classes: bool
    ) -> tuple[Tensor, Tensor]:
        from halfstep.ops.kernels import bce

        threshold = -1.0 if threshold is None else float(threshold)
        ctx.settings = smoothing, threshold
        loss, hits, divisor = bce.forward(logits, target, smoothing, threshold, sum_classes)
        ctx.save_for_backward(logits, target, divisor)
        ctx.set_materialize_grads(False)  # or autograd launches a zero-fill for the hits
        return loss, hits

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        from halfstep.ops.kernels import bce

        if torch.is_grad_enabled():
            raise RuntimeError("binary_cross_entropy has no second derivative: use torch's with create_graph")
        grad = None if grad_loss is None else bce.backward(grad_loss, *ctx.saved_tensors, *ctx.settings)
        return grad, None, None, None, None


def _checked_target(logits: Tensor, target: Tensor, only_indices: bool) -> Tensor:
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape (batch, classes), not {tuple(logits.shape)}")
    dim = class_axis(logits, 1)
    # The logits' own shape always means a label for each logit, so (N, 1) is yes or no where there is one class.
    if target.shape != logits.shape:
        if target.ndim == 2 and (target.is_floating_point() or target.shape[1] != 1):
            raise ValueError(
                f"soft labels must have the logits' shape {tuple(logits.shape)}, not {tuple(target.shape)}; "
                "class indices must be integers, one a row"
            )
        return checked_labels(logits, target, dim)
    if only_indices:
        checked_labels(logits, target, dim)  # for its error
        raise ValueError("with one class, a (N, 1) target holds yes or no, and hits need class indices of shape (N,)")
    if target.requires_grad and torch.is_grad_enabled():
        raise ValueError("the loss is not differentiable in its target: pass target.detach()")
    check_device("target", target, logits)
    return target if target.is_floating_point() else target.float()  # several labels a row, as 0 and 1

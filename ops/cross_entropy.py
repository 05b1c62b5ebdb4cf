"""Softmax cross-entropy: argument checks and autograd, over the Triton kernels or the portable form."""

from types import ModuleType
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from halfstep.ops.portable import cross_entropy as portable_cross_entropy
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.operands import LossOptions
from halfstep.ops.runtime.rows import check_device, check_smoothing, checked_labels, class_axis, ignored_label


class _Options(TypedDict, total=False):
    weight: Tensor | None
    dim: int
    ignore_index: int | None
    label_smoothing: float
    reduction: str


@overload
def softmax_cross_entropy(
    logits: Tensor, target: Tensor, *, return_softmax: Literal[False] = ..., **options: Unpack[_Options]
) -> Tensor: ...
@overload
def softmax_cross_entropy(
    logits: Tensor, target: Tensor, *, return_softmax: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def softmax_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    dim: int = 1,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    return_softmax: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`F.cross_entropy` along any class axis, with an fp32 loss for 16-bit logits too.

    Unlike in PyTorch, a batch with every label ignored has loss 0, a class with no target weight adds nothing even at
    a logit of -inf, and a label out of range makes its row's loss and gradient NaN.

    Args:
        logits: fp16, bf16, fp32 or fp64, of any shape, with C classes along `dim`.
        target: Integer class indices, in the logits' shape without `dim` or with size 1 there. Or float soft labels,
            in the logits' shape.
        weight: Float (C,), each class's weight. It gets no gradient.
        dim: The class axis.
        ignore_index: The label of rows that do not count, or None to count them all.
        label_smoothing: The share of each label that is spread over all classes, from 0 to 1.
        reduction: "mean", "sum" or "none".
        return_softmax: Whether to return `(loss, softmax)`.

    Returns:
        The loss, in fp32, or fp64 for fp64 logits. It is 0-d, or has a value for each row with `reduction="none"`.
        The softmax has the logits' shape and type, and is differentiable.
    """
    dim, ignore_index = class_axis(logits, dim), ignored_label(ignore_index)
    check_smoothing(label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if target.is_floating_point():
        _check_soft_labels(logits, target, ignore_index)
    labels = target if target.is_floating_point() else checked_labels(logits, target, dim)
    if weight is not None:
        _check_weight(logits, weight, dim)
    options = LossOptions(dim, ignore_index, float(label_smoothing), reduction)
    loss, softmax, _ = _CrossEntropy.apply(logits, labels, weight, options, return_softmax, False)
    if reduction == "none" and labels.shape != target.shape:  # or a mask made from the labels would broadcast
        loss = loss.view(target.shape)
    return (loss, softmax) if return_softmax else loss


def cross_entropy_with_hits(
    logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0, ignore_index: int | None = -100
) -> tuple[Tensor, Tensor]:
    """The mean of `softmax_cross_entropy`, and the top-1 and top-5 hits from the same pass.

    Args:
        logits: (N, C), in fp16, bf16, fp32 or fp64.
        target: Integer class indices, (N,) or (N, 1).
        label_smoothing, ignore_index: As in `softmax_cross_entropy`.

    Returns:
        The 0-d loss, and int64 (3,): top-1 hits, top-5 hits, rows counted.
    """
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape (batch, classes), not {tuple(logits.shape)}")
    target = checked_labels(logits, target, class_axis(logits, 1))
    check_smoothing(label_smoothing)
    options = LossOptions(1, ignored_label(ignore_index), float(label_smoothing), "mean")
    loss, _, hits = _CrossEntropy.apply(logits, target, None, options, False, True)
    return loss, hits


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        with_softmax: bool,
        with_hits: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ctx.form, ctx.options = _form_for(logits), options
        results = ctx.form.forward(logits, target, weight, options, with_softmax, with_hits)
        ctx.save_for_backward(logits, target, weight, *results.saved)
        ctx.set_materialize_grads(False)  # or autograd launches a zero-fill for each output that went unused
        return results.loss, results.softmax, results.hits

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, grad_softmax: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        # once_differentiable would let this pass whenever the incoming gradient is a constant.
        if torch.is_grad_enabled():
            raise RuntimeError("softmax_cross_entropy has no second derivative: use F.cross_entropy with create_graph")
        logits, target, weight, *saved = ctx.saved_tensors
        dim, _ignore_index, smoothing, reduction = ctx.options
        grad_logits = grad_target = None
        if grad_loss is not None and ctx.needs_input_grad[0]:
            grad_logits = ctx.form.backward(grad_loss, logits, target, weight, ctx.options, saved)
        if grad_loss is not None and ctx.needs_input_grad[1]:
            grad_target = _soft_label_gradient(grad_loss, logits, weight, dim, smoothing, reduction)
        if grad_softmax is not None:
            through_softmax = _softmax_gradient(grad_softmax, logits, dim)
            grad_logits = through_softmax if grad_logits is None else through_softmax.add_(grad_logits)
        return grad_logits, grad_target, None, None, None, None  # autograd rounds each to its input's type


def _form_for(logits: Tensor) -> ModuleType:
    if logits.dtype == torch.float64 or not uses_kernels("loss", logits.device):
        return portable_cross_entropy
    from halfstep.ops.kernels import cross_entropy

    return cross_entropy


# Training a classifier needs neither of the next two gradients, so they are plain PyTorch on every device.


def _softmax_gradient(grad_softmax: Tensor, logits: Tensor, dim: int) -> Tensor:
    softmax = logits.softmax(dim, dtype=torch.promote_types(logits.dtype, torch.float32))
    return softmax * (grad_softmax - (grad_softmax * softmax).sum(dim, keepdim=True))


def _soft_label_gradient(
    grad_loss: Tensor, logits: Tensor, weight: Tensor | None, dim: int, smoothing: float, reduction: str
) -> Tensor:
    if reduction == "none":
        grad_loss = grad_loss.unsqueeze(dim)
    elif reduction == "mean":
        grad_loss = grad_loss / (logits.numel() // logits.shape[dim])
    grad = logits.log_softmax(dim, dtype=grad_loss.dtype) * (grad_loss * (smoothing - 1))
    weight = portable_cross_entropy.along_classes(weight, grad, dim)
    return grad if weight is None else torch.where(weight != 0, grad * weight, 0)


def _check_soft_labels(logits: Tensor, target: Tensor, ignore_index: int) -> None:
    if target.shape != logits.shape:
        raise ValueError(
            f"a {target.dtype} target holds soft labels and must have the logits' shape {tuple(logits.shape)}, "
            f"not {tuple(target.shape)}; class indices must be integers"
        )
    if ignore_index >= 0:
        raise ValueError(f"ignore_index={ignore_index} needs class indices, but target holds soft labels")
    check_device("target", target, logits)


def _check_weight(logits: Tensor, weight: Tensor, dim: int) -> None:
    if not weight.is_floating_point():
        raise TypeError(f"weight must be floating-point, not {weight.dtype}")
    if weight.shape != (logits.shape[dim],):
        raise ValueError(f"weight must have shape ({logits.shape[dim]},), one per class, not {tuple(weight.shape)}")
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("the loss is not differentiable in the class weights: pass weight.detach()")
    check_device("weight", weight, logits)

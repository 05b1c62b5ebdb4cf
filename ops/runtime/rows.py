"""Argument checks shared by the ops that treat logits as rows of class scores."""

import torch
from torch import Tensor

_LOGIT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NO_LABEL = 1 - 2**31  # it fits in int32, as other values of ignore_index do, so no kernel is compiled again


def class_axis(logits: Tensor, dim: int) -> int:
    """Checks the logits, and gives their class axis counted from the front."""
    if logits.dtype not in _LOGIT_TYPES:
        raise TypeError(f"logits must be float16, bfloat16, float32 or float64, not {logits.dtype}")
    if logits.ndim == 1 and dim == 1:  # a single row with no batch axis, as F.cross_entropy allows
        dim = 0
    if not -logits.ndim <= dim < logits.ndim:
        raise ValueError(f"logits of shape {tuple(logits.shape)} have no class axis dim={dim}")
    if logits.shape[dim] == 0:
        raise ValueError(f"logits of shape {tuple(logits.shape)} have no classes along dim={dim}")
    return dim % logits.ndim


def shape_of_rows(logits: Tensor, dim: int) -> tuple[int, ...]:
    shape = tuple(logits.shape)
    return shape[:dim] + shape[dim + 1 :]


def checked_labels(logits: Tensor, target: Tensor, dim: int) -> Tensor:
    """`target` as int64 class indices, one for each row. Their values are not checked: that would be a host read.

    It may keep the class axis with size 1, as in Paddle, or lack the logits' last axes of size 1, as in Chainer.
    """
    if target.dtype not in _LABEL_TYPES:
        raise TypeError(f"target must hold integer class indices, not {target.dtype}")
    shape, rows = tuple(target.shape), shape_of_rows(logits, dim)
    if shape != rows:
        with_class_axis = (*rows[:dim], 1, *rows[dim:])
        padded = shape + (1,) * (len(rows) - len(shape))
        if shape != with_class_axis and not (shape and padded == rows):
            raise ValueError(
                f"logits of shape {tuple(logits.shape)} with classes along dim={dim} need class indices of shape "
                f"{rows} or {with_class_axis}, but target has shape {shape}"
            )
        target = target.reshape(rows)
    check_device("target", target, logits)
    return target if target.dtype == torch.int64 else target.long()


def ignored_label(ignore_index: int | None) -> int:
    return _NO_LABEL if ignore_index is None else ignore_index


def check_device(name: str, tensor: Tensor, logits: Tensor) -> None:
    if tensor.device != logits.device:
        raise ValueError(f"{name} is on {tensor.device}, but the logits are on {logits.device}")


def check_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")

"""What a fused optimizer hands to either form of its step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = dict[str, Any]  # an entry of an optimizer's `param_groups`

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Momentum(NamedTuple):
    """A parameter's momentum. It is written in place, so that a captured graph keeps pointing at it."""

    buffer: Tensor  # with the parameter's strides, and zero until the first update
    updates: Tensor  # so far, in fp32 as torch counts them. Only the device knows which steps were skipped
    variance: Tensor | None = None  # Adam's running mean of squared gradients


class Slot(NamedTuple):
    param: Tensor
    group: int
    momentum: Momentum | None
    average: Tensor | None  # with the parameter's strides


@dataclass
class DynamicScale:
    """A loss scale and the settings of its update."""

    value: Tensor
    overflowed: Tensor
    skipped_steps: Tensor
    clean_steps: Tensor  # since the last overflow or growth
    growth_interval: int
    minimum: float
    maximum: float
    growth_factor: float = 2.0
    backoff_factor: float = 0.5


class Scaling(NamedTuple):
    """How a step's gradients are scaled, and who looks for overflow."""

    loss_scale: Tensor | None
    found_inf: Tensor | None  # from GradScaler: nonzero after an overflow
    dynamic: DynamicScale | None  # LossScaler's state: the step itself checks the gradients and updates the scale
    max_grad_norm: float | None
    exact_clip: bool  # divide by the norm itself, without CLIP_EPSILON
    grad_norm: Tensor | None  # receives the unscaled gradients' norm, before clipping


class Settings(NamedTuple):
    """A parameter group's row on the device. Each rule reads the columns that it needs."""

    lr: float = 0.0
    weight_decay: float = 0.0  # added to the gradient
    decoupled_decay: float = 0.0  # added to the update, so that it stays out of the momentum
    keeps_state: float = True
    momentum: float = 0.0
    gain: float = 1.0  # the gradient's weight in the momentum
    nesterov: float = False
    beta2: float = 0.0
    variance_gain: float = 0.0  # 1 - beta2, which would lose digits if the device subtracted
    log_beta1: float = 0.0
    log_beta2: float = 0.0
    eps: float = 0.0
    trust: float = 0.0  # the coefficient of the trust ratio, or 0 for a ratio of 1


def sgd_settings(group: Group) -> Settings:
    decay, is_decoupled = group["weight_decay"], group.get("decoupled_weight_decay")
    return Settings(
        weight_decay=0.0 if is_decoupled else decay,
        decoupled_decay=decay if is_decoupled else 0.0,
        keeps_state=group["momentum"] != 0,
        momentum=group["momentum"],
        gain=1.0 - group["dampening"],
        nesterov=group["nesterov"],
    )


class Hyperparameters:
    """A row on the device for each parameter group, so that a captured step follows the schedule."""

    def __init__(self, group_count: int, device: torch.device) -> None:
        self.table = torch.empty((group_count, len(Settings._fields)), dtype=torch.float32, device=device)
        self._sent: list[tuple[float, ...]] = []

    def send(self, groups: list[Group], settings_of: Callable[[Group], Settings]) -> None:
        rates = (0.0 if isinstance(group["lr"], Tensor) else group["lr"] for group in groups)
        rows = [tuple(map(float, settings_of(group)._replace(lr=lr))) for group, lr in zip(groups, rates, strict=True)]
        if rows != self._sent:
            upload(self.table, rows)
            self._sent = rows
        for index, group in enumerate(groups):
            if isinstance(group["lr"], Tensor):
                self.table[index, 0].copy_(group["lr"].detach().reshape(()), non_blocking=True)
                self._sent = []


def upload(target: Tensor, values: Any) -> Tensor:
    """Copies host values into `target` without waiting. Not for use under capture.

    Each call pins its own source, since the host may be steps ahead of the device. torch's allocator reuses that
    memory once the copy has run.
    """
    source = torch.tensor(values, dtype=target.dtype, device="cpu")
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

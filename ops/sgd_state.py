"""What FusedSGD hands to either form of its step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Momentum(NamedTuple):
    """A parameter's momentum. It is written in place, so that a captured graph keeps pointing at it."""

    buffer: Tensor  # with the parameter's strides, and zero until the first update
    # Updates so far, counted up to 2. The first is not dampened, and only the device knows which step that was.
    updates: Tensor


class Slot(NamedTuple):
    param: Tensor
    group: int
    momentum: Momentum | None
    average: Tensor | None = None  # with the parameter's strides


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
    """How a step's gradients are scaled, and who looks for overflow. Everything is optional."""

    loss_scale: Tensor | None
    found_inf: Tensor | None  # from GradScaler: nonzero after an overflow
    dynamic: DynamicScale | None  # LossScaler's state: the step itself checks the gradients and updates the scale
    max_grad_norm: float | None


class Hyperparameters:
    """A row on the device for each parameter group, so that a captured step follows the schedule."""

    COLUMNS = ("lr", "weight_decay", "momentum", "1 - dampening", "nesterov")

    def __init__(self, group_count: int, device: torch.device) -> None:
        self.table = torch.empty((group_count, len(self.COLUMNS)), dtype=torch.float32, device=device)
        self._sent: list[tuple[float, ...]] = []

    def send(self, groups: list[dict[str, Any]]) -> None:
        rows: list[tuple[float, ...]] = [
            (
                0.0 if isinstance(group["lr"], Tensor) else float(group["lr"]),
                float(group["weight_decay"]),
                float(group["momentum"]),
                1.0 - group["dampening"],
                float(group["nesterov"]),
            )
            for group in groups
        ]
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

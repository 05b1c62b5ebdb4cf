"""Dynamic loss scaling whose overflow check and update run inside the optimizer's step."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.runtime.optimizer import FusedOptimizer
from halfstep.ops.sgd_state import DynamicScale


class LossScaler:
    """Halves the scale at each overflow, and doubles it after a run of clean steps.

    `scaler.scale(loss).backward(); scaler.step(optimizer)` is the whole protocol: there is no `update()`.

    Args:
        device: That of the parameters.
        init_scale: The first scale.
        growth_interval: The number of clean steps in a row after which it doubles.
        min_scale, max_scale: Its limits.
    """

    _stepped: tuple[int, ...] | None = None  # the id of any optimizer that has stepped on the latest scaled loss

    def __init__(
        self,
        device: torch.device | str,
        *,
        init_scale: float = 65536.0,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
    ) -> None:
        if not 0 < min_scale <= init_scale <= max_scale <= torch.finfo(torch.float32).max:
            raise ValueError(
                "the loss scale needs 0 < min_scale <= init_scale <= max_scale, all finite in float32, "
                f"but they are {min_scale}, {init_scale} and {max_scale}"
            )
        if growth_interval < 1:
            raise ValueError(f"growth_interval must be at least 1, but is {growth_interval}")
        self._state = DynamicScale(
            value=torch.full((), init_scale, dtype=torch.float32, device=device),
            overflowed=torch.zeros((), dtype=torch.bool, device=device),
            skipped_steps=torch.zeros((), dtype=torch.int64, device=device),
            clean_steps=torch.zeros((), dtype=torch.int64, device=device),
            growth_interval=int(growth_interval),
            minimum=float(min_scale),
            maximum=float(max_scale),
        )

    @property
    def loss_scale(self) -> Tensor:
        """The scale for the next backward pass."""
        return self._state.value

    @property
    def overflowed(self) -> Tensor:
        """Whether the last step was skipped."""
        return self._state.overflowed

    @property
    def skipped_steps(self) -> Tensor:
        return self._state.skipped_steps

    def scale(self, loss: Tensor) -> Tensor:
        self._stepped = ()
        return loss.float() * self._state.value  # the default scale is itself too large for fp16

    def step(self, optimizer: FusedOptimizer) -> None:
        """Unscales, clips and applies the gradients unless one is inf or NaN, and updates the scale."""
        if not isinstance(optimizer, FusedOptimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"LossScaler steps halfstep's fused optimizers; use torch.amp.GradScaler with {kind}")
        if self._stepped and id(optimizer) not in self._stepped:
            raise RuntimeError(
                "another optimizer's step has moved the scale since these gradients were scaled: "
                "give one optimizer all the parameter groups, or use torch.amp.GradScaler"
            )
        optimizer.step(dynamic_scale=self._state)
        if self._stepped is not None:
            self._stepped = (id(optimizer),)

    def state_dict(self) -> dict[str, Any]:
        """GradScaler's entries, and "skipped_steps". Waits for the device."""
        state = self._state
        return {
            "scale": state.value.item(),
            "growth_factor": state.growth_factor,
            "backoff_factor": state.backoff_factor,
            "growth_interval": state.growth_interval,
            "_growth_tracker": state.clean_steps.item(),
            "skipped_steps": state.skipped_steps.item(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Writes into the existing tensors, so a captured graph stays valid. The scale is clamped to the limits."""
        missing = {"scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"} - set(state_dict)
        if missing:
            raise ValueError(f"the scaler's state lacks {sorted(missing)}; a disabled GradScaler saves none")
        state = self._state
        state.value.fill_(min(max(state_dict["scale"], state.minimum), state.maximum))
        state.overflowed.fill_(False)
        state.skipped_steps.fill_(state_dict.get("skipped_steps", 0))
        state.clean_steps.fill_(state_dict["_growth_tracker"])
        state.growth_factor = float(state_dict["growth_factor"])
        state.backoff_factor = float(state_dict["backoff_factor"])
        state.growth_interval = int(state_dict["growth_interval"])

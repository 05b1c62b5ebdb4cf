"""Loss scaling and the optimizer step behind one interface, on the fused path and on the stock one."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

import ops
from engine.config import PrecisionConfig


class Updater(ABC):
    optimizer: torch.optim.Optimizer

    def set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    @abstractmethod
    def scale(self, loss: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self) -> None:
        """Updates the weights unless the gradients overflowed, and then the loss scale."""

    @abstractmethod
    def scaler_state(self) -> dict[str, Any]:
        """GradScaler's state and `skipped_steps`; empty without loss scaling. It waits for the device."""

    @abstractmethod
    def load_scaler_state(self, state: dict[str, Any]) -> None: ...


class FusedUpdater(Updater):
    optimizer: ops.FusedSGD

    def __init__(self, optimizer: ops.FusedSGD, precision: PrecisionConfig, device: torch.device) -> None:
        self.optimizer = optimizer
        self.scaler = (
            ops.LossScaler(device, init_scale=precision.initial_scale, growth_interval=precision.growth_interval)
            if precision.loss_scaling
            else None
        )

    def set_lr(self, lr: float) -> None:
        super().set_lr(lr)
        self.optimizer.sync_hyperparameters()  # a replayed step cannot do this for itself

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss

    def step(self) -> None:
        if self.scaler:
            self.scaler.step(self.optimizer)
        else:
            self.optimizer.step()

    def scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state)


class StockUpdater(Updater):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        precision: PrecisionConfig,
        device: torch.device,
        max_grad_norm: float | None,
    ) -> None:
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.scaler = torch.amp.GradScaler(
            device.type,
            init_scale=precision.initial_scale,
            growth_interval=precision.growth_interval,
            enabled=precision.loss_scaling,
        )
        # GradScaler does not say when it skips, but it then never calls the optimizer.
        self.skipped_steps = 0
        self._stepped = False
        optimizer.register_step_post_hook(lambda *_: setattr(self, "_stepped", True))

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss)

    def step(self) -> None:
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self._stepped = False
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.skipped_steps += not self._stepped

    def scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict() | {"skipped_steps": self.skipped_steps} if self.scaler.is_enabled() else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state)
        self.skipped_steps = state.get("skipped_steps", 0)

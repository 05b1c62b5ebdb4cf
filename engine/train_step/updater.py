"""Loss scaling and the optimizer step behind one interface, on the fused path and on the stock one."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.engine.config import Config, PrecisionConfig
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.parameter_groups import parameter_groups
from halfstep.engine.train_step.registry import OPTIMIZERS
from halfstep.models.weights import classifier_keys
from halfstep.ops.runtime.optimizer import FusedOptimizer


class Updater(ABC):
    optimizer: torch.optim.Optimizer
    grad_norm: Tensor  # unscaled and before clipping, at the latest step that measured it
    measures_norm = False  # set for the steps that are logged, since it costs a pass over the gradients

    def set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_factor", 1)

    @abstractmethod
    def scale(self, loss: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self) -> Tensor | bool:
        """Updates the weights unless the gradients overflowed, then the loss scale. Returns whether they overflowed."""

    @abstractmethod
    def scaler_state(self) -> dict[str, Any]:
        """GradScaler's state, `skipped_steps` and `skips_in_a_row`, or nothing. It waits for the device."""

    @abstractmethod
    def load_scaler_state(self, state: dict[str, Any]) -> None: ...

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """Loads only the per-parameter state. Group settings differ between optimizers, and come from the config."""
        own = self.optimizer.state_dict()["param_groups"]
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        # Copy into each weight's memory layout: torch would keep the given tensors, and fall off its fast path.
        moments = {
            index: {name: _copy_like(parameters[index], value) for name, value in entry.items()}
            for index, entry in state["state"].items()
        }
        self.optimizer.load_state_dict({"state": moments, "param_groups": own})


def make_updater(model: nn.Module, opset: OpSet, config: Config) -> Updater:
    optim, make = config.optim, opset.forms["optimizer"]
    classifier = classifier_keys(config.model.architecture) if config.model.name == "timm" else ()
    groups, arguments = parameter_groups(model, optim, classifier), OPTIMIZERS[optim.name].arguments(optim)
    if opset.choices["optimizer"] == "fused":
        optimizer = make(groups, optim.lr, **arguments, max_grad_norm=optim.max_grad_norm)
        return FusedUpdater(optimizer, config.precision, opset.device)
    return StockUpdater(make(groups, optim.lr, **arguments), config.precision, opset.device, optim.max_grad_norm)


def _copy_like(parameter: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value.clone()


class FusedUpdater(Updater):
    optimizer: FusedOptimizer

    def __init__(self, optimizer: FusedOptimizer, precision: PrecisionConfig, device: torch.device) -> None:
        self.optimizer = optimizer
        self.grad_norm = torch.zeros((), device=device)
        self._skips_in_a_row = torch.zeros((), dtype=torch.int64, device=device)
        self.scaler = None
        if precision.loss_scaling:
            self.scaler = ops.LossScaler(
                device,
                init_scale=precision.initial_scale,
                growth_interval=precision.growth_interval,
                min_scale=precision.min_scale,
                max_scale=precision.max_scale,
            )

    def set_lr(self, lr: float) -> None:
        super().set_lr(lr)
        self.optimizer.sync_hyperparameters()  # a replayed step cannot do this for itself

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss

    def step(self) -> Tensor | bool:
        # A graph cannot change its mind, and with a loss scale the kernels measure the gradients anyway.
        self.optimizer.grad_norm = self.grad_norm if self.measures_norm or not self.grad_norm.is_cpu else None
        if self.scaler is None:
            self.optimizer.step()
            return False
        self.scaler.step(self.optimizer)
        skipped, streak = self.scaler.overflowed, self._skips_in_a_row
        torch.addcmul(skipped, streak, skipped, out=streak)  # (streak + 1) * skipped, in one launch
        return skipped

    def scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict() | {"skips_in_a_row": self._skips_in_a_row.item()} if self.scaler else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state)
            self._skips_in_a_row.fill_(state["skips_in_a_row"])


class StockUpdater(Updater):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        precision: PrecisionConfig,
        device: torch.device,
        max_grad_norm: float | None,
    ) -> None:
        self.optimizer = optimizer
        self.max_grad_norm, self.grad_norm = max_grad_norm, torch.zeros((), device=device)
        self._limits = precision.min_scale, precision.max_scale
        self.scaler = torch.amp.GradScaler(
            device.type,
            init_scale=precision.initial_scale,
            growth_interval=precision.growth_interval,
            enabled=precision.loss_scaling,
        )
        self._skips: dict[str, Tensor | int] = {"skipped_steps": 0, "skips_in_a_row": 0}
        self._skipped: Tensor | bool = False
        optimizer.register_step_pre_hook(self._note_step)

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss)

    def step(self) -> Tensor | bool:
        parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            self.grad_norm = torch.nn.utils.clip_grad_norm_(list(parameters), self.max_grad_norm)
        elif self.measures_norm:
            scaled = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
            self.grad_norm = scaled / self.scaler.scale(torch.ones_like(scaled))
        self._skipped = True
        self.scaler.step(self.optimizer)
        self.scaler.update()
        # GradScaler has no limits, and its public getter would wait for the device.
        if (scale := getattr(self.scaler, "_scale", None)) is not None:
            scale.clamp_(*self._limits)
        total, streak = self._skips.values()
        self._skips = {"skipped_steps": total + self._skipped, "skips_in_a_row": (streak + 1) * self._skipped}
        return self._skipped

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Detects skips, which GradScaler hides: it either omits this call, or gives a fused optimizer `found_inf`."""
        found_inf = getattr(optimizer, "found_inf", None)
        self._skipped = False if found_inf is None else found_inf > 0

    def scaler_state(self) -> dict[str, Any]:
        skips = {name: int(count) for name, count in self._skips.items()}
        return self.scaler.state_dict() | skips if self.scaler.is_enabled() else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.scaler.is_enabled():
            self.scaler.load_state_dict(state)
            self._skips = {name: state[name] for name in self._skips}

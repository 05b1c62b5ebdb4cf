"""The check of the optimizer step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.config import OptimConfig
from halfstep.engine.train_step.moving_average import MovingAverage
from halfstep.engine.train_step.registry import OPTIMIZERS
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops.runtime.compare import Record, Results

EMA_RATE = 0.25  # of the audited step
_QUANTITIES = {"weight": "weight", "momentum_buffer": "momentum", "exp_avg": "momentum", "exp_avg_sq": "variance"}

State = dict[str, Tensor]  # a weight, and what the optimizer keeps for it


def tap_optimizer(train_step: TrainStep, _batch: Batch, record: Record) -> None:
    optimizer, optim = train_step.updater.optimizer, train_step.config.optim
    names = {parameter: name for name, parameter in train_step.model.named_parameters()}
    loss_scale = train_step.updater.scaler_state().get("scale", 1.0)

    def state_of(parameter: Tensor) -> State:
        return {"weight": parameter.detach(), **optimizer.state.get(parameter, {})}

    # The copies stay on the host and move to the device one at a time, to save device memory.
    before = {each: {key: value.to("cpu", copy=True) for key, value in state_of(each).items()} for each in names}
    grads: dict[Tensor, Tensor] = {}

    def copy_gradients(*_: object) -> None:
        """The step may unscale them in place."""
        for parameter in names:
            if parameter.grad is not None:
                grads[parameter] = parameter.grad.to("cpu", copy=True)

    @torch.no_grad()
    def check(*_: object) -> None:
        if not all(grad.isfinite().all() for grad in grads.values()):
            return
        stock_factor, exact_factor = (
            _gradient_factor(grads.values(), loss_scale, optim, dtype) for dtype in (torch.float32, torch.float64)
        )
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                old, grad = before.pop(parameter), grads.pop(parameter).to(parameter.device)
                stock = _stock_step(optim, old, grad * stock_factor, group)
                exact = _stock_step(optim, old, grad.double() * exact_factor, group)
                # With every term made positive, the same step gives the magnitude of the terms summed into each result.
                sizes = {key: value.abs() for key, value in old.items()}
                terms = _stock_step(optim, sizes, grad.abs() * stock_factor, group | {"lr": -group["lr"]})
                for key, fused in state_of(parameter).items():
                    if key in _QUANTITIES:
                        record(Results(_QUANTITIES[key], fused, stock[key], exact[key], terms[key], names[parameter]))

    optimizer.register_step_pre_hook(copy_gradients)
    optimizer.register_step_post_hook(check)
    if train_step.average:
        _tap_average(train_step, train_step.average, record)


def _tap_average(train_step: TrainStep, average: MovingAverage, record: Record) -> None:
    names = ["running statistics", *(name for name, _ in train_step.model.named_parameters())]
    averages, update = [average.moments, *average.weights.values()], average.update
    before = [tensor.to("cpu", copy=True) for tensor in averages]

    @torch.no_grad()
    def checked_update(skipped: Tensor | bool) -> None:
        update(skipped)
        latest = [] if skipped else [train_step.statistics.flat(), *average.weights]
        for name, fused, old, new in zip(names, averages, before, latest, strict=False):
            old = old.to(new.device)
            stock, exact = old.lerp(new, EMA_RATE), old.double().lerp(new.double(), EMA_RATE)
            record(Results("moving average", fused, stock, exact, old.abs() + new.abs(), name))

    average.update = checked_update  # type: ignore[method-assign]


def _gradient_factor(
    grads: Iterable[Tensor], loss_scale: float, optim: OptimConfig, dtype: torch.dtype
) -> Tensor | float:
    """The factor that unscales and clips the gradients."""
    if optim.max_grad_norm is None:
        return 1 / loss_scale
    norm = torch.stack([(grad.to(dtype) / loss_scale).norm() for grad in grads]).norm()
    epsilon = 0 if optim.name == "lamb" else 1e-6  # as in timm, and in clip_grad_norm_
    return (optim.max_grad_norm / (norm + epsilon)).clamp(max=1) / loss_scale


def _stock_step(optim: OptimConfig, state: State, grad: Tensor, group: dict[str, Any]) -> State:
    """The state after a step of the stock twin, in the type of `grad`."""
    kept = {
        key: value.to(grad.device, grad.dtype if key != "step" else None, copy=True) for key, value in state.items()
    }
    weight, row = kept.pop("weight"), OPTIMIZERS[optim.name]
    twin = row.forms["reference"]([weight], 0.0, **row.arguments(optim))
    twin.param_groups[0].update(lr=group["lr"], weight_decay=group["weight_decay"])
    twin.state[weight], weight.grad = kept, torch.empty_like(weight).copy_(grad)
    twin.step()
    return {"weight": weight, **twin.state[weight]}

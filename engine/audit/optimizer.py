"""The check of the optimizer step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from halfstep.data.batches import Batch
from halfstep.engine.audit.compare import Record, Results
from halfstep.engine.train_step.moving_average import MovingAverage
from halfstep.engine.train_step.step import TrainStep

EMA_RATE = 0.25  # of the audited step


def tap_optimizer(train_step: TrainStep, _batch: Batch, record: Record) -> None:
    optimizer, max_grad_norm = train_step.updater.optimizer, train_step.config.optim.max_grad_norm
    names = {parameter: name for name, parameter in train_step.model.named_parameters()}
    loss_scale = train_step.updater.scaler_state().get("scale", 1.0)

    def state_of(parameter: Tensor) -> list[Tensor]:
        momentum = optimizer.state.get(parameter, {}).get("momentum_buffer")
        return [parameter.detach()] if momentum is None else [parameter.detach(), momentum]

    # The copies stay on the host and move to the device one at a time, to save device memory.
    before = {parameter: [tensor.to("cpu", copy=True) for tensor in state_of(parameter)] for parameter in names}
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
            _gradient_factor(grads.values(), loss_scale, max_grad_norm, dtype)
            for dtype in (torch.float32, torch.float64)
        )
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                *old, grad = (tensor.to(parameter.device) for tensor in (*before.pop(parameter), grads.pop(parameter)))
                stock = _stock_step(old, grad * stock_factor, group)
                exact = _stock_step(old, grad.double() * exact_factor, group)
                # With every term made positive, the same step gives the magnitude of the terms summed into each result.
                sizes = [tensor.abs() for tensor in old]
                terms = _stock_step(sizes, grad.abs() * stock_factor, group | {"lr": -group["lr"]})
                quantities = zip(("weight", "momentum"), state_of(parameter), stock, exact, terms, strict=False)
                for quantity, fused, stock_result, exact_result, size in quantities:
                    record(Results(quantity, fused, stock_result, exact_result, size, names[parameter]))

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
    grads: Iterable[Tensor], loss_scale: float, max_norm: float | None, dtype: torch.dtype
) -> Tensor | float:
    """The factor that unscales and clips the gradients."""
    if max_norm is None:
        return 1 / loss_scale
    norm = torch.stack([(grad.to(dtype) / loss_scale).norm() for grad in grads]).norm()
    return (max_norm / (norm + 1e-6)).clamp(max=1) / loss_scale


def _stock_step(state: list[Tensor], grad: Tensor, group: dict[str, Any]) -> list[Tensor]:
    """The weight and any momentum after torch's SGD step, in the type of `grad`."""
    weight, *momentum = (tensor.to(grad.dtype, copy=True) for tensor in state)
    settings = {key: group[key] for key in ("lr", "momentum", "dampening", "weight_decay", "nesterov")}
    buffers: list[Tensor | None] = [*momentum]
    sgd([weight], [grad], buffers, maximize=False, foreach=False, **settings)
    return [weight, *momentum]

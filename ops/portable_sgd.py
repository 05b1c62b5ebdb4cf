"""FusedSGD's step in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .memory_layout import flat_runs
from .sgd_state import CLIP_EPSILON, DynamicScale, Scaling, Slot


def step(
    slots: list[Slot], grads: list[Tensor | None], groups: list[dict[str, Any]], table: Tensor, scaling: Scaling
) -> None:
    runs = (run for grad in grads if grad is not None and grad.numel() for run in flat_runs(grad))
    skip, multiplier = _plan(list(runs), scaling, table.device)
    counters = []
    for slot, grad in zip(slots, grads, strict=True):
        if grad is None:
            continue
        group = groups[slot.group]
        if grad.is_cpu:
            _update_on_cpu(slot, grad, multiplier, group, skip)
        else:
            _update_from_table(slot, grad, multiplier, table[slot.group], skip)
        if slot.momentum is not None and group["momentum"] != 0:
            counters.append(slot.momentum.updates)
    if counters:
        torch._foreach_add_(counters, [(~skip).int()] * len(counters))
        torch._foreach_clamp_max_(counters, 2)


def _plan(grads: list[Tensor], scaling: Scaling, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Whether to skip the step, and what to multiply the gradients by, if anything. Moves the loss scale."""
    skip = torch.zeros((), dtype=torch.bool, device=device) if scaling.found_inf is None else scaling.found_inf != 0
    multiplier = None if scaling.loss_scale is None else scaling.loss_scale.reciprocal()
    if scaling.dynamic is not None:
        if grads:
            skip = _any_overflow(grads, scaling.dynamic.value)
        _move_scale(scaling.dynamic, skip)
    if scaling.max_grad_norm is not None and grads:
        clip = (scaling.max_grad_norm / (_global_norm(grads, multiplier) + CLIP_EPSILON)).clamp(max=1)
        multiplier = clip if multiplier is None else multiplier * clip
    return skip, multiplier


def _update_on_cpu(slot: Slot, grad: Tensor, multiplier: Tensor | None, group: dict[str, Any], skip: Tensor) -> None:
    """Through torch's fused update, which takes host values: a CPU has no graph to freeze them."""
    tensors = [slot.param, grad]
    variants = [(0.0, skip)]  # a dampening, and when not to apply it
    if slot.momentum is not None and group["momentum"] != 0:
        tensors.append(slot.momentum.buffer)
        if group["dampening"] != 0:
            first = slot.momentum.updates == 0
            variants = [(0.0, skip | ~first), (group["dampening"], skip | first)]
    for param_run, grad_run, *buffer_run in zip(*map(flat_runs, tensors), strict=True):
        if multiplier is not None:  # given the scale instead, torch would write the result back to `.grad`
            grad_run = grad_run * multiplier
        for dampening, unless in variants:
            torch._fused_sgd_(
                [param_run],
                [grad_run],
                buffer_run,
                lr=group["lr"],
                momentum=group["momentum"],
                dampening=dampening,
                weight_decay=group["weight_decay"],
                nesterov=group["nesterov"],
                maximize=False,
                is_first_step=False,  # the buffer starts at zero, so a first step is just an undampened one
                found_inf=unless.float(),
            )


def _update_from_table(slot: Slot, grad: Tensor, multiplier: Tensor | None, row: Tensor, skip: Tensor) -> None:
    param, _, momentum = slot
    lr, weight_decay, decay, gain, nesterov = row.unbind()
    direction = torch.addcmul(grad if multiplier is None else grad * multiplier, param, weight_decay)
    if momentum is not None:
        unused = decay == 0
        gain = torch.where(unused | (momentum.updates == 0), 1, gain)
        velocity = (momentum.buffer * decay).addcmul_(direction, gain)
        torch.where(skip | unused, momentum.buffer, velocity, out=momentum.buffer)
        direction = torch.where(nesterov != 0, torch.addcmul(direction, velocity, decay), velocity)
    torch.where(skip, param, torch.addcmul(param, direction, lr, value=-1), out=param)


def _any_overflow(grads: list[Tensor], loss_scale: Tensor) -> Tensor:
    """The extremes show any inf or NaN in one read, and unlike a sum they cannot overflow by themselves."""
    extremes = torch.stack([extreme for grad in grads for extreme in grad.aminmax()])
    return ~(extremes / loss_scale).isfinite().all()


def _global_norm(grads: list[Tensor], multiplier: Tensor | None) -> Tensor:
    squares = (grad.square() if multiplier is None else (grad * multiplier).square_() for grad in grads)
    return torch.stack([square.sum() for square in squares]).sum().sqrt()


def _move_scale(scale: DynamicScale, overflowed: Tensor) -> None:
    clean_steps = torch.where(overflowed, 0, scale.clean_steps + 1)
    grows = clean_steps >= scale.growth_interval
    moved = torch.where(grows, scale.value * scale.growth_factor, scale.value)
    moved = torch.where(overflowed, scale.value * scale.backoff_factor, moved)
    scale.value.copy_(moved.clamp(scale.minimum, scale.maximum))
    scale.clean_steps.copy_(torch.where(grows, 0, clean_steps))
    scale.overflowed.copy_(overflowed)
    scale.skipped_steps.add_(overflowed)

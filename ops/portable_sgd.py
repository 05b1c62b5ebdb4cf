"""FusedSGD's step in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.memory_layout import flat_runs
from halfstep.ops.sgd_state import CLIP_EPSILON, DynamicScale, Scaling, Slot


def step(
    slots: list[Slot],
    grads: list[Tensor | None],
    groups: list[dict[str, Any]],
    table: Tensor,
    scaling: Scaling,
    average_rate: Tensor | None,
) -> None:
    runs = (run for grad in grads if grad is not None and grad.numel() for run in flat_runs(grad))
    skip, multiplier = _plan(list(runs), scaling, table.device)
    members: list[list[tuple[Slot, Tensor]]] = [[] for _ in groups]
    for slot, grad in zip(slots, grads, strict=True):
        if grad is not None:
            members[slot.group].append((slot, grad))
    counters = []
    for index, (group, pairs) in enumerate(zip(groups, members, strict=True)):
        if not table.is_cpu:
            for slot, grad in pairs:
                _update_from_table(slot, grad, multiplier, table[index], skip)
        elif pairs:
            _update_on_cpu(pairs, multiplier, group, skip)
        if group["momentum"] != 0:
            counters += [slot.momentum.updates for slot, _ in pairs if slot.momentum is not None]
    if counters:
        torch._foreach_add_(counters, [(~skip).int()] * len(counters))
        torch._foreach_clamp_max_(counters, 2)
    averaged = [(slot.average, slot.param) for pairs in members for slot, _ in pairs if slot.average is not None]
    if averaged and average_rate is not None:
        averages, params = zip(*averaged, strict=True)
        torch._foreach_lerp_(averages, params, [average_rate * ~skip] * len(params))


def _plan(grads: list[Tensor], scaling: Scaling, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Whether to skip the step, and what to multiply the gradients by, if anything. Updates the loss scale."""
    skip = torch.zeros((), dtype=torch.bool, device=device) if scaling.found_inf is None else scaling.found_inf != 0
    multiplier = None if scaling.loss_scale is None else scaling.loss_scale.reciprocal()
    if scaling.dynamic is not None:
        if grads:
            skip = _any_overflow(grads, scaling.dynamic.value)
        _update_scale(scaling.dynamic, skip)
    if scaling.max_grad_norm is not None and grads:
        clip = (scaling.max_grad_norm / (_global_norm(grads, multiplier) + CLIP_EPSILON)).clamp(max=1)
        multiplier = clip if multiplier is None else multiplier * clip
    return skip, multiplier


def _update_on_cpu(
    pairs: list[tuple[Slot, Tensor]], multiplier: Tensor | None, group: dict[str, Any], skip: Tensor
) -> None:
    """Through torch's fused update, which takes host values: a CPU has no graph to freeze them.

    It writes the multiplied gradients back, which costs much less than a temporary for each.
    """
    params, grads = [slot.param for slot, _ in pairs], [grad for _, grad in pairs]
    momenta = [slot.momentum for slot, _ in pairs if slot.momentum is not None and group["momentum"] != 0]

    def update(part: slice, dampening: float, unless: Tensor) -> None:
        torch._fused_sgd_(
            params[part],
            grads[part],
            [momentum.buffer for momentum in momenta[part]],
            lr=group["lr"],
            momentum=group["momentum"],
            dampening=dampening,
            weight_decay=group["weight_decay"],
            nesterov=group["nesterov"],
            maximize=False,
            is_first_step=False,  # the buffer starts at zero, so a first step is just an undampened one
            grad_scale=None if multiplier is None else multiplier.reciprocal(),
            found_inf=unless.float(),
        )

    if not momenta or group["dampening"] == 0:
        update(slice(None), 0.0, skip)
        return
    for index, momentum in enumerate(momenta):
        first = momentum.updates == 0
        update(slice(index, index + 1), 0.0, skip | ~first)
        update(slice(index, index + 1), group["dampening"], skip | first)


def _update_from_table(slot: Slot, grad: Tensor, multiplier: Tensor | None, row: Tensor, skip: Tensor) -> None:
    param, momentum = slot.param, slot.momentum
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


def _update_scale(scale: DynamicScale, overflowed: Tensor) -> None:
    clean_steps = torch.where(overflowed, 0, scale.clean_steps + 1)
    grows = clean_steps >= scale.growth_interval
    moved = torch.where(grows, scale.value * scale.growth_factor, scale.value)
    moved = torch.where(overflowed, scale.value * scale.backoff_factor, moved)
    scale.value.copy_(moved.clamp(scale.minimum, scale.maximum))
    scale.clean_steps.copy_(torch.where(grows, 0, clean_steps))
    scale.overflowed.copy_(overflowed)
    scale.skipped_steps.add_(overflowed)

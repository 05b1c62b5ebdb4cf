"""A fused optimizer's step in plain PyTorch, and SGD's rule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.runtime.memory_layout import flat_runs
from halfstep.ops.sgd_state import CLIP_EPSILON, DynamicScale, Group, Scaling, Settings, Slot, sgd_settings

Pairs = list[tuple[Slot, Tensor]]  # each parameter of a group that has a gradient, with that gradient
# A rule updates a group, given the gradients' multiplier if any, the group, its row of Settings, and whether to skip.
Rule = Callable[[Pairs, Tensor | None, Group, Tensor, Tensor], None]


def sgd_rule(pairs: Pairs, multiplier: Tensor | None, group: Group, row: Tensor, skip: Tensor) -> None:
    if row.is_cpu:
        _update_on_cpu(pairs, multiplier, group, skip)
    else:
        for slot, grad in pairs:
            _update_from_table(slot, grad, multiplier, row, skip)


def step(
    slots: list[Slot],
    grads: list[Tensor | None],
    groups: list[Group],
    table: Tensor,
    scaling: Scaling,
    average_rate: Tensor | None,
    rule: Rule,
) -> None:
    runs = (run for grad in grads if grad is not None and grad.numel() for run in flat_runs(grad))
    skip, multiplier = _plan(list(runs), scaling, table.device)
    members: list[Pairs] = [[] for _ in groups]
    for slot, grad in zip(slots, grads, strict=True):
        if grad is not None:
            members[slot.group].append((slot, grad))
    for group, row, pairs in zip(groups, table, members, strict=True):
        counters = [slot.momentum.updates for slot, _ in pairs if slot.momentum is not None]
        if counters:
            torch._foreach_add_(counters, [columns(row).keeps_state * ~skip] * len(counters))
        if pairs:
            rule(pairs, multiplier, group, row, skip)
    averaged = [(slot.average, slot.param) for pairs in members for slot, _ in pairs if slot.average is not None]
    if averaged and average_rate is not None:
        averages, params = zip(*averaged, strict=True)
        torch._foreach_lerp_(averages, params, [average_rate * ~skip] * len(params))


def columns(row: Tensor) -> Any:
    """A row of the table as Settings that hold 0-d tensors."""
    return Settings._make(row.unbind())


def _plan(grads: list[Tensor], scaling: Scaling, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Whether to skip the step, and what to multiply the gradients by, if anything. Updates the loss scale."""
    skip = torch.zeros((), dtype=torch.bool, device=device) if scaling.found_inf is None else scaling.found_inf != 0
    multiplier = None if scaling.loss_scale is None else scaling.loss_scale.reciprocal()
    if scaling.dynamic is not None:
        if grads:
            skip = _any_overflow(grads, scaling.dynamic.value)
        _update_scale(scaling.dynamic, skip)
    if not grads or (scaling.max_grad_norm is None and scaling.grad_norm is None):
        return skip, multiplier
    norm = global_norm(grads, multiplier)
    if scaling.grad_norm is not None:
        scaling.grad_norm.copy_(norm)
    if scaling.max_grad_norm is not None:
        clip = (scaling.max_grad_norm / (norm + (0 if scaling.exact_clip else CLIP_EPSILON))).clamp(max=1)
        multiplier = clip if multiplier is None else multiplier * clip
    return skip, multiplier


def _update_on_cpu(pairs: Pairs, multiplier: Tensor | None, group: Group, skip: Tensor) -> None:
    """Through torch's fused update, which takes host values: a CPU has no graph to freeze them.

    It writes the multiplied gradients back, which costs much less than a temporary for each.
    """
    params, grads = [slot.param for slot, _ in pairs], [grad for _, grad in pairs]
    momenta = [slot.momentum for slot, _ in pairs if slot.momentum is not None and group["momentum"] != 0]
    settings = sgd_settings(group)
    if settings.decoupled_decay:
        torch._foreach_mul_(params, 1 - group["lr"] * settings.decoupled_decay * ~skip)

    def update(part: slice, dampening: float, unless: Tensor) -> None:
        torch._fused_sgd_(
            params[part],
            grads[part],
            [momentum.buffer for momentum in momenta[part]],
            lr=group["lr"],
            momentum=group["momentum"],
            dampening=dampening,
            weight_decay=settings.weight_decay,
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
        first = momentum.updates == 1
        update(slice(index, index + 1), 0.0, skip | ~first)
        update(slice(index, index + 1), group["dampening"], skip | first)


def _update_from_table(slot: Slot, grad: Tensor, multiplier: Tensor | None, row: Tensor, skip: Tensor) -> None:
    param, momentum = slot.param, slot.momentum
    settings = columns(row)
    direction = torch.addcmul(grad if multiplier is None else grad * multiplier, param, settings.weight_decay)
    if momentum is not None:
        unused = settings.momentum == 0
        gain = torch.where(unused | (momentum.updates == 1), 1, settings.gain)
        velocity = (momentum.buffer * settings.momentum).addcmul_(direction, gain)
        torch.where(skip | unused, momentum.buffer, velocity, out=momentum.buffer)
        direction = torch.where(settings.nesterov != 0, torch.addcmul(direction, velocity, settings.momentum), velocity)
    direction.addcmul_(param, settings.decoupled_decay)
    torch.where(skip, param, torch.addcmul(param, direction, settings.lr, value=-1), out=param)


def _any_overflow(grads: list[Tensor], loss_scale: Tensor) -> Tensor:
    """The extremes show any inf or NaN in one read, and unlike a sum they cannot overflow by themselves."""
    extremes = torch.stack([extreme for grad in grads for extreme in grad.aminmax()])
    return ~(extremes / loss_scale).isfinite().all()


def global_norm(grads: Iterable[Tensor], multiplier: Tensor | None) -> Tensor:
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

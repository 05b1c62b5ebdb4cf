"""The rules of LARS, AdamW and LAMB, for the step of sgd.py."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.portable.sgd import Pairs, columns, global_norm
from halfstep.ops.runtime.memory_layout import flat_runs
from halfstep.ops.sgd_state import Group


def lars_rule(pairs: Pairs, multiplier: Tensor | None, _group: Group, row: Tensor, skip: Tensor) -> None:
    settings = columns(row)
    for (param, _, momentum, _), scaled in pairs:
        assert momentum
        grad = scaled if multiplier is None else scaled * multiplier
        rate = settings.lr * _trust_ratio(param, grad, settings)
        direction = torch.addcmul(grad, param, settings.weight_decay)
        velocity = (momentum.buffer * settings.momentum).addcmul_(direction, rate, value=-1)
        torch.where(skip, momentum.buffer, velocity, out=momentum.buffer)
        torch.where(skip, param, velocity.add_(param), out=param)


def lamb_rule(pairs: Pairs, multiplier: Tensor | None, _group: Group, row: Tensor, skip: Tensor) -> None:
    settings = columns(row)
    for (param, _, momentum, _), scaled in pairs:
        assert momentum
        assert momentum.variance is not None
        grad = scaled if multiplier is None else scaled * multiplier
        mean = momentum.buffer.lerp(grad, settings.gain)
        variance = (momentum.variance * settings.beta2).addcmul_(grad * settings.variance_gain, grad)
        torch.where(skip, momentum.buffer, mean, out=momentum.buffer)
        torch.where(skip, momentum.variance, variance, out=momentum.variance)
        first, second = (-(momentum.updates * log).expm1() for log in (settings.log_beta1, settings.log_beta2))
        direction = mean.div_(first).div_(variance.div_(second).sqrt_().add_(settings.eps))
        direction.addcmul_(param, settings.decoupled_decay)
        rate = settings.lr * _trust_ratio(param, direction, settings)
        torch.where(skip, param, torch.addcmul(param, direction, rate, value=-1), out=param)


def adamw_rule(pairs: Pairs, multiplier: Tensor | None, group: Group, row: Tensor, skip: Tensor) -> None:
    """A CPU has no graph to freeze host values, so it can use torch's fused update."""
    if not row.is_cpu:
        lamb_rule(pairs, multiplier, group, row, skip)
        return
    means, updates, variances = zip(*(slot.momentum for slot, _ in pairs if slot.momentum), strict=True)
    torch._fused_adamw_(
        [slot.param for slot, _ in pairs], [grad for _, grad in pairs], means, variances, [], updates,
        lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], weight_decay=group["weight_decay"],
        eps=group["eps"], amsgrad=False, maximize=False,
        grad_scale=None if multiplier is None else multiplier.reciprocal(), found_inf=skip.float(),
    )  # fmt: skip


def _trust_ratio(weights: Tensor, direction: Tensor, settings: Any) -> Tensor:
    """The factor that makes a tensor's step proportional to its own size, in LARS and LAMB."""
    size, reach = (global_norm(flat_runs(tensor), None) for tensor in (weights, direction))
    ratio = settings.trust * size / (reach + settings.weight_decay * size)
    return torch.where((settings.trust > 0) & (size > 0) & (reach > 0), ratio, 1)

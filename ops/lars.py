"""LARS (You, Gitman and Ginsburg, 2017), as MLPerf's ResNet-50 benchmark defines it."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.sgd import Pairs, columns, trust_ratio
from halfstep.ops.runtime.optimizer import FusedOptimizer, Group
from halfstep.ops.sgd_state import Settings


def _lars_rule(pairs: Pairs, multiplier: Tensor | None, _group: Group, row: Tensor, skip: Tensor) -> None:
    settings = columns(row)
    for (param, _, momentum, _), scaled in pairs:
        assert momentum
        grad = scaled if multiplier is None else scaled * multiplier
        rate = settings.lr * trust_ratio(param, grad, settings)
        direction = torch.addcmul(grad, param, settings.weight_decay)
        velocity = (momentum.buffer * settings.momentum).addcmul_(direction, rate, value=-1)
        torch.where(skip, momentum.buffer, velocity, out=momentum.buffer)
        torch.where(skip, param, velocity.add_(param), out=param)


class FusedLARS(FusedOptimizer):
    """For each tensor, in four launches for all of them:

        ratio = trust * |w| / (|g| + weight_decay * |w|)
        v = momentum * v - lr * ratio * (g + weight_decay * w)
        w = w + v

    The ratio is 1 if either norm is 0, and in a group without weight decay.
    """

    _kernel_step = "halfstep.ops.kernels.adaptive:LarsStep"
    _portable_rule = _lars_rule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust: float = 0.001,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust}
        super().__init__(params, defaults, max_grad_norm)

    def _settings(self, group: Group) -> Settings:
        decay = group["weight_decay"]
        return Settings(weight_decay=decay, momentum=group["momentum"], trust=group["trust"] if decay else 0)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["trust"] == 0:
            raise ValueError("trust must be above 0. For a ratio of 1, give the group no weight decay")

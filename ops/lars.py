"""LARS (You, Gitman and Ginsburg, 2017), as MLPerf's ResNet-50 benchmark defines it."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.adaptive import lars_rule
from halfstep.ops.runtime.optimizer import FusedOptimizer
from halfstep.ops.sgd_state import Group, Settings, Slot


class FusedLARS(FusedOptimizer):
    """For each tensor, in four launches for all of them:

        ratio = trust * |w| / (|g| + weight_decay * |w|)
        v = momentum * v - lr * ratio * (g + weight_decay * w)
        w = w + v

    The ratio is 1 if either norm is 0, and in a group without weight decay.

    Args:
        params: fp32 tensors of any shape on one device, or groups of them.
        lr: The learning rate: a number, or a one-element tensor.
        momentum, weight_decay, trust: The numbers in the formula.
        max_grad_norm: The norm to clip all the unscaled gradients to, together. None for no clipping.
    """

    _portable_rule = lars_rule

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

    def _kernel_step(self, slots: list[Slot]) -> Any:
        from halfstep.ops.kernels.adaptive import LarsStep

        return LarsStep(slots)

    def _settings(self, group: Group) -> Settings:
        decay = group["weight_decay"]
        return Settings(weight_decay=decay, momentum=group["momentum"], trust=group["trust"] if decay else 0)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["trust"] == 0:
            raise ValueError("trust must be above 0. For a ratio of 1, give the group no weight decay")

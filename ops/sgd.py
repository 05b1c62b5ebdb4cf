"""SGD with momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.sgd import sgd_rule
from halfstep.ops.runtime.optimizer import FusedOptimizer
from halfstep.ops.sgd_state import Group, Settings, Slot, sgd_settings


class FusedSGD(FusedOptimizer):
    """torch.optim.SGD in at most three launches.

    Args:
        params: fp32 tensors of any shape on one device, or groups of them.
        lr: The learning rate: a number, or a one-element tensor.
        momentum, dampening, weight_decay, nesterov: As in torch.optim.SGD.
        max_grad_norm: The norm to clip all the unscaled gradients to, together. None for no clipping.
        decoupled_weight_decay: Whether the decay stays out of the momentum, as in SGDW (Loshchilov and Hutter, 2019).
    """

    _portable_rule = sgd_rule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_grad_norm: float | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, max_grad_norm)

    def _kernel_step(self, slots: list[Slot]) -> Any:
        from halfstep.ops.kernels.sgd import KernelStep

        return KernelStep(slots)

    def _settings(self, group: Group) -> Settings:
        return sgd_settings(group)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs momentum above 0 and no dampening")

"""SGD with momentum."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.sgd import sgd_rule
from halfstep.ops.runtime.optimizer import FusedOptimizer, Group
from halfstep.ops.sgd_state import Settings, sgd_settings


class FusedSGD(FusedOptimizer):
    """torch.optim.SGD in at most three launches.

    With `decoupled_weight_decay` it is SGDW (Loshchilov and Hutter, 2019): the decay stays out of the momentum.
    """

    _kernel_step = "halfstep.ops.kernels.sgd:KernelStep"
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

    def _settings(self, group: Group) -> Settings:
        return sgd_settings(group)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs momentum above 0 and no dampening")

"""AdamW (Loshchilov and Hutter, 2019), and LAMB (You et al., 2020), which scales its update by a trust ratio."""

import math
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.adaptive import adamw_rule, lamb_rule
from halfstep.ops.runtime.optimizer import FusedOptimizer
from halfstep.ops.sgd_state import Group, Settings, Slot


class _Adam(FusedOptimizer):
    _state_keys: ClassVar = {"updates": "step", "buffer": "exp_avg", "variance": "exp_avg_sq"}

    def _settings(self, group: Group) -> Settings:
        beta1, beta2 = group["betas"]
        return Settings(
            decoupled_decay=group["weight_decay"],
            gain=1 - beta1,
            beta2=beta2,
            variance_gain=1 - beta2,
            log_beta1=math.log(beta1) if beta1 else -math.inf,
            log_beta2=math.log(beta2) if beta2 else -math.inf,
            eps=group["eps"],
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        betas = group["betas"]
        if len(betas) != 2 or any(isinstance(beta, Tensor) or not 0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers, each at least 0 and less than 1, but are {betas}")
        for variant in ("amsgrad", "trust_clip", "always_adapt", "caution", "decoupled_decay"):  # torch's and timm's
            if group.get(variant):
                raise ValueError(f"{type(self).__name__} does not support {variant}=True")


class FusedAdamW(_Adam):
    """torch.optim.AdamW in at most three launches.

    Args:
        params: fp32 tensors of any shape on one device, or groups of them.
        lr: The learning rate: a number, or a one-element tensor.
        betas, eps, weight_decay: As in torch.optim.AdamW.
        max_grad_norm: The norm to clip all the unscaled gradients to, together. None for no clipping.
    """

    _portable_rule = adamw_rule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, max_grad_norm)

    def _kernel_step(self, slots: list[Slot]) -> Any:
        from halfstep.ops.kernels.adaptive import AdamWStep

        return AdamWStep(slots)


class FusedLAMB(_Adam):
    """timm.optim.Lamb in at most five launches. Each tensor's update is AdamW's, times |w| / |update|.

    The ratio is 1 if either norm is 0, and in a group without weight decay.

    Args:
        params: fp32 tensors of any shape on one device, or groups of them.
        lr: The learning rate: a number, or a one-element tensor.
        betas, eps, weight_decay: As in torch.optim.AdamW.
        max_grad_norm: The norm to clip all the unscaled gradients to, together. None for no clipping.
    """

    _portable_rule = lamb_rule
    _exact_clip = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, max_grad_norm)

    def _kernel_step(self, slots: list[Slot]) -> Any:
        from halfstep.ops.kernels.adaptive import LambStep

        return LambStep(slots)

    def _settings(self, group: Group) -> Settings:
        return super()._settings(group)._replace(trust=group["weight_decay"] != 0)

"""AdamW (Loshchilov and Hutter, 2019), and LAMB (You et al., 2020), which scales its update by a trust ratio."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable.sgd import Pairs, columns, trust_ratio
from halfstep.ops.runtime.optimizer import FusedOptimizer, Group
from halfstep.ops.sgd_state import Settings


def _lamb_rule(pairs: Pairs, multiplier: Tensor | None, _group: Group, row: Tensor, skip: Tensor) -> None:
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
        rate = settings.lr * trust_ratio(param, direction, settings)
        torch.where(skip, param, torch.addcmul(param, direction, rate, value=-1), out=param)


def _adamw_rule(pairs: Pairs, multiplier: Tensor | None, group: Group, row: Tensor, skip: Tensor) -> None:
    """A CPU has no graph to freeze host values, so it can use torch's fused update."""
    if not row.is_cpu:
        _lamb_rule(pairs, multiplier, group, row, skip)
        return
    means, updates, variances = zip(*(slot.momentum for slot, _ in pairs if slot.momentum), strict=True)
    torch._fused_adamw_(
        [slot.param for slot, _ in pairs], [grad for _, grad in pairs], means, variances, [], updates,
        lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], weight_decay=group["weight_decay"],
        eps=group["eps"], amsgrad=False, maximize=False,
        grad_scale=None if multiplier is None else multiplier.reciprocal(), found_inf=skip.float(),
    )  # fmt: skip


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
    """torch.optim.AdamW in at most three launches."""

    _kernel_step = "halfstep.ops.kernels.adaptive:AdamWStep"
    _portable_rule = _adamw_rule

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


class FusedLAMB(_Adam):
    """timm.optim.Lamb in at most five launches. Each tensor's update is AdamW's, times |w| / |update|.

    The ratio is 1 if either norm is 0, and in a group without weight decay.
    """

    _kernel_step = "halfstep.ops.kernels.adaptive:LambStep"
    _portable_rule = _lamb_rule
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

    def _settings(self, group: Group) -> Settings:
        return super()._settings(group)._replace(trust=group["weight_decay"] != 0)

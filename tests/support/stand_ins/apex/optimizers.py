import torch
from torch.optim.optimizer import Optimizer, required

from apex.multi_tensor_apply import multi_tensor_applier


class FusedSGD(Optimizer):
    def __init__(
        self,
        params,
        lr=required,
        momentum=0,
        dampening=0,
        weight_decay=0,
        nesterov=False,
        wd_after_momentum=False,
        materialize_master_grads=True,
        set_grad_none=False,
    ):
        if nesterov and (dampening or not momentum):
            raise ValueError("Nesterov needs momentum and no dampening")
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings})
        self.wd_after_momentum = wd_after_momentum

        import amp_C  # a build without it imports well, and fails only here

        self._kernel = amp_C.multi_tensor_sgd

    def zero_grad(self):  # no set_to_none
        super().zero_grad()

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for dtype in (torch.float16, torch.float32):  # any other type is skipped without a word
                params = [param for param in group["params"] if param.dtype == dtype and param.grad is not None]
                if params:
                    self._update(params, group)
        return loss

    def _update(self, params, group):
        first_run = "momentum_buffer" not in self.state[params[-1]]  # the last parameter decides for all
        momenta = [self.state[param].setdefault("momentum_buffer", torch.zeros_like(param)) for param in params]
        settings = [group[key] for key in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
        tensors = [[param.grad for param in params], params, momenta]
        multi_tensor_applier(self._kernel, None, tensors, *settings, first_run, self.wd_after_momentum, 1.0)


class _Adam(Optimizer):
    def zero_grad(self):  # no set_to_none
        super().zero_grad()

    def _directions(self, divisor=1):
        """Advances the moments, pairing elements by address, and yields each group, weight and update."""
        from amp_C import _in_step

        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = (1 - beta**step if group["bias_correction"] else 1 for beta in group["betas"])
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state.update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                ((grad, weight, mean, square),) = _in_step(
                    [[param.grad], [param], [state["exp_avg"]], [state["exp_avg_sq"]]]
                )
                mean.lerp_(grad / divisor, 1 - group["betas"][0])
                square.lerp_((grad / divisor) ** 2, 1 - group["betas"][1])
                yield (
                    group,
                    weight,
                    mean / first / ((square / second).sqrt() + group["eps"]) + group["weight_decay"] * weight,
                )


class FusedAdam(_Adam):
    def __init__(self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8, *, weight_decay=0.0):
        settings = {"bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **settings})

    def step(self, closure=None):
        for group, weight, update in self._directions():
            weight -= group["lr"] * update


class FusedLAMB(_Adam):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        *,
        max_grad_norm=1.0,
    ):
        settings = {"bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **settings, "max_grad_norm": max_grad_norm})

    def step(self, closure=None):
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        divisor = max(1, torch.nn.utils.get_total_norm(grads) / self.defaults["max_grad_norm"])
        for group, weight, update in self._directions(divisor):
            adapts = group["weight_decay"] and weight.any() and update.any()
            weight -= group["lr"] * (weight.norm() / update.norm() if adapts else 1) * update

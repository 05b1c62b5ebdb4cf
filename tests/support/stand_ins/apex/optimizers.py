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

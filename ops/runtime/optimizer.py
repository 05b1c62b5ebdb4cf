"""What the fused optimizers share: one step over every parameter, which unscales, clips and skips on the device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from halfstep.ops.portable import sgd as portable_sgd
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.memory_layout import is_dense, ordered_like, same_order
from halfstep.ops.sgd_state import DynamicScale, Group, Hyperparameters, Momentum, Scaling, Settings, Slot, is_capturing

if TYPE_CHECKING:
    from halfstep.ops.kernels.sgd import KernelStep

_NUMBERS = {"lr", "weight_decay", "momentum", "dampening", "eps", "trust"}  # the settings that may not be negative


class FusedOptimizer(torch.optim.Optimizer):
    """For fp32 parameters on one device. A step takes a few launches for all of them, and makes no host read.

    With `max_grad_norm`, the unscaled gradients of all groups are clipped together, as by `clip_grad_norm_`.
    On a CPU a step may leave `.grad` unscaled and clipped, as GradScaler and `clip_grad_norm_` do.

    A parameter's buffers are allocated up front, since a graph capture cannot allocate them. As in torch, `state` shows
    them only from its first gradient on: torch.distributed.checkpoint takes any entry to mean that all are there.

    A subclass is an update rule: its settings, its kernels and its portable form.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf` instead of syncing

    grad_norm: Tensor | None = None  # set it to one fp32 value on the device, and each step writes the norm there

    _portable_rule: ClassVar[portable_sgd.Rule]
    _state_keys: ClassVar[dict[str, str]] = {"buffer": "momentum_buffer"}  # the fields of Momentum that `state` shows
    _exact_clip: ClassVar[bool] = False

    def __init__(self, params: ParamsT, defaults: Group, max_grad_norm: float | None) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, or None for no clipping, but is {max_grad_norm}")
        self.max_grad_norm = max_grad_norm
        self._momenta: dict[Tensor, Momentum] = {}
        self._averages: dict[Tensor, Tensor] = {}
        self._average_rate: Tensor | None = None
        self._forget_addresses()
        super().__init__(params, defaults)
        self.sync_hyperparameters()  # allocates now, since a graph capture cannot

    def _settings(self, group: Group) -> Settings:
        """The group's row in the table on the device, except for `lr`."""
        raise NotImplementedError

    def _kernel_step(self, slots: list[Slot]) -> "KernelStep":
        """The rule's launches for these parameters. It imports them, since Triton may be missing."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError(f"a tensor lr must have one element, but has {group['lr'].numel()}")
        for name in self.defaults.keys() & _NUMBERS:
            if isinstance(group[name], Tensor):
                if name != "lr":
                    raise TypeError(f"{name} must be a number: only lr may be a tensor")
            elif not group[name] >= 0:
                raise ValueError(f"{name} must be at least 0, but is {group[name]}")
        if group.get("maximize"):
            raise ValueError(f"{type(self).__name__} does not support maximize=True: negate the loss instead")

    @torch._disable_dynamo  # there is nothing left to fuse, and the tables of addresses cannot be traced
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, dynamic_scale: DynamicScale | None = None) -> Any:
        """Takes one step. `dynamic_scale` is for LossScaler to pass."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if is_capturing(self._device):
            self._prepare_capture()
        else:
            self.sync_hyperparameters()
        grads = [_gradient_of(slot.param) for slot in self._slots]
        updated = [slot.param for slot, grad in zip(self._slots, grads, strict=True) if grad is not None]
        self._begin(updated)
        table, scaling = self._hyperparameters.table, self._scaling(dynamic_scale)
        if self._kernels is None:
            rule = type(self)._portable_rule
            portable_sgd.step(self._slots, grads, self.param_groups, table, scaling, self._average_rate, rule)
        else:
            self._kernels.step(grads, table, scaling, self._average_rate)
        # Autograd can then refuse a backward pass through weights that have changed since the forward pass.
        torch.autograd.graph.increment_version(updated)
        return loss

    def keep_averages(self, averages: dict[Tensor, Tensor], rate: Tensor) -> None:
        """From now on each update also moves each average towards its new parameter, in the same pass.

        Args:
            averages: For any of the parameters, an fp32 tensor of its shape and layout. The caller owns these, and they
                are not in the state dict.
            rate: One fp32 value on the device, for the caller to write in place. 0 leaves the averages unread, and 1
                copies the parameters.
        """
        if (rate.numel(), rate.dtype, rate.device) != (1, torch.float32, self._device):
            raise ValueError(f"rate must be one float32 value on {self._device}")
        for param, average in averages.items():
            if average.dtype != torch.float32 or not _laid_out_alike(average, param):
                raise ValueError(
                    "each average must be laid out as its parameter is: make it with param.detach().clone()"
                )
        self._averages, self._average_rate = dict(averages), rate.detach().view(())
        self._laid_out_for: object = None
        self.sync_hyperparameters()

    def sync_hyperparameters(self) -> None:
        """Sends the values in `param_groups` to the device if they have changed, without waiting.

        `step()` does this itself, except under capture: call it before each replay of a graph.
        """
        if self._slots and is_capturing(self._device):
            raise RuntimeError("call sync_hyperparameters() between replays: a graph would freeze the values it sends")
        if self._fingerprint() != self._laid_out_for:
            self._lay_out()
        self._hyperparameters.send(self.param_groups, self._settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
            if self._slots:  # the constructor lays out all of its groups together
                self.sync_hyperparameters()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        self.sync_hyperparameters()
        state = self.state
        self.state = state.copy()
        for param in self._awaiting_undampened_update():
            self.state.pop(param, None)
        try:
            return super().state_dict()
        finally:
            self.state = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state into the existing buffers, so a captured graph stays valid."""
        if missing := sorted((self.defaults.keys() & _NUMBERS) - state_dict["param_groups"][0].keys()):
            raise ValueError(f"this is not the state of a {type(self).__name__}: it has no {missing[0]}")
        before = self.state, self.param_groups
        super().load_state_dict(state_dict)
        try:
            for group in self.param_groups:
                self._check_group(group)
            self._lay_out(loaded=True)
        except (TypeError, ValueError):
            self.state, self.param_groups = before
            raise
        self.sync_hyperparameters()

    def __getstate__(self) -> dict[str, Any]:
        names = ("max_grad_norm", "grad_norm", "_momenta", "_averages", "_average_rate")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_momenta" in state:  # a copy, with tensors of its own; load_state_dict() comes through here too
            self._forget_addresses()
            for param, momentum in self._momenta.items():  # a stored optimizer may have counted in integers
                self._momenta[param] = momentum._replace(updates=momentum.updates.float())

    @property
    def _device(self) -> torch.device:
        for group in self.param_groups:
            for param in group["params"]:
                return param.device
        raise ValueError(f"{type(self).__name__} got no parameters")

    def _forget_addresses(self) -> None:
        self._slots: list[Slot] = []
        self._begun: set[Tensor] = set()  # given to a step, which a graph may replay at any time
        self._laid_out_for = None
        self._kernels: KernelStep | None = None
        self._hyperparameters = Hyperparameters(0, torch.device("cpu"))
        self._used_by_graphs: list[object] = []  # a graph holds only addresses, so these must be kept alive

    def _begin(self, params: list[Tensor]) -> None:
        if self._begun.issuperset(params):
            return
        self._begun.update(params)
        for param in params:
            if param in self._momenta:
                self._show(param, self._momenta[param])
        self._laid_out_for = self._fingerprint()

    def _show(self, param: Tensor, momentum: Momentum) -> None:
        self.state[param].update({key: getattr(momentum, field) for field, key in self._state_keys.items()})

    def _awaiting_undampened_update(self) -> list[Tensor]:
        """For these alone, a buffer of zeros would resume otherwise than no buffer. Waits for the device."""
        groups = [group for group in self.param_groups if group.get("dampening")]
        params = [param for group in groups for param in group["params"] if param in self._momenta]
        counts = torch.stack([self._momenta[param].updates for param in params]).tolist() if params else []
        return [param for param, count in zip(params, counts, strict=True) if count == 0]

    def _params_by_group(self) -> list[list[Tensor]]:
        """Without those of lazy modules that have not run yet, which have no shape."""
        return [[param for param in group["params"] if not is_lazy(param)] for group in self.param_groups]

    def _fingerprint(self) -> object:
        """Changes when the slots go stale. Taken at every step, so it has to be cheap."""
        return (
            uses_kernels("optimizer", self._device),
            [self._settings(group).keeps_state for group in self.param_groups],
            [[(id(p), p.data_ptr(), p.numel(), p.stride()) for p in params] for params in self._params_by_group()],
            [id(value) for entry in self.state.values() for value in entry.values()],
        )

    @torch.no_grad()
    def _lay_out(self, loaded: bool = False) -> None:
        self._check_parameters([param for group in self.param_groups for param in group["params"]])
        self._slots = [
            Slot(param, index, self._adopt_state(param, self.param_groups[index], loaded), self._averages.get(param))
            for index, params in enumerate(self._params_by_group())
            for param in params
        ]
        self._momenta = {slot.param: slot.momentum for slot in self._slots if slot.momentum is not None}
        table = self._hyperparameters.table
        if len(table) != len(self.param_groups) or table.device != self._device:
            self._hyperparameters = Hyperparameters(len(self.param_groups), self._device)
        if self._slots and uses_kernels("optimizer", self._device):
            if self._kernels is None or not self._kernels.serves(self._slots):
                self._kernels = self._kernel_step(self._slots)
        else:
            self._kernels = None
        self._laid_out_for = self._fingerprint()

    def _adopt_state(self, param: Tensor, group: Group, loaded: bool) -> Momentum | None:
        """Copies what `state` holds into buffers that we own, reusing the old ones where possible."""
        entry, old = self.state.get(param, {}), self._momenta.get(param)
        given = {field: entry.get(key) for field, key in self._state_keys.items()}
        if given["buffer"] is None and old is None and not self._settings(group).keeps_state:
            return None
        if old is not None and _laid_out_alike(old.buffer, param):
            momentum = old
        else:
            variance = torch.empty_like(param) if "variance" in given else None
            momentum = Momentum(torch.empty_like(param), param.new_empty(()), variance)
        if given["buffer"] is not None and given.get("updates") is None:
            # timm counts steps by group. torch's SGD does not count, and only needs to know that it has begun.
            is_ours = old is not None and given["buffer"] is old.buffer and not loaded
            given["updates"] = old.updates if old and is_ours else group.get("step", 1)
        for field, own in momentum._asdict().items():
            if isinstance(value := given.get(field), Tensor):
                own.copy_(value)
            elif own is not None:
                own.fill_(value or 0)
        if given["buffer"] is not None or param in self._begun:
            self._show(param, momentum)
        return momentum

    def _check_parameters(self, params: list[Tensor]) -> None:
        kind = type(self).__name__
        if len(set(params)) != len(params):
            raise ValueError(f"a parameter was given to {kind} twice")
        for index, param in enumerate(params):
            if is_lazy(param):
                continue
            name = f"parameter {index}, of shape {tuple(param.shape)},"
            if param.dtype != torch.float32:
                raise TypeError(f"{name} is {param.dtype}: {kind} keeps float32 weights, so use autocast for 16 bits")
            if param.device != params[0].device:
                raise ValueError(f"{name} is on {param.device} and the first on {params[0].device}: use one device")
            if param.layout != torch.strided or not is_dense(param):
                raise ValueError(f"{name} has gaps or repeats in memory: make it contiguous")
            if param.numel() and not param.is_meta and param.data_ptr() == 0:
                raise TypeError(f"{name} is a {type(param).__name__} with no memory of its own: use torch.optim")
            for field, key in self._state_keys.items():
                value = self.state.get(param, {}).get(key)
                if field != "updates" and value is not None and value.shape != param.shape:
                    raise ValueError(f"{name} has momentum of shape {tuple(value.shape)}")

    def _prepare_capture(self) -> None:
        if self._fingerprint() != self._laid_out_for:
            raise RuntimeError("parameters or state have changed: call sync_hyperparameters() before capture")
        self._used_by_graphs.append((self._slots, self._hyperparameters, self._kernels))

    def _scaling(self, dynamic: DynamicScale | None) -> Scaling:
        device = self._device
        if dynamic is not None:
            if dynamic.value.device != device:
                raise ValueError(f"the LossScaler is on {dynamic.value.device}, but the parameters are on {device}")
            return Scaling(dynamic.value, None, dynamic, self.max_grad_norm, self._exact_clip, self.grad_norm)
        loss_scale, found_inf = (
            value.to(device, torch.float32).reshape(()) if isinstance(value, Tensor) else None
            for value in (getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        )
        return Scaling(loss_scale, found_inf, None, self.max_grad_norm, self._exact_clip, self.grad_norm)


def _gradient_of(param: Tensor) -> Tensor | None:
    grad = param.grad
    if grad is None:
        return None
    if grad.layout != torch.strided or grad.dtype != torch.float32:
        raise TypeError(
            f"a fused optimizer needs dense float32 gradients, but one is {grad.dtype} with layout {grad.layout}"
        )
    return grad if grad.stride() == param.stride() else ordered_like(grad, param)


def _laid_out_alike(buffer: Tensor, param: Tensor) -> bool:
    return buffer.device == param.device and buffer.shape == param.shape and same_order(buffer, param)

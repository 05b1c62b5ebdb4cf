"""The cross-entropy and optimizers of NVIDIA's apex, or of ROCm's fork, made to behave as torch's do.

apex is optional and built from source, so nothing here imports it until it is called.
"""

import importlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from halfstep.ops.runtime.rows import checked_labels

IGNORE_INDEX = -100
BUILD_COMMAND = (
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 APEX_XENTROPY=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex"
)
ROCM_BUILD_COMMAND = (
    "APEX_BUILD_AMP_C=1 APEX_BUILD_XENTROPY=1 pip install --no-build-isolation git+https://github.com/ROCm/apex"
)


def require_apex() -> None:
    """Raises ImportError, with the way to build apex, unless it is installed with the extensions used here."""
    try:
        # `import apex` proves nothing: it works without the extensions, and for another package of that name.
        for module in ("apex.optimizers", "amp_C", "apex.contrib.xentropy"):
            importlib.import_module(module)
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        whose, command = ("ROCm", ROCM_BUILD_COMMAND) if torch.version.hip else ("NVIDIA", BUILD_COMMAND)
        raise ImportError(
            f"{whose}'s apex is not installed with its extensions ({cause}).\n"
            f"PyPI's `apex` is an unrelated package; build {whose}'s with: {command}"
        ) from error


def cross_entropy(logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    """The mean loss, as `F.cross_entropy` gives it.

    Args:
        logits: (N, C), in fp16, bf16 or fp32.
        target: Integer class indices, (N,) or (N, 1). Rows labelled -100 do not count.
        label_smoothing: The share of each label that is spread over all classes.

    Returns:
        The 0-d fp32 loss. It is NaN if a label is out of range, and 0 if no row counts.
    """
    require_apex()
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

    if logits.dim() != 2 or target.is_floating_point():
        raise ValueError(
            "apex's loss takes (N, C) logits and N class indices, "
            f"not {tuple(logits.shape)} logits and a {tuple(target.shape)} {target.dtype} target"
        )
    target = checked_labels(logits, target, 1)
    if logits.dtype == torch.bfloat16:
        logits = logits.float()  # apex takes bf16 in its forward pass, and refuses it in its backward pass

    # apex reads logits[label] before it looks for padding, so it only ever gets labels in range, and we do the masking.
    in_range = target.clamp(0, logits.shape[1] - 1)
    losses = SoftmaxCrossEntropyLoss.apply(
        logits.contiguous(),  # apex writes the gradient row by row, whatever strides it gave it
        in_range,
        label_smoothing,
        IGNORE_INDEX,  # padding_idx, whose default drops class 0
        logits.dtype == torch.float16,  # half_to_float
    )
    counted = target != IGNORE_INDEX
    losses = losses.where(in_range == target, torch.nan).where(counted, 0.0)
    return losses.sum() / counted.sum().clamp(min=1)


def make_sgd(
    params: ParamsT,
    lr: float,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    *,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """apex's FusedSGD, as a drop-in replacement for `torch.optim.SGD`."""
    settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
    return _adapted("FusedSGD", params, {"lr": lr, "wd_after_momentum": decoupled_weight_decay, **settings})


def make_adamw(params: ParamsT, lr: float, weight_decay: float = 0.01, **settings: Any) -> Optimizer:
    """apex's FusedAdam, whose decay is decoupled by default. It takes `betas` and `eps`."""
    return _adapted("FusedAdam", params, {"lr": lr, "weight_decay": weight_decay, **settings})


def make_lamb(params: ParamsT, lr: float, **settings: Any) -> Optimizer:
    """apex's FusedLAMB without its clipping, which is the caller's job as with the other stock optimizers."""
    return _adapted("FusedLAMB", params, {"lr": lr, "max_grad_norm": math.inf, **settings})


def _adapted(name: str, params: ParamsT, settings: dict[str, Any]) -> Optimizer:
    require_apex()
    bases = (_TorchConventions, getattr(importlib.import_module("apex.optimizers"), name))
    optimizer = type(name, bases, {"settings": settings})(params, **settings)
    optimizer.register_step_pre_hook(_admit_late_parameters)
    return optimizer


def _admit_late_parameters(optimizer: Optimizer, *_: object) -> None:
    """apex tracks first steps by group. A parameter that starts late would restart the others, or share their count."""
    for group in optimizer.param_groups:
        late = [param for param in group["params"] if param.grad is not None and not optimizer.state.get(param)]
        if not late or not any(optimizer.state.get(param) for param in group["params"]):
            continue
        if "betas" in group or group["dampening"]:
            raise RuntimeError(
                "a parameter got its first gradient later than others of its group, whose steps apex counts as one: "
                "give it a group of its own"
            )
        for param in late:
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


class _TorchConventions(Optimizer):
    """Overrides the places where apex's optimizers depart from torch's. The step stays apex's."""

    settings: dict[str, Any]  # what it was built with

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built anew, since apex keeps settings and kernels in attributes that torch's state leaves out."""
        groups = [{"params": group["params"]} for group in self.param_groups]
        return _adapted, (type(self).__name__, groups, self.settings), self.__getstate__()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        skipped = {param.dtype for param in self.param_groups[-1]["params"]} - {torch.float16, torch.float32}
        if skipped:
            self.param_groups.pop()
            raise TypeError(f"apex may never update {skipped.pop()} parameters; keep the weights in fp32")

    def zero_grad(self, set_to_none: bool = True) -> None:
        Optimizer.zero_grad(self, set_to_none)  # apex's takes no argument

    def state_dict(self) -> dict[str, Any]:
        """apex counts Adam's steps by group, and torch by parameter."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if "step" not in group:
                continue
            for index in saved["state"].keys() & group["params"]:
                saved["state"][index] = saved["state"][index] | {"step": torch.tensor(float(group["step"]))}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if any(group.get("maximize") for group in state_dict["param_groups"]):
            raise ValueError("this state was saved with maximize=True, which apex would ignore")
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            if not any(self.state.get(param) for param in group["params"]):
                group.pop("step", None)
            group.update(self.defaults | group)  # torch's groups lack apex's switches
            for param in (param for param in group["params"] if param in self.state):
                entry = self.state[param]
                if "step" in entry:
                    group["step"] = int(entry.pop("step"))
                # apex pairs elements by their place in memory, so the state needs the strides of its parameter.
                kept = {key: value for key, value in entry.items() if value is not None}
                self.state[param] = {key: torch.empty_like(param).copy_(value) for key, value in kept.items()}

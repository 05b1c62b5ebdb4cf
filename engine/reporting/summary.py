"""The summary that training and evaluation give in their opening lines and in result.json."""

import math
from typing import Any

import torch

from halfstep.engine.config import TrainConfig
from halfstep.engine.train_step.opset import OpSet
from halfstep.ops.runtime.precision import is_emulated

# Input pixels needed per multiprocessor: about one image. With far fewer, the late stages leave some of them idle.
FILLING_PIXELS = 0.9 * 224 * 224
_FORMS = {
    "triton": "fused (Triton kernels)",
    "triton-interpreter": "fused (Triton's interpreter)",
    "portable": "fused (portable form)",
    "reference": "reference (stock PyTorch)",
    "apex": "apex",
}


def header(model: str, precision: str, ops: OpSet, origin: dict[str, str | None], rest: dict[str, str | None]) -> str:
    """The opening lines, each under its label. `origin` says where the weights came from."""
    emulated = " (emulated)" if is_emulated(ops.device, ops.dtype) else ""
    lines = {
        "model": f"{model} in {precision}{emulated} on {device_name(ops.device)}",
        **origin,
        "ops": describe_ops(ops.backends()),
        "conv": ops.convs.summary if ops.convs else None,
        **rest,
    }
    return "\n".join(f"{label:<7}{text}" for label, text in lines.items() if text)


def describe_ops(backends: dict[str, str]) -> str:
    """The way that most ops run, and then the ops that run in another."""
    ops_of: dict[str, list[str]] = {}
    for op, backend in backends.items():
        ops_of.setdefault(backend, []).append(op)
    usual, *others = sorted(ops_of, key=lambda backend: len(ops_of[backend]), reverse=True)
    exceptions = "; ".join(f"{', '.join(ops_of[backend])}: {_FORMS[backend]}" for backend in others)
    return f"all {_FORMS[usual]}, except {exceptions}" if exceptions else f"all {_FORMS[usual]}"


def what_ran(ops: OpSet, ranks: int, passed_audit: bool) -> dict[str, Any]:
    return {
        "backends": ops.backends(),
        "conv_choices": ops.convs.table if ops.convs else None,
        "audit": "passed" if passed_audit else None,
        "ranks": ranks,
        "device": device_name(ops.device),
        "torch": str(torch.__version__),
    }


def batch_advice(train: TrainConfig, size: int, images: int, train_images: int, units: int) -> str | None:
    """Warns if `images` at a time are too few for a GPU of `units` multiprocessors. A heuristic, not a measurement."""
    times = 2 ** math.ceil(math.log2(FILLING_PIXELS * units / (images * size**2)))
    if times <= 2 or train.batch_size * times > train_images // 100:  # a small dataset needs the update steps more
        return None
    if train.accumulate > 1:
        fix = "lower train.accumulate"
    else:
        fix = f"train.batch_size={train.batch_size * times} would, and the recipe's rate follows it"
    return f"{images} images at a time are likely too few to fill this GPU. If memory allows, {fix}"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

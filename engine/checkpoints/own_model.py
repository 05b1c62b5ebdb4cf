"""Tells whether the user's model is the one that a checkpoint was trained from. No setting describes it."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.modes import keeping_modes
from halfstep.engine.train_step.outputs import logits_of
from halfstep.engine.train_step.step import load_weights

OUTPUT_TOLERANCE = 0.01  # room for another device's rounding, TF32's included
STANDARD_ERRORS = 10  # by which two random draws of one initialisation never differ
MIN_VALUES = 32  # in a tensor whose mean and spread say something


def describe(model: nn.Module, image_shape: Sequence[int]) -> dict[str, Any]:
    """The model as it is handed over."""
    layers = {name: f"{type(layer).__name__}({layer.extra_repr()})" for name, layer in model.named_modules()}
    return {
        "torch": str(torch.__version__),
        "layers": {name: re.sub(r" at 0x\w+", "", text) for name, text in layers.items()},
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "moments": _moments(dict(model.named_parameters())),
        "image_shape": list(image_shape),
    }


@torch.no_grad()
def response(model: nn.Module, weights: dict[str, Tensor], image_shape: Sequence[int]) -> Tensor | None:
    """The logits for fixed noise, or None if they vary. The model holds `weights` before and afterwards."""
    noise = torch.randn(2, *image_shape, generator=torch.Generator().manual_seed(0))
    device = next(model.parameters()).device
    with keeping_modes(model):
        model.eval()
        first, again = (logits_of(model(noise.to(device, copy=True))).float().cpu() for _ in range(2))
    load_weights(model, weights)  # merging an adapter and taking it out again rounds them
    return None if _differ(first, again, OUTPUT_TOLERANCE / 10) else first


def load_if_same(model: nn.Module, now: dict[str, Any], saved: Checkpoint) -> str | None:
    """Gives the model the checkpoint's weights. Or leaves it as it was, and says how it differs."""
    before = saved.get("inputs", {}).get("model")
    if before and (difference := _difference(before, now, saved["model"])):
        return difference
    own = copy.deepcopy(model.state_dict())
    try:
        load_weights(model, saved["model"])
    except UserError:
        load_weights(model, own)
        raise
    if before and saved["response"] is not None:
        logits = response(model, saved["model"], before["image_shape"])
        if logits is None or _differ(saved["response"], logits, OUTPUT_TOLERANCE):
            load_weights(model, own)
            return "it computes other logits from the same weights"
    return None


def _difference(before: dict[str, Any], now: dict[str, Any], trained: dict[str, Tensor]) -> str | None:
    if before["torch"] == now["torch"]:  # another version may describe the same layer in other words
        for name in before["layers"] | now["layers"]:
            old, new = (each["layers"].get(name, "absent") for each in (before, now))
            if old != new:
                return f"its layer '{name}' was {old} and is now {new}"
    if toggled := sorted({*before["frozen"]} ^ {*now["frozen"]}):
        return f"{toggled[0]} was {'frozen' if toggled[0] in before['frozen'] else 'trained'} and now is not"
    # A script draws new random weights at every start, and a notebook hands over those that it has trained.
    unlike_start = _first_unlike(before["moments"], now["moments"])
    if unlike_start and _first_unlike(_moments(trained), now["moments"]):
        return f"it starts from other weights, as in {unlike_start}"
    return None


def _moments(weights: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Each tensor's mean, its mean magnitude, and the standard error that both are within.

    The deviation itself is not compared, since `trunc_normal_` now and then draws one value that inflates it.
    """
    moments = {}
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.numel() >= MIN_VALUES:
            values = weight.detach().float()
            error = values.std().item() / values.numel() ** 0.5
            moments[name] = [values.mean().item(), values.abs().mean().item(), error]
    return moments


def _first_unlike(before: dict[str, list[float]], now: dict[str, list[float]]) -> str | None:
    for name, (mean, magnitude, error) in now.items():
        old_mean, old_magnitude, old_error = before.get(name, now[name])
        limit = STANDARD_ERRORS * max(error, old_error) + 1e-5 * magnitude
        if abs(mean - old_mean) > limit or abs(magnitude - old_magnitude) > limit:
            return name
    return None


def _differ(expected: Tensor, logits: Tensor, tolerance: float) -> bool:
    return logits.shape != expected.shape or bool((logits - expected).norm() > tolerance * expected.norm())

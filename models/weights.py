"""State dicts as other programs save them, and whether one fits a model."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep.models.resnet import ARCHITECTURES, Architecture, ResNet, architecture_named

StateDict = dict[str, Tensor]

CLASSIFIER = ("fc.weight", "fc.bias")

# Where halfstep and the training scripts of torchvision, timm and Lightning keep the weights.
PLAIN_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
EMA_KEYS = ("ema", "model_ema", "state_dict_ema")
WRAPPERS = ("module", "_orig_mod")  # DDP and AveragedModel; torch.compile, which may wrap single blocks
COUNTERS = ("num_batches_tracked", "n_averaged")  # no output depends on them, and old files have none


def find_state_dict(content: Any, *, ema: bool = False) -> StateDict | None:
    """The state dict in a loaded file's usual entry, without wrappers and counters. None if it has none."""
    if not isinstance(content, Mapping):
        return None
    for key in EMA_KEYS if ema else PLAIN_KEYS:
        if state := find_state_dict(content.get(key)):
            return state
    if ema or not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()):
        return None
    paths = [[part for part in key.split(".") if part not in WRAPPERS] for key in content]
    tensors = {tuple(path): tensor for path, tensor in zip(paths, content.values(), strict=True) if path}
    tensors = {path: tensor for path, tensor in tensors.items() if path[-1] not in COUNTERS}
    # A network that was saved as an attribute of another, such as a LightningModule's `model`.
    while len({path[0] for path in tensors}) == 1 and all(len(path) > 2 for path in tensors):
        tensors = {path[1:]: tensor for path, tensor in tensors.items()}
    return {".".join(path): tensor for path, tensor in tensors.items()} or None


def count_classes(state: StateDict) -> int:
    """0 for a backbone that was saved without its classifier."""
    weight = state.get("fc.weight")
    return len(weight) if weight is not None and weight.ndim == 2 else 0


def mismatches(state: StateDict, architecture: str) -> dict[str, list[str]]:
    """The keys that keep `state` from fitting, by kind of mismatch. The classifier may have any size, or be absent."""
    shapes = _shapes(architecture_named(architecture), count_classes(state))
    faults = {
        "missing": [key for key in shapes if key not in state],
        "unexpected": [key for key in state if key not in shapes],
        "of another shape": [
            f"{key} ({list(state[key].shape)} for {shape})"
            for key, shape in shapes.items()
            if key in state and list(state[key].shape) != shape
        ],
    }
    return {kind: keys for kind, keys in faults.items() if keys}


@functools.cache
def _shapes(architecture: Architecture, classes: int) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = ResNet(architecture, max(classes, 1))
    return {
        key: list(tensor.shape)
        for key, tensor in model.state_dict().items()
        if not key.endswith(COUNTERS) and (classes or key not in CLASSIFIER)
    }


def architecture_of(state: StateDict) -> str | None:
    return next((name for name in ARCHITECTURES if not mismatches(state, name)), None)


def load_into(model: ResNet, state: StateDict) -> None:
    """Copies a state dict that has no mismatches. What it leaves out, counters or classifier, stays as it is."""
    model.load_state_dict(model.state_dict() | state)

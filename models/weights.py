"""State dicts as other programs save them, and whether one fits a model."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.models import timm_models
from halfstep.models.resnet import ARCHITECTURES, SMALL_STEM, Architecture, ResNet, architecture_named

StateDict = dict[str, Tensor]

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


def classifier_keys(architecture: str) -> list[str]:
    """The keys that have a row for each class."""
    of_one, of_two = (_shapes(_resolved(architecture), classes, None) for classes in (1, 2))
    return [key for key in of_one if of_one[key] != of_two[key]]


def count_classes(state: StateDict, architecture: str) -> int:
    """0 for a backbone that was saved without its classifier."""
    weight = state.get(classifier_keys(architecture)[0])
    return len(weight) if weight is not None and weight.ndim >= 2 else 0


def mismatches(state: StateDict, architecture: str, size: int | None = None) -> dict[str, list[str]]:
    """The keys that keep `state` from fitting, by kind of mismatch. The classifier may have any size, or be absent.

    `size` is the side of the images, which the shapes of some of timm's models depend on.
    """
    classes = count_classes(state, architecture)
    shapes = _shapes(_resolved(architecture), max(classes, 1), size if timm_models.is_timm(architecture) else None)
    if not classes:
        absent = classifier_keys(architecture)
        shapes = {key: shape for key, shape in shapes.items() if key not in absent}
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


def _resolved(architecture: str) -> Architecture | str:
    return architecture if timm_models.is_timm(architecture) else architecture_named(architecture)


@functools.cache
def _shapes(architecture: Architecture | str, classes: int, size: int | None) -> dict[str, list[int]]:
    if isinstance(architecture, str):
        model = timm_models.skeleton(architecture, classes, size)
    else:
        with torch.device("meta"):
            model = ResNet(architecture, classes)
    return {key: list(tensor.shape) for key, tensor in model.state_dict().items() if not key.endswith(COUNTERS)}


def architecture_of(state: StateDict, *, small_stems: bool = False) -> str | None:
    """The one of ours that fits. A 3×3 stem is tried only on request, since no key shows whether a pool follows it."""
    names = [*ARCHITECTURES, *(name + SMALL_STEM for name in ARCHITECTURES if small_stems)]
    return next((name for name in names if not mismatches(state, name)), None)


def load_into(model: nn.Module, state: StateDict) -> None:
    """Copies a state dict that has no mismatches. What it leaves out, counters or classifier, stays as it is."""
    whole = model.state_dict()  # updated in place, to keep the layers' versions
    whole.update(state)
    model.load_state_dict(whole)

"""Weights to load, and the hub where it can be reached."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.models import ARCHITECTURES, build_model
from halfstep.models.resnet import Architecture
from tests.support.runs import COLOURS


def random_state(name="resnet18", classes=3, seed=1):
    """With norm layers that are not all ones and zeros, so that a tensor which fails to load shows."""
    torch.manual_seed(seed)
    model = build_model(name, classes)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.1)
    return {key: value.contiguous() for key, value in model.state_dict().items()}


def make_exportable(monkeypatch):
    """Makes `model=resnet18` a short ResNet of the usual width, which torchvision can build too."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((1, 1, 1, 1), bottleneck=False))


def saved(content, path):
    torch.save(content, path)
    return str(path)


def named(state, path, classes=tuple(COLOURS)):
    return saved({"state_dict": state, "classes": list(classes)}, path)


def classes_file(folder, classes):
    (folder / "outputs.txt").write_text("".join(f"{name}\n" for name in classes))
    return str(folder / "outputs.txt")


def timm_folder(folder, state, **config):
    folder.mkdir(exist_ok=True)
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
    return str(folder)


@functools.cache
def hub_weights(name):
    try:
        return open_weights(f"hf:{name}")
    except UserError as error:
        if not str(error).startswith("cannot download"):
            raise
        pytest.skip(str(error))

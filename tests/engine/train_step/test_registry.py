import importlib.util

import pytest
import torch

from halfstep.engine.audit.run import TAPS
from halfstep.engine.config import OpsConfig
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import SETTINGS, updated
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.registry import LOSSES, OPS, OPTIMIZERS, Loss, Optimizer
from halfstep.engine.train_step.step import TrainStep
from tests.support.runs import random_batch

ROWS = OPS | LOSSES | OPTIMIZERS


def test_every_key_of_ops_and_every_choice_of_a_loss_or_an_optimizer_has_a_row():
    assert set(OPS) == set(TAPS) == set(vars(OpsConfig()))
    assert SETTINGS["train.loss"].rule.wanted == f"one of {', '.join(LOSSES)}"
    assert SETTINGS["optim.name"].rule.wanted == f"one of {', '.join(OPTIMIZERS)}"


@pytest.mark.parametrize("name", ROWS)
def test_a_fused_form_has_a_twin_kernels_and_a_benchmark(name):
    row = ROWS[name]
    assert {"fused", "reference"} <= row.forms.keys()
    assert row.benchmarks
    assert row.kernels
    assert all(importlib.util.find_spec(f"halfstep.ops.kernels.{module}") for module in row.kernels)


def step_with(optimizer, loss):
    config = load_config(["data=synthetic", "model=resnet18", "precision=fp32"])
    config = updated(config, {"optim.name": optimizer, "train.loss": loss})
    return TrainStep(config, 10, DistributedContext(torch.device("cpu")))


def constant_loss(logits, _labels, label_smoothing):
    return 0 * logits.sum() + 7


def test_a_new_optimizer_or_loss_trains_from_its_row(small_resnet, monkeypatch):
    row = Optimizer({"reference": torch.optim.RMSprop}, arguments=lambda optim: {"alpha": optim.momentum})
    monkeypatch.setitem(OPTIMIZERS, "rmsprop", row)
    monkeypatch.setitem(LOSSES, "seven", Loss({"reference": constant_loss}))
    train_step = step_with("rmsprop", "seven")
    train_step.step([random_batch("cpu")], 0.1)
    assert type(train_step.updater.optimizer) is torch.optim.RMSprop
    assert train_step.updater.optimizer.defaults["alpha"] == 0.9
    assert train_step.meter.collect(train_step.world).loss == 7
    assert [train_step.ops.backends()[op] for op in ("optimizer", "loss")] == ["reference"] * 2

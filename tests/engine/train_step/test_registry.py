import importlib.util
from pkgutil import resolve_name

import pytest
import torch

from halfstep.engine.config import OpsConfig
from halfstep.engine.config.cli import load_config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.registry import LOSSES, OPS, OPTIMIZERS, Loss, Optimizer
from halfstep.engine.train_step.step import TrainStep
from tests.support.runs import random_batch

ROWS = OPS | LOSSES | OPTIMIZERS


def test_every_key_of_ops_has_a_row():
    assert set(OPS) == set(vars(OpsConfig()))


@pytest.mark.parametrize("name", ROWS)
def test_a_row_names_real_code_and_a_fused_form_has_an_audit_and_a_benchmark(name):
    row = ROWS[name]
    assert "reference" in row.forms
    assert all(callable(resolve_name(form)) for form in row.forms.values())
    if "fused" in row.forms:
        assert callable(resolve_name(row.audit))
        assert row.benchmarks
        assert row.kernels
        assert all(importlib.util.find_spec(f"halfstep.ops.kernels.{module}") for module in row.kernels)


def step_with(optimizer="sgd", loss="cross_entropy"):
    config = load_config(["data=synthetic", "model=resnet18", "precision=fp32"])
    config.optim.name, config.train.loss = optimizer, loss
    return TrainStep(config, 10, DistributedContext(torch.device("cpu")))


def constant_loss(logits, _labels, label_smoothing):
    return 0 * logits.sum() + 7


def test_a_new_optimizer_or_loss_needs_only_a_registry_row(small_resnet, monkeypatch):
    row = Optimizer({"reference": "torch.optim:RMSprop"}, arguments=lambda optim: {"alpha": optim.momentum})
    monkeypatch.setitem(OPTIMIZERS, "rmsprop", row)
    monkeypatch.setitem(LOSSES, "seven", Loss({"reference": f"{__name__}:constant_loss"}))
    train_step = step_with("rmsprop", "seven")
    train_step.step([random_batch("cpu")], 0.1)
    assert type(train_step.updater.optimizer) is torch.optim.RMSprop
    assert train_step.updater.optimizer.defaults["alpha"] == 0.9
    assert train_step.meter.collect(train_step.world).loss == 7
    assert [train_step.ops.backends()[op] for op in ("optimizer", "loss")] == ["reference"] * 2


@pytest.mark.parametrize(("key", "argument"), [("optim.name", "optimizer"), ("train.loss", "loss")])
def test_an_unknown_optimizer_or_loss_is_refused(key, argument):
    with pytest.raises(UserError, match=f"{key}=lion is not allowed: it must be one of"):
        load_config([f"{key}=lion"])
    with pytest.raises(KeyError, match="lion"):
        step_with(**{argument: "lion"})

"""An optimizer's state through torch.distributed.checkpoint, copies and pickles, and with lazy modules."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from halfstep import ops
from halfstep.ops import apex
from tests.support.apex import apex_from

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OPTIMIZERS = {
    "sgd": partial(ops.FusedSGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "dampened": partial(ops.FusedSGD, lr=0.1, momentum=0.9, dampening=0.5),
    "adamw": partial(ops.FusedAdamW, lr=0.1),
    "lamb": partial(ops.FusedLAMB, lr=0.1),
    "lars": partial(ops.FusedLARS, lr=0.1, weight_decay=0.1, trust=0.1),
}
APEX_OPTIMIZERS = {
    "sgd": partial(apex.make_sgd, lr=0.1, momentum=0.9, weight_decay=0.1, decoupled_weight_decay=True),
    "adamw": partial(apex.make_adamw, lr=0.1),
    "lamb": partial(apex.make_lamb, lr=0.1),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=list(OPTIMIZERS))
each_duplicate = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


def build(make, device="cpu", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).to(device)
    model[0].bias.requires_grad_(False)
    return model, make(model.parameters())


def train(model, optimizer, steps=2):
    """Returns the weights."""
    for _ in range(steps):
        model(torch.arange(4.0, device=next(model.parameters()).device)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def assert_resumes(saved, fresh, folder, options=None):
    dcp.save(dict(zip("mo", get_state_dict(*saved, options=options), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*fresh, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*fresh, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
    torch.testing.assert_close(train(*fresh), train(*saved))


@each_optimizer
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.sample("portable-False|interpreter-True-adamw")
def test_a_distributed_checkpoint_resumes(device, make, flatten, tmp_path):
    saved = build(make, device)
    train(*saved)
    assert_resumes(saved, build(make, device, seed=1), tmp_path, StateDictOptions(flatten_optimizer_state_dict=flatten))


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_distributed_checkpoint_resumes_when_every_step_overflowed(device, name, tmp_path):
    model, optimizer = saved = build(OPTIMIZERS[name], device)
    model(torch.full((4,), torch.inf, device=device)).sum().backward()
    ops.LossScaler(device).step(optimizer)
    optimizer.zero_grad()
    assert_resumes(saved, build(OPTIMIZERS[name], device, seed=1), tmp_path)


@pytest.mark.parametrize(("name", "stock"), [("dampened", torch.optim.SGD), ("adamw", torch.optim.AdamW)])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_distributed_checkpoint_passes_to_and_from_torchs_optimizers(name, stock, direction, tmp_path):
    first, second = [OPTIMIZERS[name], partial(stock, **OPTIMIZERS[name].keywords)][::direction]
    saved, fresh = build(first), build(second, seed=1)
    train(*saved)
    weights, state = get_state_dict(*saved)
    dcp.save(state["state"], checkpoint_id=tmp_path)  # the groups' keys differ
    state = get_state_dict(*fresh)[1]
    dcp.load(state["state"], checkpoint_id=tmp_path)
    set_state_dict(*fresh, model_state_dict=weights, optim_state_dict=state)
    torch.testing.assert_close(train(*fresh), train(*saved))


@each_optimizer
@each_duplicate
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.sample("portable-2|interpreter-2-pickle-sgd")
def test_a_copy_keeps_the_norm_the_clipping_and_the_averages(device, make, duplicate, steps):
    model, optimizer = build(partial(make, max_grad_norm=0.5), device)
    averages = {param: param.detach().clone() for param in model.parameters()}
    optimizer.keep_averages(averages, torch.tensor(0.5, device=device))
    optimizer.grad_norm = torch.zeros((), device=device)
    train(model, optimizer, steps)
    results = [
        (train(model, optimizer), optimizer.grad_norm, list(averages.values()))
        for model, optimizer, averages in (duplicate((model, optimizer, averages)), (model, optimizer, averages))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def lazy_model(device):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(2)).to(device)
    model[1].unused = nn.LazyLinear(1)
    return model


@each_optimizer
@pytest.mark.sample("portable|adamw")
def test_lazy_parameters_train_once_they_have_a_shape(device, make):
    lazy = lazy_model(device)
    optimizer = make(lazy.parameters())
    optimizer.step()
    assert optimizer.state_dict()["state"] == {}
    lazy(torch.zeros(4, device=device))
    plain = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).to(device)
    plain.load_state_dict(lazy.state_dict(), strict=False)
    weights, expected = train(lazy, optimizer), train(plain, make(plain.parameters()))
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)


@each_optimizer
@pytest.mark.sample("portable")
def test_state_may_be_loaded_before_lazy_parameters_have_a_shape(device, make):
    model, optimizer = build(make, device)
    model.requires_grad_()
    train(model, optimizer)
    lazy = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(2)).to(device)
    resumed = make(lazy.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    lazy.load_state_dict(model.state_dict())
    torch.testing.assert_close(train(lazy, resumed), train(model, optimizer), rtol=0, atol=0)


@pytest.mark.parametrize("make", APEX_OPTIMIZERS.values(), ids=list(APEX_OPTIMIZERS))
class TestApex:
    @pytest.fixture(autouse=True)
    def _stand_in(self):
        with apex_from():
            yield

    @pytest.mark.parametrize("flatten", [False, True])
    def test_a_distributed_checkpoint_resumes(self, make, flatten, tmp_path):
        saved = build(make)
        train(*saved)
        assert_resumes(saved, build(make, seed=1), tmp_path, StateDictOptions(flatten_optimizer_state_dict=flatten))

    @each_duplicate
    def test_a_copy_resumes(self, make, duplicate):
        original = build(make)
        train(*original)
        torch.testing.assert_close(train(*duplicate(original)), train(*original), rtol=0, atol=0)


def unfreeze_late(make):
    model, optimizer = build(make)
    model[1].bias.requires_grad_(False)
    train(model, optimizer)
    return train(model.requires_grad_(), optimizer)


def test_under_apex_a_parameter_that_starts_late_trains_as_in_torch_or_stops():
    settings = {"lr": 0.1, "momentum": 0.9}
    with apex_from():
        torch.testing.assert_close(
            *(unfreeze_late(partial(make, **settings)) for make in (apex.make_sgd, torch.optim.SGD))
        )
        for make in (APEX_OPTIMIZERS["adamw"], partial(apex.make_sgd, **settings, dampening=0.5)):
            with pytest.raises(RuntimeError, match="a group of its own"):
                unfreeze_late(make)


def test_a_scaler_refuses_a_second_optimizer_whose_gradients_had_the_old_scale():
    weights, scaler = [torch.ones(2, requires_grad=True) for _ in range(2)], ops.LossScaler("cpu", growth_interval=1)
    optimizers = [ops.FusedSGD([weight], lr=0.25) for weight in weights]
    for weight, optimizer in zip(weights, optimizers, strict=True):  # in turns, each has the scale of its moment
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
    assert torch.cat(weights).tolist() == [0.75] * 4
    scaler.scale(sum(weights).sum()).backward()
    scaler.step(optimizers[0])
    with pytest.raises(RuntimeError, match="moved the scale"):
        scaler.step(optimizers[1])

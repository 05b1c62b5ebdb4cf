import copy
import pickle
import re
from functools import partial

import hypothesis
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from halfstep.ops.loss_scaler import LossScaler
from halfstep.ops.portable import sgd as portable_sgd
from halfstep.ops.runtime.launch import record_launches
from halfstep.ops.sgd import FusedSGD
from tests.support.binaries import EACH_TARGET, assert_fit, compile_launches
from tests.support.cases import each_value
from tests.support.precision import assert_as_exact_as_stock

SHAPES = [(8, 3, 3, 3), (4096 + 5,), (), (6, 4, 1, 1)]
SETTINGS = {"lr": 0.1, "momentum": 0.9, "dampening": 0.25, "weight_decay": 0.01}


def random_tensors(shapes, device, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def make_params(device, shapes=SHAPES, dtype=torch.float32):
    values = [value.to(dtype) for value in random_tensors(shapes, device, seed=0)]
    return [torch.nn.Parameter(v.to(memory_format=torch.channels_last) if v.ndim == 4 else v) for v in values]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(optimizer, seed, scale=1.0, without=()):
    params = params_of(optimizer)
    values = random_tensors([param.shape for param in params], params[0].device, seed)
    for index, (param, value) in enumerate(zip(params, values, strict=True)):
        param.grad = None if index in without else torch.empty_like(param).copy_(value * scale)


def outcome(optimizer):
    """The weights, and the momentum of those that have been updated."""
    state = optimizer.state_dict()["state"]
    weights = {f"weight {index}": param.detach().clone() for index, param in enumerate(params_of(optimizer))}
    return weights | {f"momentum {index}": entry["momentum_buffer"].clone() for index, entry in state.items()}


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


class SideBySide:
    """FusedSGD beside torch.optim.SGD in fp32 and in fp64, on the same weights and gradients."""

    def __init__(self, device, shapes=SHAPES, grouped=list, max_grad_norm=None, **settings):
        settings = SETTINGS | settings
        self.ours = FusedSGD(grouped(make_params(device, shapes)), **settings, max_grad_norm=max_grad_norm)
        self.stock = torch.optim.SGD(grouped(make_params(device, shapes)), **settings)
        self.exact = torch.optim.SGD(grouped(make_params(device, shapes, torch.float64)), **settings)
        self.max_grad_norm, self.steps = max_grad_norm, 0

    def __iter__(self):
        return iter((self.ours, self.stock, self.exact))

    def step(self, take=None, scale=1.0, without=()):
        self.steps += 1
        set_grads(self.ours, self.steps, scale, without)
        (take or self.ours.step)()
        for optimizer in (self.stock, self.exact):
            set_grads(optimizer, self.steps, without=without)
            if self.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(params_of(optimizer), self.max_grad_norm)
            optimizer.step()

    def assert_agree(self):
        outcomes = list(map(outcome, self))
        assert outcomes[0].keys() == outcomes[2].keys()
        for kind in ("weight", "momentum"):  # as one vector: a lone scalar's error says little about stock's
            if names := [name for name in outcomes[0] if kind in name]:
                assert_as_exact_as_stock(*(torch.cat([each[name].flatten() for name in names]) for each in outcomes))


RULES = [
    {"momentum": 0},
    {"dampening": 0},
    {"dampening": 0.25},
    {"dampening": 0, "nesterov": True},
    {"dampening": 0, "weight_decay": 0},
]


def two_groups(first, second):
    return lambda params: [{"params": params[:2], **first}, {"params": params[2:], "lr": 0.03, **second}]


@hypothesis.settings(max_examples=10)
@given(
    rules=st.tuples(st.sampled_from(RULES), st.sampled_from(RULES)),
    size=st.sampled_from([1, 15, 4095, 4096, 8193]),
    max_grad_norm=st.sampled_from([None, 2.0, 1e6]),
    scale=st.sampled_from([None, 1.0, 65536.0]),
    without=st.lists(st.sets(st.integers(0, 2), max_size=2), min_size=3, max_size=3),
)
def test_matches_fp64(device, rules, size, max_grad_norm, scale, without):
    sgds = SideBySide(device, [(size,), (8, 3, 3, 3), (50,)], two_groups(*rules), max_grad_norm)
    take = scale and partial(LossScaler(device, init_scale=scale).step, sgds.ours)
    for missing in without:
        sgds.step(take, scale or 1.0, missing)
    sgds.assert_agree()


@pytest.mark.parametrize("rule", RULES)
def test_portable_update_for_accelerators_matches_fp64(rule, monkeypatch):
    sgds, scaler = SideBySide("cpu", **rule), LossScaler("cpu")

    def from_table(pairs, multiplier, group, skip):
        for slot, grad in pairs:
            portable_sgd._update_from_table(slot, grad, multiplier, sgds.ours._hyperparameters.table[slot.group], skip)

    monkeypatch.setattr(portable_sgd, "_update_on_cpu", from_table)
    for _ in range(3):
        set_grads(sgds.ours, 0, torch.inf)
        scaler.step(sgds.ours)
        sgds.step(partial(scaler.step, sgds.ours), scaler.loss_scale.item())
    sgds.assert_agree()


def test_large_and_empty_parameters(device):
    sgds = SideBySide(device, [(0,), (128, 1025, 3, 3), (3, 0), (7,)], max_grad_norm=100.0)
    for _ in range(2):
        sgds.step(partial(LossScaler(device, init_scale=4).step, sgds.ours), scale=4)
    sgds.assert_agree()


def test_more_parameters_than_the_plan_counts_at_once(device):
    optimizer = FusedSGD(make_params(device, [(1,)] * 260), **SETTINGS)
    set_grads(optimizer, 1, without=range(1, 259))
    optimizer.step()
    assert optimizer.state_dict()["state"].keys() == {0, 259}


@each_value(kind=["LossScaler", "GradScaler"], bad=[torch.inf, -torch.inf, torch.nan])
def test_an_overflowed_step_changes_nothing_even_if_it_is_the_first(device, kind, bad):
    sgds = SideBySide(device, max_grad_norm=2.0)
    scaler = LossScaler(device) if kind == "LossScaler" else torch.amp.GradScaler(device.type)

    def take():
        scaler.step(sgds.ours)
        if kind == "GradScaler":
            scaler.update()

    for position in (0, -1):  # in a full block, and in the tail
        before = outcome(sgds.ours)
        set_grads(sgds.ours, 0, scaler.scale(torch.ones((), device=device)))
        params_of(sgds.ours)[1].grad[position] = bad
        take()
        assert_identical(outcome(sgds.ours), before)
        sgds.step(take, scaler.scale(torch.ones((), device=device)))
        sgds.assert_agree()


def test_grad_scaler_after_an_explicit_unscale(device):
    sgds, scaler = SideBySide(device), torch.amp.GradScaler(device.type)

    def take():
        scaler.unscale_(sgds.ours)
        scaler.step(sgds.ours)

    sgds.step(take, scaler.scale(torch.ones((), device=device)))
    sgds.assert_agree()


def test_without_a_scaler_a_nan_is_not_hidden(device):
    optimizer = FusedSGD(make_params(device), lr=0.1, max_grad_norm=1)
    set_grads(optimizer, 1)
    params_of(optimizer)[2].grad.fill_(torch.nan)
    optimizer.step()
    assert all(param.isnan().all() for param in params_of(optimizer))


def test_only_the_cpu_form_unscales_and_clips_the_gradients_in_place(device):
    optimizer = FusedSGD(make_params(device), **SETTINGS, max_grad_norm=1)
    set_grads(optimizer, 1, scale=65536)
    before = [param.grad.clone() for param in params_of(optimizer)]
    LossScaler(device).step(optimizer)
    after = [param.grad for param in params_of(optimizer)]
    if optimizer._kernels is None and device.type == "cpu":
        norm = torch.nn.utils.get_total_norm(before)
        torch.testing.assert_close(after, [grad / norm for grad in before])
    else:
        assert_identical(after, before)


def test_gradients_may_move_lose_alignment_or_have_other_strides(device):
    sgds = SideBySide(device, max_grad_norm=2.0)

    def step_from_bucket(offset):
        bucket = torch.full((5000,), torch.nan, device=device)
        for param in params_of(sgds.ours):
            param.grad = bucket[offset : offset + param.numel()].view(param.shape).copy_(param.grad)
            offset += param.numel() + 1
        sgds.ours.step()

    for offset in range(4):
        sgds.step(partial(step_from_bucket, offset))
    sgds.assert_agree()


def test_parameters_may_move_and_change_layout(device):
    sgds = SideBySide(device)
    sgds.step(without={0})
    for param in params_of(sgds.ours):
        param.data = torch.empty(param.numel() + 1, device=device)[1:].view(param.shape).copy_(param.data)
    sgds.step()
    sgds.assert_agree()


@pytest.mark.filterwarnings("error:Detected call", "error:Seems like")
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_follows_a_scheduler_of_lr_and_momentum(device, tensor_lr):
    sgds, scaler = SideBySide(device), LossScaler(device, init_scale=1)
    if tensor_lr:
        sgds.ours.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8) for optimizer in sgds]
    for _ in range(4):
        sgds.step(partial(scaler.step, sgds.ours))
        for scheduler in schedulers:
            scheduler.step()
    sgds.assert_agree()


def test_momentum_can_be_switched_on_and_off(device):
    sgds = SideBySide(device, momentum=0)
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer in sgds:
            optimizer.param_groups[0]["momentum"] = momentum
        sgds.step()
    sgds.assert_agree()


def test_a_group_added_later_takes_its_own_first_step(device):
    sgds = SideBySide(device)
    sgds.step()
    for optimizer in sgds:
        optimizer.add_param_group({"params": make_params(device, [(9,)], params_of(optimizer)[0].dtype), "lr": 0.5})
    sgds.step()
    sgds.step()
    sgds.assert_agree()


def test_clearing_the_state_restarts_momentum(device):
    sgds = SideBySide(device)
    sgds.step()
    for optimizer in sgds:
        optimizer.state.clear()
    sgds.step()
    sgds.assert_agree()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_exchanges_state_with_torch(device, steps_before):
    sgds = SideBySide(device)
    for _ in range(steps_before):
        sgds.step(without={2})
    ours, theirs = copy.deepcopy((sgds.ours.state_dict(), sgds.stock.state_dict()))
    for entry in theirs["state"].values():
        entry["momentum_buffer"] = entry["momentum_buffer"].contiguous().cpu()
    sgds.ours.param_groups[0]["lr"] = sgds.stock.param_groups[0]["lr"] = 7.0
    sgds.ours.load_state_dict(theirs)
    sgds.stock.load_state_dict(ours)
    sgds.step()
    sgds.assert_agree()
    torch.testing.assert_close(outcome(sgds.stock), outcome(sgds.ours))


@pytest.mark.parametrize("steps_before", [0, 1])
def test_loading_restores_the_state_in_place(device, steps_before):
    optimizer = FusedSGD(make_params(device), **SETTINGS)
    set_grads(optimizer, 1)
    for _ in range(steps_before):
        optimizer.step()
    weights, saved = copy.deepcopy((params_of(optimizer), optimizer.state_dict()))
    optimizer.step()
    expected = outcome(optimizer)

    def what_a_graph_points_at():
        momenta = [tensor for slot in optimizer._slots for tensor in slot.momentum]
        return [optimizer._kernels, optimizer._hyperparameters, *momenta]

    before = what_a_graph_points_at()
    optimizer.load_state_dict(saved)
    assert list(map(id, what_a_graph_points_at())) == list(map(id, before))
    for param, weight in zip(params_of(optimizer), weights, strict=True):
        param.data.copy_(weight)
    optimizer.step()
    assert_identical(outcome(optimizer), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_resumes_independently(device, duplicate):
    sgds = SideBySide(device, max_grad_norm=2.0)
    sgds.step(without={0})
    original, before = sgds.ours, outcome(sgds.ours)
    sgds.ours = duplicate(original)
    sgds.step()
    sgds.assert_agree()
    assert_identical(outcome(original), before)


def test_closure_and_autograd_version_check(device):
    param = torch.nn.Parameter(torch.ones(2, device=device))
    stale = param.square().sum()

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    assert FusedSGD([param], lr=0.25).step(closure).item() == 2
    assert param.tolist() == [0.75, 0.75]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        ([torch.ones(2)], {"lr": -1}, "lr must be at least 0"),
        ([torch.ones(2)], {"lr": torch.ones(2)}, "one element"),
        ([torch.ones(2)], {"momentum": torch.ones(())}, "only lr may be a tensor"),
        ([torch.ones(2)], {"weight_decay": torch.nan}, "weight_decay must be"),
        ([torch.ones(2)], {"nesterov": True}, "nesterov needs"),
        ([torch.ones(2)], {"max_grad_norm": 0}, "max_grad_norm must be positive"),
        ([{"params": [torch.ones(2)], "maximize": True}], {}, "maximize"),
        ([{"params": []}], {}, "no parameters"),
        ([torch.ones(2).half()], {}, "is torch.float16"),
        ([torch.ones(4)[::2]], {}, "gaps"),
        ([torch.ones(2), torch.ones(2, device="meta")], {}, "one device"),
        pytest.param([torch.ones(2)] * 2, {}, "twice", marks=pytest.mark.filterwarnings("ignore:.*duplicate")),
    ],
)
def test_bad_arguments_are_named(params, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FusedSGD(params, **{"lr": 0.1} | settings)


def test_a_refused_group_state_or_gradient_leaves_the_optimizer_usable():
    sgds = SideBySide("cpu")
    sgds.step()
    with pytest.raises(TypeError, match="float64"):
        sgds.ours.add_param_group({"params": [torch.ones(2).double()]})
    state = copy.deepcopy(sgds.ours.state_dict())
    state["state"][1]["momentum_buffer"] = torch.ones(1)
    with pytest.raises(ValueError, match=r"momentum of shape \(1,\)"):
        sgds.ours.load_state_dict(state)
    sparse = params_of(sgds.ours)[1]
    sparse.grad = sparse.grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        sgds.ours.step()
    sgds.step()
    sgds.assert_agree()


def meta_optimizer(shapes, **settings):
    params = [torch.empty(shape, device="meta") for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return FusedSGD([{"params": [param]} for param in params], **SETTINGS, **settings)


def test_launches_do_not_grow_with_parameters_or_groups():
    with torch.device("meta"):
        optimizer = meta_optimizer([p.shape for p in torchvision.models.resnet50().parameters()])
    with record_launches() as plain:
        optimizer.step()
    optimizer.max_grad_norm = 1.0
    with record_launches() as full:
        LossScaler("meta").step(optimizer)
    assert [launch.kernel.__name__ for launch in plain] == ["plan_kernel", "update_kernel"]
    assert [launch.kernel.__name__ for launch in full] == ["measure_kernel", "plan_kernel", "update_kernel"]


def test_no_host_read(device, monkeypatch):
    optimizer, scaler = FusedSGD(make_params(device), **SETTINGS, max_grad_norm=1), LossScaler(device)
    set_grads(optimizer, 1)
    for read in ("item", "tolist", "__bool__", "__float__"):
        monkeypatch.setattr(torch.Tensor, read, None)
    scaler.step(optimizer)
    LossScaler("meta").step(meta_optimizer(SHAPES, max_grad_norm=1))  # where any read raises
    monkeypatch.undo()
    assert len(optimizer.state_dict()["state"]) == len(SHAPES)


@pytest.fixture
def capturing(monkeypatch):
    """Switches on the host's side of a capture. The kernels then run at once, like a first replay."""

    def switch(on):
        for module in ("halfstep.ops.runtime.optimizer", "halfstep.ops.kernels.sgd"):
            monkeypatch.setattr(f"{module}.is_capturing", lambda device: on)

    return switch


def test_a_captured_step_has_its_own_addresses_and_sends_no_hyperparameters(interpreted, capturing):
    sgds = SideBySide("cpu")
    sgds.step()
    capturing(True)
    sgds.ours.param_groups[0]["lr"] = 7.0
    with record_launches() as launches:
        sgds.step()
    addresses = launches[-1].args[2]
    expected = [param.grad.data_ptr() for param in params_of(sgds.ours)]
    capturing(False)
    sgds.ours.param_groups[0]["lr"] = SETTINGS["lr"]
    sgds.step()
    sgds.assert_agree()
    assert addresses.tolist() == expected


def test_what_a_capture_would_freeze_is_refused(interpreted, capturing):
    optimizer = FusedSGD(make_params("cpu"), **SETTINGS)
    set_grads(optimizer, 1)
    optimizer.step()
    optimizer.state.clear()
    capturing(True)
    with pytest.raises(RuntimeError, match="between replays"):
        optimizer.sync_hyperparameters()
    with pytest.raises(RuntimeError, match="before capture"):
        optimizer.step()


@pytest.mark.gpu
def test_graph_replays_equal_eager_steps():
    eager, graphed = (FusedSGD(make_params("cuda"), **SETTINGS, max_grad_norm=2) for _ in range(2))
    eager_scaler, graphed_scaler = (LossScaler("cuda", growth_interval=2) for _ in range(2))
    factor = torch.ones((), device="cuda")

    def step(optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in params_of(optimizer)) * factor).backward()
        scaler.step(optimizer)

    step(copy.deepcopy(eager), LossScaler("cuda"))  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed, graphed_scaler)
    for index, value in enumerate([torch.inf, 1.0, 0.5, torch.nan, 2.0]):
        factor.fill_(value)
        graphed.load_state_dict(eager.state_dict())
        eager.param_groups[0]["lr"] = graphed.param_groups[0]["lr"] = 0.1 / (index + 1)
        step(eager, eager_scaler)
        graphed.sync_hyperparameters()
        graph.replay()
        assert_identical(outcome(graphed), outcome(eager))
        assert graphed_scaler.state_dict() == eager_scaler.state_dict()


def launch_every_variant():
    for shapes, growth_interval in [([(1,)], 1), (SHAPES, 2000), ([(4096,)] * 16, 7)]:
        for max_grad_norm in (None, 1.0):
            optimizer = meta_optimizer(shapes, max_grad_norm=max_grad_norm)
            optimizer.step()
            LossScaler("meta", growth_interval=growth_interval).step(optimizer)
    averages = {param: param.detach().clone() for param in optimizer.param_groups[0]["params"]}
    optimizer.keep_averages(averages, torch.empty((), device="meta"))
    optimizer.step()


@pytest.mark.parametrize("target", EACH_TARGET)
def test_compiles_with_16_byte_accesses(target):
    binaries = compile_launches(launch_every_variant, target=target)
    assert_fit(binaries)
    for binary in binaries:
        load, store = (r"LDG\.E\.128", r"STG\.E\.128") if "sm" in binary.target else ("load_dwordx4", "store_dwordx4")
        # A thread moves 16 elements of each stream on 32 lanes, and 8 on 64.
        accesses = binary.options.get("BLOCK", 0) // binary.threads // 4
        # The update has a branch with momentum and one without, which share the store of the weights.
        streams = {"measure_kernel": (1, 0), "plan_kernel": (0, 0), "update_kernel": (3 + 2, 1 + 1)}
        streams_in, streams_out = (count + ("average_rate" in binary.arguments) for count in streams[binary.kernel])
        assert len(re.findall(load, binary.assembly)) >= streams_in * accesses, binary
        assert len(re.findall(store, binary.assembly)) >= streams_out * accesses, binary

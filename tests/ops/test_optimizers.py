"""LARS, LAMB, AdamW and SGDW. What they share with SGD, such as moving memory and bad arguments, is in test_sgd.py."""

import copy
import pickle
import re

import pytest
import timm.optim
import torch

from halfstep import ops
from halfstep.ops import reference_optimizers
from halfstep.ops.portable.adaptive import lamb_rule
from halfstep.ops.runtime.launch import record_launches
from tests.ops.test_sgd import assert_identical, make_params, params_of, set_grads
from tests.support.binaries import EACH_TARGET, assert_fit, compile_launches
from tests.support.precision import assert_as_exact_as_stock

SHAPES = [(8, 3, 3, 3), (4096 + 5,), (50,)]


class MLPerfLARS(torch.optim.Optimizer):
    """The benchmark's formula, one tensor at a time."""

    def __init__(self, params, lr, momentum, weight_decay):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            decay = group["weight_decay"]
            for w in (param for param in group["params"] if param.grad is not None):
                size, reach = w.norm(), w.grad.norm()
                ratio = 0.001 * size / (reach + decay * size) if decay and size and reach else 1
                v = group["momentum"] * self.state[w].get("momentum_buffer", 0)
                self.state[w]["momentum_buffer"] = v = v - group["lr"] * ratio * (w.grad + decay * w)
                w += v


# Ours, its twin in the product, the published reference, and their settings.
RULES = {
    "lars": (ops.FusedLARS, reference_optimizers.LARS, MLPerfLARS, {"lr": 2.0, "momentum": 0.9, "weight_decay": 0.05}),
    "lamb": (ops.FusedLAMB, reference_optimizers.LAMB, timm.optim.Lamb, {"lr": 0.02}),
    "adamw": (ops.FusedAdamW, torch.optim.AdamW, torch.optim.AdamW, {"lr": 0.02}),
    "sgdw": (
        lambda *args, **settings: ops.FusedSGD(*args, **settings, decoupled_weight_decay=True),
        reference_optimizers.SGDW,
        timm.optim.SGDW,
        {"lr": 0.1, "momentum": 0.875, "weight_decay": 0.05},
    ),
}
each_rule = pytest.mark.parametrize("rule", RULES)


def make(rule, which, device, dtype=torch.float32, shapes=SHAPES, **settings):
    *decayed, last = make_params(device, shapes, dtype)
    groups = [{"params": decayed}, {"params": [last], "weight_decay": 0}]
    return RULES[rule][which](groups, **RULES[rule][3] | settings)


def outcome(optimizer):
    """The weights and each kind of state, each as one vector."""
    params = params_of(optimizer)
    keys = sorted({key for entry in optimizer.state.values() for key in entry} - {"step"})
    state = {key: [optimizer.state[param].get(key, torch.zeros_like(param)) for param in params] for key in keys}
    return {
        key: torch.cat([each.detach().flatten() for each in values]) for key, values in (state | {"": params}).items()
    }


def references(rule, device, **options):
    return [make(rule, 2, device, dtype, **options) for dtype in (torch.float32, torch.float64)]


def assert_follows(ours, stock, exact):
    assert outcome(ours).keys() == outcome(exact).keys()
    for key in outcome(exact):
        assert_as_exact_as_stock(*(outcome(each)[key] for each in (ours, stock, exact)))


def step_each(optimizers, seed, size=1.0, clip=None):
    for optimizer in optimizers:
        set_grads(optimizer, seed, size)
        if clip:
            torch.nn.utils.clip_grad_norm_(params_of(optimizer), clip)
        optimizer.step()


@each_rule
@pytest.mark.parametrize("clip", [None, 2.0])
@pytest.mark.sample("portable|None")
def test_follows_its_reference_in_fp64_through_overflows_and_growth(device, rule, clip):
    limit = {"max_grad_norm": clip} if clip else {}  # LAMB clips by default
    ours, scaler = make(rule, 0, device, **limit), ops.LossScaler(device, growth_interval=4)
    others = references(rule, device, **limit if rule == "lamb" else {})
    for step in range(12):
        for optimizer in (ours, *others):
            for group in optimizer.param_groups:
                group["lr"] = RULES[rule][3]["lr"] * (1 - step / 15)
        size = 4.0 ** -(step % 6)  # on both sides of the clipping
        set_grads(ours, step, size * scaler.loss_scale)
        if step in (0, 7):
            before = outcome(ours)
            params_of(ours)[1].grad[-1] = torch.inf
            scaler.step(ours)
            after = outcome(ours)  # the first step shows the state, still all zeros
            assert_identical(after, {key: torch.zeros_like(value) for key, value in after.items()} | before)
        else:
            scaler.step(ours)
            step_each(others, step, size, None if rule == "lamb" else clip)
    assert scaler.skipped_steps == 2
    assert_follows(ours, *others)


@each_rule
def test_the_stock_twin_is_the_published_rule(rule):
    twin = make(rule, 1, "cpu", torch.float64)
    published = make(rule, 2, "cpu", torch.float64, **{"max_grad_norm": None} if rule == "lamb" else {})
    for step in range(10):
        step_each([twin, published], step)
    torch.testing.assert_close(outcome(twin), outcome(published), rtol=1e-6, atol=1e-7)  # timm counts steps in fp32


def test_portable_adamw_for_accelerators_matches_fp64(monkeypatch):
    monkeypatch.setattr(ops.FusedAdamW, "_portable_rule", lamb_rule)
    optimizers = [make("adamw", 0, "cpu"), *references("adamw", "cpu")]
    for step in range(5):
        step_each(optimizers, step)
    assert_follows(*optimizers)


@pytest.mark.parametrize("rule", ["lars", "lamb"])
def test_a_trust_ratio_is_1_where_a_norm_is_0_and_spans_many_blocks(device, rule):
    shapes = [(7,), (9,), (0,), (3 * 4096 + 1,), (5,)]
    optimizers = [make(rule, 0, device, shapes=shapes), *references(rule, device, shapes=shapes)]
    for optimizer in optimizers:
        params_of(optimizer)[0].data.zero_()
        set_grads(optimizer, 1)
        params_of(optimizer)[1].grad.zero_()
        optimizer.step()
    assert_follows(*optimizers)


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.5, 0.99999)])
def test_extreme_betas_and_a_parameter_that_starts_late(device, betas):
    optimizers = [make("adamw", 0, device, betas=betas), *references("adamw", device, betas=betas)]
    for optimizer in optimizers:
        for step in range(3):
            set_grads(optimizer, step, without={0} if step < 2 else ())
            optimizer.step()
    assert_follows(*optimizers)


@each_rule
def test_unaligned_gradients_under_grad_scaler_with_an_average(device, rule):
    ours, others = make(rule, 0, device), references(rule, device)
    averages = {param: torch.zeros_like(param) for param in params_of(ours)}
    ours.keep_averages(averages, torch.full((), 0.25, device=device))
    scaler = torch.amp.GradScaler(device.type)
    set_grads(ours, 1, scaler.scale(torch.ones((), device=device)))
    for param in params_of(ours):
        param.grad = torch.empty(param.numel() + 1, device=device)[1:].view(param.shape).copy_(param.grad)
    scaler.step(ours)
    step_each(others, 1)
    assert_follows(ours, *others)
    torch.testing.assert_close(list(averages.values()), [param / 4 for param in averages])


@pytest.mark.parametrize("rule", ["lars", "lamb", "adamw"])
def test_resumes_exactly_from_its_state_and_from_a_pickle(device, rule):
    original = make(rule, 0, device)
    for step in range(2):
        step_each([original], step)
    loaded, unpickled = make(rule, 0, device), pickle.loads(pickle.dumps(original))
    step_each([loaded], 7)
    addresses = [value.data_ptr() for entry in loaded.state.values() for value in entry.values()]
    loaded.load_state_dict(copy.deepcopy(original.state_dict()))
    assert [value.data_ptr() for entry in loaded.state.values() for value in entry.values()] == addresses
    torch._foreach_copy_([param.data for param in params_of(loaded)], params_of(original))
    step_each([original, loaded, unpickled], 2)
    assert_identical([outcome(loaded), outcome(unpickled)], [outcome(original)] * 2)


@pytest.mark.parametrize(("rule", "order"), [("adamw", (0, 2)), ("adamw", (2, 0)), ("lamb", (2, 0)), ("lars", (1, 0))])
def test_state_passes_to_and_from_the_stock_optimizers(rule, order):
    first, second = (make(rule, which, "cpu") for which in order)
    for step in range(3):
        step_each([first], step)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch._foreach_copy_([param.data for param in params_of(second)], params_of(first))
    step_each([first, second], 3)
    torch.testing.assert_close(outcome(second), outcome(first))


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        ("adamw", {"betas": (0.9, 1.0)}, "betas must be"),
        ("lamb", {"eps": -1}, "eps must be at least 0"),
        ("lamb", {"max_grad_norm": 0}, "max_grad_norm must be positive"),
        ("lars", {"trust": 0}, "trust must be above 0"),
    ],
)
def test_bad_arguments_are_named(rule, settings, message):
    with pytest.raises(ValueError, match=message):
        make(rule, 0, "cpu", **settings)


def test_the_state_of_another_rule_is_refused():
    ours = make("adamw", 0, "cpu")
    with pytest.raises(ValueError, match="not the state of a FusedAdamW: it has no eps"):
        ours.load_state_dict(make("lars", 0, "cpu").state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        ours.load_state_dict(make("adamw", 2, "cpu", amsgrad=True).state_dict())
    step_each([ours], 0)


def step_on_meta(rule, shapes=SHAPES, averaged=False):
    optimizer = make(rule, 0, "meta", shapes=shapes)
    for param in params_of(optimizer):
        param.grad = torch.empty_like(param)
    if averaged:
        averages = {param: param.detach().clone() for param in params_of(optimizer)}
        optimizer.keep_averages(averages, torch.empty((), device="meta"))
    ops.LossScaler("meta").step(optimizer)


@pytest.mark.parametrize(("rule", "count"), [("adamw", 3), ("lars", 4), ("lamb", 5)])
def test_a_few_launches_serve_any_number_of_tensors_with_no_host_read(rule, count):
    step_on_meta(rule)  # the portable form. A read of a meta tensor raises
    with record_launches() as launches:
        step_on_meta(rule, [(5,)] * 161)
    assert len(launches) == count


def launch_every_variant():
    for rule in ("lars", "lamb", "adamw"):
        for averaged in (False, True):
            step_on_meta(rule, averaged=averaged)


@pytest.mark.parametrize("target", EACH_TARGET)
def test_compiles_with_16_byte_accesses(target):
    binaries = compile_launches(launch_every_variant, target=target)
    assert_fit(binaries)
    streams = {"lars_kernel": (3, 2), "adamw_kernel": (4, 3), "moments_kernel": (4, 2), "lamb_kernel": (3, 1)}
    assert {binary.kernel for binary in binaries} == {*streams, "measure_kernel", "plan_kernel", "ratio_kernel"}
    wide = (r"LDG\.E\.128", r"STG\.E\.128") if "sm" in target else ("load_dwordx4", "store_dwordx4")
    for binary in (binary for binary in binaries if binary.kernel in streams):
        accesses = binary.options["BLOCK"] // binary.threads // 4
        for pattern, count in zip(wide, streams[binary.kernel], strict=True):
            expected = (count + ("average_rate" in binary.arguments)) * accesses
            assert len(re.findall(pattern, binary.assembly)) >= expected, binary

"""Each fused convolution alone, against fp64."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from halfstep.ops import tiles
from halfstep.ops.conv.autotune import trials
from halfstep.ops.conv.autotune.check import three_ways
from halfstep.ops.conv.autotune.choose import Tuner
from halfstep.ops.conv.autotune.units import Shape, Unit
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.launch import record_launches
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import CANDIDATES, tiles_for
from tests.support.cases import each_value
from tests.support.fences import Fences
from tests.support.precision import assert_as_exact_as_stock

# Neither the row counts (147 or 48) nor these widths are multiples of a tile.
SHAPES = {
    "first": Shape("first", 4, 16, 13, stride=2),
    "first-unpadded": Shape("first", 3, 16, 12, stride=2),
    "stem": Shape("stem", 24, 24, 7),
    "conv1": Shape("conv1", 80, 48, 7, takes_relu_mask=True),
    "conv1-first": Shape("conv1", 16, 32, 7),
    "conv1-strided": Shape("conv1", 144, 16, 7, stride=2, takes_relu_mask=True),
    "conv2": Shape("conv2", 80, 80, 7, groups=20),
    "conv2-strided": Shape("conv2", 32, 32, 7, stride=2, groups=2),
    "conv3": Shape("conv3", 48, 144, 7),
    "shortcut": Shape("shortcut", 16, 80, 7),
    "shortcut-strided": Shape("shortcut", 80, 32, 7, stride=2),
    "junction": Shape("junction", 80, 48, 7, previous=16),
    "junction-strided": Shape("junction", 48, 16, 7, stride=2, previous=80),
}
FOLDS = ["conv3", "shortcut-strided"]
IN_LONG_SPANS = ["conv1", "conv2-strided", "shortcut", "junction"]


def make_case(name, device, dtype=torch.float16, images=3, shape=None):
    shape = shape or SHAPES[name]
    if shape.kind not in ("stem", "conv3", "shortcut") and not uses_kernels("conv", device):
        pytest.skip("its portable form is the layers themselves")
    torch.manual_seed(0)
    unit = replace(Unit.random(shape, training=True), norm_before=None)
    for layer in unit.layers:
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
            continue
        for values, low in (
            (layer.weight, -1),
            (layer.bias, -0.5),
            (layer.running_mean, -0.5),
            (layer.running_var, 0.5),
        ):
            values.data.uniform_(low, 1.0)
    for layer in (unit.conv, unit.layers):
        layer.to(device)
    inputs = unit.random_inputs(images, dtype)
    size = -(-shape.size // (2 if shape.kind == "stem" else unit.conv.stride[0]))
    grad = torch.randn(images, size, size, shape.outputs, dtype=dtype, device=device).permute(0, 3, 1, 2)
    return unit, inputs, grad


def check(unit, inputs, grad, chosen=None):
    seen = {}
    for results in three_ways(unit, chosen or next(iter(CANDIDATES)), inputs, grad):
        fused, stock = results.fused, results.stock
        sums_a_fork = unit.shape.kind in ("stem", "conv3") and results.quantity.startswith("norm ")
        if sums_a_fork or results.quantity.startswith("weight gradient"):  # stock's are 16-bit results too
            fused, stock = fused.to(grad.dtype), stock.to(grad.dtype)
        try:
            assert_as_exact_as_stock(fused, stock, results.exact)
        except AssertionError as error:
            raise AssertionError(f"{results.quantity}: {error}") from None
        seen[results.quantity] = results.fused
    assert len(seen) >= 7
    return seen


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float16) for name in SHAPES if name not in IN_LONG_SPANS]
    + [("conv3", torch.bfloat16)]
    + [pytest.param(name, torch.bfloat16, marks=pytest.mark.sweep) for name in ("stem", "conv1", "conv2-strided")]
    + [pytest.param(name, torch.bfloat16, marks=pytest.mark.sweep) for name in ("first", "junction")],
    ids=str,
)
def test_matches_fp64(device, name, dtype):
    check(*make_case(name, device, dtype))


@each_value(rate=[0.3, 0.003, 1], size=[7, 1], dtype=[torch.float16, torch.bfloat16])
@pytest.mark.sample(r"-0.3-7-torch.float16")
def test_drop_path_matches_fp64(device, rate, size, dtype):
    images = 4 if size > 1 else 70
    unit, inputs, grad = make_case("", device, dtype, images, Shape("conv3", 48, 144, size))
    drop_path = (torch.arange(images, device=device) % 3 != 1) * (1 / (1 - rate) if rate < 1 else 0.0)
    results = check(unit, [*inputs, drop_path], grad)
    assert torch.equal(results["output"][1], inputs[1][1])
    assert results["input gradient"][1].any() == (rate < 1)  # a dropped image still counts in the statistics


def test_drop_path_in_a_junction_matches_fp64(device):
    unit, inputs, grad = make_case("junction", device, images=4)
    results = check(unit, [*inputs, torch.tensor([1.25, 0, 1.25, 1.25], device=device)], grad)
    assert torch.equal(results["output of conv3"][1], inputs[1][1])


@pytest.mark.parametrize("chosen", [*CANDIDATES, tiles.INTERPRETED], ids=str)
@pytest.mark.parametrize("name", ["first", "stem", "conv1", "conv1-strided", "conv2", *FOLDS, "junction-strided"])
@pytest.mark.sample(r"interpreter-conv\d-256")
def test_every_tile_size_matches_fp64_and_writes_all_of_its_results_and_nothing_else(device, name, chosen, monkeypatch):
    if device.type == "cuda" and chosen not in tiles_for(device):
        pytest.skip("not for this card")
    if name in ("first", "stem") and chosen != next(iter(CANDIDATES)):
        pytest.skip("its tiles are fixed")
    if not uses_kernels("conv", device):
        pytest.skip("the portable form has no tiles")
    unit, inputs, grad = make_case(name, device, images=5)
    with Fences() as fences:
        fenced = [torch.empty_like(each).copy_(each) for each in inputs]
        check(unit, fenced, grad, chosen)
    fences.check()


@pytest.mark.parametrize(("rows", "fault"), [(1, "a write after"), (-1, "a missing write")])
def test_the_fences_show_a_kernel_that_miscounts_its_rows(interpreted, monkeypatch, rows, fault):
    from halfstep.ops.kernels import pointwise

    monkeypatch.setattr(pointwise, "rows_of", lambda x: rows_of(x) + rows)
    x = torch.ones(4, 16, 5, 5, dtype=torch.half).to(memory_format=torch.channels_last)
    with Fences() as fences:
        pointwise.input_gradient(x[:3], x.new_ones(16, 16, 1, 1), None, 1, None, next(iter(CANDIDATES)))
    with pytest.raises(AssertionError, match=fault):
        fences.check()


@pytest.mark.sweep
@each_value(group=[4, 8, 16, 32, 64], size=[1, 2, 6, 6], stride=[1, 2])
def test_every_group_width_matches_fp64(device, group, size, stride):
    check(*make_case("", device, images=16, shape=Shape("conv2", 128, 128, size, stride, 128 // group)))


@pytest.mark.parametrize("name", [*IN_LONG_SPANS, "conv3"])
def test_spans_of_several_tiles_match_fp64(device, name):
    with record_launches() as launches:
        results = check(*make_case(name, device, images=12))
    if uses_kernels("conv", device):
        spans = {each.kernel.__name__: dict(zip(each.kernel.arg_names, each.args, strict=False)) for each in launches}
        looping = {"conv1": "pointwise", "conv2-strided": "grouped", "conv3": "fold_gradient", "shortcut": "gram"}
        assert spans[f"{looping.get(name, name)}_kernel"]["span"] >= 4 * 64
        assert ("norm weight gradient of the norm before" in results) == (name in ("conv3", "junction"))


def test_a_channel_that_is_large_only_in_each_images_corner_keeps_its_variance(device):
    unit, (x,), grad = make_case("", device, torch.bfloat16, 16, Shape("shortcut", 16, 16, 8))
    x *= 0.03
    x[:, :, 0, 0] = 4
    results = {each.quantity: each for each in three_ways(unit, next(iter(CANDIDATES)), [x], grad)}
    torch.testing.assert_close(
        results["running variance"].fused.double(), results["running variance"].exact, rtol=1e-5, atol=0
    )


def test_a_wide_input_matches_fp64(device):
    check(*make_case("", device, shape=Shape("shortcut", 272, 16, 5)))


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 11, 56, 57 * 57, 2**16, 2**16 + 1, 1_000_003])
def test_a_strided_views_rows_are_divided_exactly(divisor):
    layout_of = pytest.importorskip("halfstep.ops.kernels.matmul").layout_of
    _, (factor, shift, _) = layout_of(
        torch.empty(2, 2, 2 * divisor, 16, device="meta").permute(0, 3, 1, 2)[:, :, ::2, ::2]
    )
    multiples = torch.cat([torch.arange(1, 1000), (2**30 - 1) // divisor - torch.arange(1000)]) * divisor
    rows = torch.cat([multiples, multiples - 1])
    assert factor < 2**31
    assert torch.equal(rows * factor >> (30 + shift), rows // divisor)


def test_many_spans_match_fp64(device, monkeypatch):
    monkeypatch.setattr("halfstep.ops.conv.autotune.check.TILES_PER_PROGRAM", 1)
    check(*make_case("", device, images=9, shape=Shape("conv3", 16, 16, 17)))


@each_value(name=["conv3", "shortcut-strided", "stem", "stem"], gamma=[1e-7, 0.0])
@pytest.mark.sample("1e-07")
def test_a_zero_or_tiny_gamma_matches_fp64(device, name, gamma):
    unit, inputs, grad = make_case(name, device)
    unit.norm.weight.data *= gamma
    results = check(unit, inputs, grad * 1024)  # at a loss scale, so that the input's gradient is not all zeros
    assert results["input gradient"].any() == (gamma > 0)
    assert results["norm weight gradient"].any()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*FOLDS, "conv1", "conv2"])
def test_dead_channels_match_fp64(device, name):
    unit, inputs, grad = make_case(name, device)
    inputs[0][:, 3], inputs[0][:, 5] = 0, 2.5
    unit.conv.weight.data[7] = 0
    unit.norm.bias.data[9] = -100
    check(unit, inputs, grad)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*FOLDS, "conv1", "stem"])
def test_a_mean_far_above_the_spread_matches_fp64(device, name):
    unit, inputs, grad = make_case(name, device)
    inputs[0] += 200
    check(unit, inputs, grad)


def test_the_variance_holds_when_the_mean_is_large(device):
    unit, inputs, grad = make_case("shortcut-strided", device)
    inputs[0] += 500
    results = {each.quantity: each for each in three_ways(unit, next(iter(CANDIDATES)), inputs, grad)}
    ours, exact = (
        value - 0.9 * unit.norm.running_var
        for value in (results["running variance"].fused.double(), results["running variance"].exact)
    )
    # The mean of squares less the squared mean would be wrong in the first or second digit.
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_value(name=["stem", "conv1", "conv2", *FOLDS, "junction"], bad=[torch.nan, torch.inf])
def test_an_overflow_is_seen_in_both_directions(device, name, bad):
    unit, inputs, grad = make_case(name, device, images=2)

    def forward(x, *residual):
        pixels = x[:, :, ::2, ::2] if name == "shortcut-strided" else x
        return unit.fused(tiles_for(device)[0], [pixels, *residual], unit.relu_mask_of(inputs[0]), fork=True)[0]

    unit.norm.bias.data[5] = 1  # a closed ReLU would rightly stop it
    grad[0, 5] = bad
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = forward(*leaves)
    assert y.isfinite().all()
    assert not any(each.isfinite().all() for each in torch.autograd.grad(y, [leaves[0], unit.weights[-1]], grad))
    inputs[0][0, 5, 0, 0] = bad
    assert forward(*inputs).isnan().any()


def assert_repeatable(name, device, images):
    unit, inputs, _ = make_case(name, device, images=images)
    work = unit.work(tiles_for(device)[0], inputs)
    torch.testing.assert_close(work(), work(), rtol=0, atol=0)


def test_two_runs_agree_bit_for_bit(device):
    assert_repeatable("conv3", device, images=2)


@pytest.mark.gpu
@pytest.mark.real_gpu("programs that run at the same time")
@pytest.mark.parametrize("name", ["conv1", "conv2", "conv3", "junction"])
def test_many_programs_do_not_race(name):
    assert_repeatable(name, torch.device("cuda"), images=64)


def test_a_timing_is_cached_until_a_kernel_changes(monkeypatch, tmp_path):
    def new_tuner():
        return Tuner([SHAPES["conv3"]], torch.device("cpu"), 4, torch.float16, True, tmp_path)

    pytest.importorskip("triton")
    monkeypatch.setattr(trials, "try_unit", lambda *_: trials.Trial(1.0))
    tuner = new_tuner()
    tuner.time(*tuner.missing)
    assert not new_tuner().missing
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"edited" if path.match("kernels/fold.py") else read(path))
    assert new_tuner().missing

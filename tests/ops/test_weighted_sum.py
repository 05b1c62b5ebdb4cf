import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfstep.ops.runtime.launch import record_launches
from halfstep.ops.weighted_sum import weighted_sum
from tests.support.binaries import EACH_TARGET, assert_fit, compile_launches
from tests.support.cases import each_value
from tests.support.precision import assert_as_exact_as_stock

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def random(*shape, device, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def stock_sum(tensors, weights):
    return sum(tensor * weight for tensor, weight in zip(tensors, weights, strict=True))


def assert_is_the_sum(result, tensors, weights):
    numbers = [float(weight) for weight in weights]
    assert result.dtype == tensors[0].dtype
    exact = stock_sum([tensor.double() for tensor in tensors], numbers)
    assert_as_exact_as_stock(result, stock_sum(tensors, numbers), exact)


@given(
    count=st.sampled_from([0, 1, 17, 2047, 2048, 5000]),
    dtype=st.sampled_from(DTYPES),
    terms=st.lists(st.tuples(st.floats(-8, 8, width=32), st.booleans()), min_size=1, max_size=6),
    offset=st.integers(0, 3),
    in_place=st.booleans(),
)
def test_matches_fp64(device, count, dtype, terms, offset, in_place):
    tensors = [random(count + offset, device=device, dtype=dtype, seed=seed)[offset:] for seed in range(len(terms))]
    weights = [torch.tensor([value], device=device) if on_device else value for value, on_device in terms]
    before = [tensor.clone() for tensor in tensors]
    result = weighted_sum(tensors, weights, out=tensors[0] if in_place else None)
    assert_is_the_sum(result, before, weights)
    assert (result is tensors[0]) == in_place
    assert all(map(torch.equal, tensors[in_place:], before[in_place:]))


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@each_value(layout=list(LAYOUTS), dtype=[torch.float16, torch.float32])
def test_any_mix_of_layouts(device, layout, dtype):
    x = LAYOUTS[layout](random(2, 3, 4, 5, device=device, dtype=dtype))
    for arrange in LAYOUTS.values():
        y = arrange(random(2, 3, 4, 5, device=device, dtype=dtype, seed=1))
        assert_is_the_sum(weighted_sum([x, y], [0.3, -2]), [x, y], [0.3, -2])
        if layout != "expanded":
            out = LAYOUTS[layout](torch.empty_like(x))
            assert_is_the_sum(weighted_sum([y, x], [0.3, -2], out=out), [y, x], [0.3, -2])


def test_long_channels_last_input_keeps_its_layout(device, monkeypatch):
    monkeypatch.setattr("halfstep.ops.runtime.memory_layout._CPU_RUN", 100)
    tensors = [LAYOUTS["channels_last"](random(9, 8, 7, 6, device=device, dtype=torch.half, seed=s)) for s in (0, 1)]
    result = weighted_sum(tensors, [0.3, 0.7])
    assert result.stride() == tensors[0].stride()
    assert_is_the_sum(result, tensors, [0.3, 0.7])


def test_partial_sums_are_neither_rounded_nor_overflow(device):
    large, small = (torch.tensor(value, dtype=torch.float16, device=device) for value in (60000.0, 1.0))
    assert weighted_sum([large, small, large], [2, 1, -2]).item() == 1


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in the interpreter
def test_inf_and_nan_come_through_even_at_weight_zero(device):
    x = torch.tensor([torch.inf, torch.nan, 1.0, 1.0], device=device)
    y = torch.tensor([1.0, 1.0, torch.inf, 1.0], device=device)
    assert_is_the_sum(weighted_sum([x, y], [1, 0]), [x, y], [1, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_match_fp64(device, dtype):
    def gradients(function, tensor_type, weight_type):
        tensors = [random(3000, device=device, dtype=dtype, seed=s).to(tensor_type).requires_grad_() for s in range(3)]
        a, b = (torch.tensor(value, device=device).to(weight_type).requires_grad_() for value in (0.3, [-1.7]))
        result = function(tensors, [a, 0.5, b])
        incoming = random(3000, device=device, dtype=dtype, seed=9).to(result.dtype)
        return torch.autograd.grad(result, [*tensors, a, b], incoming)

    ours, stock = (gradients(function, dtype, torch.float32) for function in (weighted_sum, stock_sum))
    for each in zip(ours, stock, gradients(stock_sum, torch.float64, torch.float64), strict=True):
        assert_as_exact_as_stock(*each)


def test_fp64_is_twice_differentiable(device):
    inputs = [random(*shape, device=device, dtype=torch.float64).requires_grad_() for shape in [(3,), (3,), (1,)]]

    def function(x, y, a):
        return weighted_sum([x, y], [a, 0.1])

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_a_weight_alone_can_need_a_gradient(device):
    x, weight = torch.arange(4.0, device=device), torch.tensor(2.0, device=device, requires_grad=True)
    weighted_sum([x, x], [weight, 1]).sum().backward()
    assert weight.grad.item() == 6


def test_autograd_notices_a_write_to_out(device):
    x = torch.ones(3, device=device, requires_grad=True)
    loss = x.square().sum()
    with pytest.raises(RuntimeError, match="not differentiable"):
        weighted_sum([x], [2], out=x)
    with torch.no_grad():
        weighted_sum([x], [2], out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_out_overlaps_nothing_but_the_first_input(device):
    memory = torch.ones(12, device=device)
    x, y = memory[:4].view(2, 2), memory[4:8].view(2, 2)
    for tensors, weights, out in [
        ([x, y], [1, 1], y),
        ([x, x], [1, 1], x),
        ([x], [1], memory[1:5].view(2, 2)),
        ([x], [1], x.T),
        ([x], [memory[3]], x),
        ([x], [1], memory[8:10].expand(2, 2)),
    ]:
        with pytest.raises(ValueError, match="overlap"):
            weighted_sum(tensors, weights, out=out)
    for out in (memory[:4].view(2, 2), memory[8:].view(2, 2), torch.empty_like(x)):
        assert weighted_sum([x, y], [1, 1], out=out) is out


@pytest.mark.parametrize(
    ("tensors", "weights", "out", "message"),
    [
        ([], [], None, "at least one"),
        ([torch.ones(2)], [1, 2], None, "got 2 for 1"),
        ([torch.ones(2), torch.ones(3)], [1, 2], None, r"tensors\[1\] .* shape \(3,\)"),
        ([torch.ones(2), torch.ones(2).half()], [1, 2], None, r"tensors\[1\] is torch.float16"),
        ([torch.ones(2).long()], [1], None, "floating-point"),
        ([torch.ones(2)], [torch.ones(2)], None, r"weights\[0\] .* shape \(2,\)"),
        ([torch.ones(2)], [torch.ones(1, device="meta")], None, "on meta"),
        ([torch.ones(2)], ["1"], None, "is str"),
        ([torch.ones(2)], [1], torch.ones(3), "out is"),
    ],
)
def test_bad_input_is_named(tensors, weights, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        weighted_sum(tensors, weights, out=out)


def test_two_inputs_take_one_launch_and_neither_form_reads_the_host():
    x, weight = torch.empty(9, device="meta"), torch.empty(1, device="meta")
    assert weighted_sum([x, x], [weight, weight]).is_meta
    with record_launches() as launches:
        weighted_sum([x, x], [weight, weight])
    assert len(launches) == 1


def launch_every_variant():
    weight = torch.empty(1, device="meta")
    for dtype, count in zip(DTYPES, (1, 5001, 2**31 + 16), strict=True):
        x = torch.empty(count, dtype=dtype, device="meta")
        weighted_sum([x, x], [1.0, weight])
        if dtype == torch.float16:
            weighted_sum([x, x, x], [weight, weight, 0.5])  # into an fp32 partial sum, and out of it
    x = torch.empty(5001, device="meta")
    weighted_sum([x], [1.0])
    weighted_sum([x, x], [weight, 0.5])


@pytest.mark.parametrize("target", EACH_TARGET)
def test_compiles_with_16_byte_accesses(target):
    binaries = compile_launches(launch_every_variant, target=target)
    assert_fit(binaries)
    for binary in binaries:
        wide = [r"LDG\.E\.128", r"STG\.E\.128"] if "sm" in binary.target else ["load_dwordx4", "store_dwordx4"]
        assert all(re.search(instruction, binary.assembly) for instruction in wide), binary

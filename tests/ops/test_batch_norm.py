import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.ops import FusedBatchNormAct
from halfstep.ops.reference import BatchNormAct
from tests.support import interpreter
from tests.support.cases import each_pair, each_value
from tests.support.norms import NORM_CHANGES
from tests.support.precision import assert_as_exact_as_stock

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(autouse=True)
def _gpu_tiles(monkeypatch):
    if interpreter.AVAILABLE:
        monkeypatch.setattr("halfstep.ops.kernels.batch_norm.INTERPRETED_AS_ON_A_GPU", 1000)


def make_case(shape, dtype, seed=0, mean=0.0):
    torch.manual_seed(seed)
    x, residual, *grads = (torch.randn(shape).to(memory_format=torch.channels_last) for _ in range(4))
    state = {name: torch.rand(shape[1]) + 0.5 for name in ("weight", "running_var")}
    state |= {name: torch.randn(shape[1]) for name in ("bias", "running_mean")}
    x = x * state["weight"].flip(0)[:, None, None] + mean
    return state, x.to(dtype), residual.to(dtype), [grad.to(dtype) for grad in grads]


def run(layer, state, x, residual, grads, relu_mask=None, drop_path=None):
    """Every result of a forward and backward pass. The mask `relu_mask` replaces the ReLU, which rounding can flip."""
    layer.load_state_dict(state | {"num_batches_tracked": torch.tensor(3)})
    x, residual = (None if each is None else each.detach().requires_grad_() for each in (x, residual))
    outputs = layer(x, residual, drop_path, fork=True)
    if relu_mask is not None:
        outputs = (outputs[0] * relu_mask,) * 2
    torch.autograd.backward(outputs[: len(grads)], grads)
    results = {"y": outputs[0].detach(), "x": x.grad, "weight": layer.weight.grad, "bias": layer.bias.grad}
    return results | dict(layer.named_buffers()) | ({} if residual is None else {"residual": residual.grad})


def check(device, state, x, residual, grads, relu=True, training=True, drop_path=None):
    def results(layer, dtype, relu_mask=None):
        moved = [None if each is None else each.to(device, dtype) for each in (x, residual, *grads)]
        layer = layer.to(device, torch.promote_types(dtype, torch.float32)).train(training)
        return run(
            layer, state, moved[0], moved[1], moved[2:], relu_mask, None if drop_path is None else drop_path.to(device)
        )

    channels = x.shape[1]
    ours = results(FusedBatchNormAct(channels, relu=relu), x.dtype)
    relu_mask = ours["y"] > 0 if relu else None
    stock, exact = (results(BatchNormAct(channels, relu=False), dtype, relu_mask) for dtype in (x.dtype, torch.float64))
    assert ours.pop("num_batches_tracked") == 3 + training
    if relu:
        assert_as_exact_as_stock(
            ours["y"], *(results(BatchNormAct(channels), t)["y"] for t in (x.dtype, torch.float64))
        )
    for name, value in ours.items():
        if name in ("weight", "bias") and len(grads) == 2:  # sums of 16-bit roundings, so no more exact than those
            value, stock[name] = value.to(x.dtype), stock[name].to(x.dtype)
        assert_as_exact_as_stock(value, stock[name], exact[name])


@each_pair(relu=[True, False], with_residual=[True, False], consumers=[1, 2], training=[True, False])
def test_every_variant_matches_fp64(device, relu, with_residual, consumers, training):
    state, x, residual, grads = make_case((3, 72, 5, 7), torch.float16)
    check(device, state, x, residual if with_residual else None, grads[:consumers], relu, training)


@each_value(relu=[True, False], dtype=DTYPES)
@pytest.mark.sample("True-torch.float16")
def test_drop_path_matches_fp64(device, relu, dtype):
    state, x, residual, grads = make_case((4, 72, 5, 7), dtype)
    check(device, state, x, residual, grads[: 1 + relu], relu, drop_path=torch.tensor([1, 0, 1, 1]) / 0.7)


@pytest.mark.parametrize(
    ("with_residual", "drop_path", "expected"),
    [
        (True, torch.ones(3), r"needs shape \(2,\)"),
        (True, torch.ones(2, device="meta"), "on meta"),
        (True, torch.ones(2, requires_grad=True), "no gradient"),
        (False, torch.ones(2), "needs a residual"),
    ],
)
def test_a_bad_drop_path_is_named(with_residual, drop_path, expected):
    x = torch.zeros(2, 8, 4, 4)
    with pytest.raises(ValueError, match=expected):
        FusedBatchNormAct(8)(x, x if with_residual else None, drop_path)


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(2, 4), st.integers(8, 140), st.integers(2, 7), st.integers(2, 7)),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 99),
    at_block_end=st.booleans(),
)
def test_any_shape_and_type_matches_fp64(device, shape, dtype, seed, at_block_end):
    state, x, residual, grads = make_case(shape, dtype, seed)
    check(device, state, x, residual if at_block_end else None, grads[: 1 + at_block_end])


@pytest.mark.parametrize("units", [0, 2, 512])
def test_spans_of_several_tiles_and_many_spans_match_fp64(device, monkeypatch, units):
    monkeypatch.setattr(pytest.importorskip("halfstep.ops.kernels.batch_norm"), "multiprocessors", lambda _: units)
    check(device, *make_case((5, 16, 11, 13), torch.float32))


def test_a_large_input_matches_fp64(device):
    check(device, *make_case((8, 96, 17, 17), torch.float16))


def test_a_contiguous_input_and_an_expanded_gradient_match_fp64(device):
    state, x, residual, grads = make_case((3, 16, 4, 4), torch.float32)
    check(device, state, x.contiguous(), residual.contiguous(), [grads[0][:, :, :1, :1].expand_as(x)])


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.float16, 500)])
def test_the_variance_holds_when_the_mean_is_large(device, dtype, mean):
    _, x, _, _ = make_case((6, 16, 9, 9), dtype, mean=mean)
    layer = FusedBatchNormAct(16).to(device)
    layer.momentum = 1.0
    layer(x.to(device))
    # The mean of squares less the squared mean would be wrong in the first digit.
    torch.testing.assert_close(layer.running_var.cpu().double(), x.double().var((0, 2, 3)), rtol=1e-3, atol=0)


@each_value(bad=[torch.nan, torch.inf], with_residual=[True, False])
def test_an_overflow_passes_through_the_relu_both_ways(device, bad, with_residual):
    state, x, residual, grads = make_case((2, 8, 3, 3), torch.float16)
    x[0, 5, 0, 0] = bad
    residual = residual.to(device) if with_residual else None
    results = run(FusedBatchNormAct(8).to(device), state, x.to(device), residual, [grads[0].to(device)])
    for name in ("y", "x"):
        assert results[name].isnan().any((0, 2, 3)).tolist() == [channel == 5 for channel in range(8)]


def test_two_runs_agree_bit_for_bit(device):
    state, *tensors, grads = make_case((8, 64, 9, 9), torch.float16)
    inputs = [each.to(device) for each in tensors], [grad.to(device) for grad in grads]
    first, second = (run(FusedBatchNormAct(64).to(device), state, *inputs[0], inputs[1]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "residual", "expected"),
    [
        ((2, 8, 4), None, r"shape \(N, 8, H, W\)"),
        ((2, 9, 4, 4), None, r"shape \(N, 8, H, W\)"),
        ((1, 8, 1, 1), None, "more than one value"),
        ((2, 8, 4, 4), torch.zeros(2, 8, 1, 1), "the residual is"),
        ((2, 8, 4, 4), torch.zeros(2, 8, 4, 4).half(), "the residual is torch.float16"),
    ],
)
def test_bad_input_is_named(shape, residual, expected):
    with pytest.raises(ValueError, match=expected):
        FusedBatchNormAct(8)(torch.zeros(shape), residual)


def one_rank_of_a_synced_norm(rank, rendezvous):
    interpreter.load_kernels()
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    state, x, residual, grads = make_case((5, 16, 3, 3), torch.float32, mean=3.0)
    expected = run(BatchNormAct(16), state, x, residual, grads)
    mine = (slice(0, 2), slice(2, 5))[rank]
    for interpret in "01"[: 1 + interpreter.AVAILABLE]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", interpret)
            ours = run(FusedBatchNormAct(16, sync=True), state, x[mine], residual[mine], [each[mine] for each in grads])
        for name in ("weight", "bias"):
            dist.all_reduce(ours[name])
        torch.testing.assert_close(ours, {name: v[mine] if v.ndim == 4 else v for name, v in expected.items()})
    for name, change in NORM_CHANGES.items():
        synced, whole = FusedBatchNormAct(16, sync=True), BatchNormAct(16)
        results = []
        for layer, rows in ((synced, mine), (whole, slice(None))):
            change(layer)
            for shift in (0, 1):
                leaf = x.clone().requires_grad_()
                y = layer(leaf[rows] + shift, residual[rows])
                y.backward(grads[0][rows])
            results.append((y if layer is synced else y[mine], leaf.grad[mine], dict(layer.named_buffers())))
        torch.testing.assert_close(*results, msg=lambda text, name=name: f"{name}: {text}")
    dist.destroy_process_group()


@pytest.mark.sweep
def test_synced_ranks_with_uneven_shares_match_one_large_batch(tmp_path):
    torch.multiprocessing.spawn(one_rank_of_a_synced_norm, args=(tmp_path / "rendezvous",), nprocs=2)

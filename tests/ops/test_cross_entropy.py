import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.ops.cross_entropy import cross_entropy_with_hits, softmax_cross_entropy
from tests.support.cases import each_pair, each_value
from tests.support.precision import assert_as_exact_as_stock

# The interpreter computes with NumPy, which warns about the infinities and NaNs that these tests feed it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
REDUCTIONS = ["mean", "sum", "none"]
INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_batch(shape, dtype, device, *, dim=1, soft=False):
    logits = (3 * torch.randn(shape)).to(device, dtype)
    if soft:  # rows that do not sum to 1
        return logits, (torch.rand(shape) * 3 / shape[dim]).to(device)
    return logits, torch.randint(shape[dim], logits.select(dim, 0).shape).to(device)


def stock_loss(logits, target, *, dtype=torch.float32, dim=1, weight=None, **options):
    if target.is_floating_point():
        target = target.to(dtype).movedim(dim, 1)
    weight = None if weight is None else weight.to(dtype)
    return F.cross_entropy(logits.to(dtype).movedim(dim, 1), target, weight, **options)


def loss_and_gradient(function, logits, target, scale=1.0, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, **options)
    incoming = scale * torch.linspace(1, 2, loss.numel(), device=loss.device).view(loss.shape)
    return loss.detach(), torch.autograd.grad(loss, logits, incoming.to(loss.dtype))[0]


def assert_matches_fp64(logits, target, **options):
    before = logits.clone()
    ours = loss_and_gradient(softmax_cross_entropy, logits, target, **options)
    stock = loss_and_gradient(stock_loss, logits, target, **options)
    exact = loss_and_gradient(stock_loss, logits.double(), target, dtype=torch.float64, **options)
    assert (ours[0].dtype, ours[1].dtype) == (torch.float32, logits.dtype)
    for results in zip(ours, stock, exact, strict=True):
        assert_as_exact_as_stock(*results)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@each_value(shape=[(5, 1), (70, 2), (37, 17), (11, 200), (4, 1000), (3, 2048), (2, 4097)], dtype=DTYPES)
def test_class_counts(device, dtype, shape):
    assert_matches_fp64(*random_batch(shape, dtype, device), label_smoothing=0.1)


@pytest.mark.parametrize("soft", [False, True])
def test_more_than_100_000_classes(device, soft):
    assert_matches_fp64(*random_batch((2, 100_003), torch.float16, device, soft=soft), scale=1024, label_smoothing=0.1)


def test_the_reduction_adds_up_any_number_of_programs_exactly(interpreted):
    from halfstep.ops.kernels.cross_entropy import cross_entropy_reduce_kernel

    partials = torch.tensor([3.0, 2, 1, 2**20, 2**20 + 1]).repeat(601, 1)  # counts past what fp32 can hold
    loss, divisor, hits = torch.empty(()), torch.empty(()), torch.empty(3, dtype=torch.int64)
    cross_entropy_reduce_kernel[(1,)](partials, loss, divisor, hits, len(partials), 1, BLOCK=256)
    assert (loss, divisor, hits.tolist()) == (1.5, 1202, [601, 601 * 2**20, 601 * (2**20 + 1)])


@each_pair(soft=[False, True], weighted=[False, True], smoothing=[0, 0.1, 1], reduction=REDUCTIONS)
def test_options(device, soft, weighted, smoothing, reduction):
    logits, target = random_batch((13, 21), torch.float32, device, soft=soft)
    if not soft:
        target[::4] = -100
    weight = torch.rand(42, device=device)[::2] if weighted else None
    assert_matches_fp64(logits, target, weight=weight, label_smoothing=smoothing, reduction=reduction)


@settings(max_examples=10)
@given(data=st.data())
def test_any_shape_axis_and_layout(device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    shape = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] = data.draw(st.integers(1, 140))
    order = data.draw(st.permutations(range(len(shape))))
    logits, target = random_batch(
        shape, data.draw(st.sampled_from(DTYPES)), device, dim=dim, soft=data.draw(st.booleans())
    )
    logits = torch.empty_permuted(shape, order, dtype=logits.dtype, device=device).copy_(logits)
    assert_matches_fp64(
        logits,
        target,
        dim=dim,
        weight=torch.rand(shape[dim], device=device) + 0.1 if data.draw(st.booleans()) else None,
        label_smoothing=data.draw(st.sampled_from([0, 0.1, 0.5])),
        reduction=data.draw(st.sampled_from(REDUCTIONS)),
    )


LAYOUTS = {
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "sliced": lambda tensor: tensor[1::2, 3::2],
    "expanded rows": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded classes": lambda tensor: tensor[:, :1].expand_as(tensor),
}


@each_value(classes=[12, 40], layout=list(LAYOUTS))
def test_strided_inputs(device, layout, classes):
    logits, soft = map(LAYOUTS[layout], random_batch((10, classes), torch.float16, device, soft=True))
    labels = torch.randint(logits.shape[1], (2 * len(logits),), device=device)
    for target in (soft, labels[::2], labels[:1].expand(len(logits))):
        assert_matches_fp64(logits, target, reduction="none")


def test_an_expanded_incoming_gradient(device):
    logits, target = random_batch((6, 5, 3), torch.float32, device)
    summed = loss_and_gradient(lambda *batch: softmax_cross_entropy(*batch, reduction="none").sum(), logits, target)
    torch.testing.assert_close(summed, loss_and_gradient(F.cross_entropy, logits, target, reduction="sum"))


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "classes"])
def test_offsets_beyond_32_bits(device, strides):
    values, target = random_batch((3, 3), torch.float16, device)
    storage = torch.empty(2**31 + 3, dtype=torch.float16, device=device)  # a CPU maps only the pages that are touched
    assert_matches_fp64(storage.as_strided((3, 3), strides).copy_(values), target.fill_(2))


@pytest.mark.parametrize("soft", [False, True])
def test_a_single_row_with_no_batch_axis(device, soft):
    logits, target = random_batch((7,), torch.float32, device, dim=0, soft=soft)
    ours = loss_and_gradient(softmax_cross_entropy, logits, target, reduction="none")
    torch.testing.assert_close(ours, loss_and_gradient(F.cross_entropy, logits, target, reduction="none"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_narrower_labels(device, dtype):
    logits, target = random_batch((9, 200), torch.float32, device)
    target[0] = 156  # -100 as a uint8
    assert torch.equal(softmax_cross_entropy(logits, target.to(dtype)), softmax_cross_entropy(logits, target))


@each_value(smoothing=[0, 0.1], dtype=DTYPES)
def test_extreme_logits(device, dtype, smoothing):
    rows = [[60000, -60000, 0, 59968], [60000, -60000, 0, 59968], [-500] * 4, [60000] * 4, [-60000] * 4]
    logits, target = torch.tensor(rows, dtype=dtype, device=device), torch.tensor([0, 1, 2, 3, 0], device=device)
    for row in range(len(rows)):  # one at a time, or the largest loss would hide the errors of the rest
        assert_matches_fp64(logits[row, None], target[row, None], label_smoothing=smoothing)


@pytest.mark.parametrize("classes", [40, 5000])
def test_logits_of_minus_infinity(device, classes):
    logits, _ = random_batch((3, classes), torch.float16, device)
    logits[:, :-8] = -INF  # whole tiles, when the row takes several
    target = torch.tensor([classes - 1, classes - 8, 0], device=device)
    assert_matches_fp64(logits, target, reduction="none")
    assert softmax_cross_entropy(logits, target, reduction="none")[2] == INF
    assert softmax_cross_entropy(logits[:1], target[:1], label_smoothing=0.1) == INF


@pytest.mark.parametrize("classes", [12, 5000])
@pytest.mark.parametrize("silenced_by", ["soft label", "class weight"])
def test_a_class_with_no_target_weight_adds_nothing(device, classes, silenced_by):
    logits, target = random_batch((3, classes), torch.float32, device, soft=silenced_by == "soft label")
    options = {"reduction": "none"}
    if silenced_by == "soft label":
        target[:, :-8] = 0
    else:
        target[:2], target[2] = classes - 1, 0
        options |= {"weight": (torch.arange(classes, device=device) >= classes - 8).float(), "label_smoothing": 0.1}
    logits[:, :-8] = -1e4  # as good as -inf, and stock PyTorch can take it
    stock = loss_and_gradient(stock_loss, logits, target, **options)
    exact = loss_and_gradient(stock_loss, logits.double(), target, dtype=torch.float64, **options)
    logits[:, :-8] = -INF
    for results in zip(loss_and_gradient(softmax_cross_entropy, logits, target, **options), stock, exact, strict=True):
        assert_as_exact_as_stock(*results)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("classes", [10, 5000])
def test_overflow_reaches_the_loss_and_the_gradient_of_its_row_only(device, soft, classes):
    logits, target = random_batch((5, classes), torch.float16, device, soft=soft)
    logits[0, 1], logits[1, -1], logits[2, 1], logits[3] = NAN, NAN, INF, -INF
    loss, grad = loss_and_gradient(softmax_cross_entropy, logits, target, reduction="none")
    assert loss.isnan().tolist() == grad.isnan().all(1).tolist() == [True, True, True, True, False]
    assert grad[4].isfinite().all()


def test_small_gradients_of_confident_rows_survive_the_loss_scale(device):
    logits, target = torch.randn(8, 1000, device=device).half(), torch.arange(8, device=device)
    logits[target, target] = 20
    assert_matches_fp64(logits, target, scale=65536)
    _, grad = loss_and_gradient(softmax_cross_entropy, logits, target, scale=65536)
    assert logits.float().softmax(1).median().half() == 0  # so rounding before scaling would lose them
    assert (grad != 0).all()


def test_the_kernels_keep_every_digit_of_a_confident_row(interpreted):
    logits, target = torch.zeros(30, 10), torch.zeros(30, dtype=torch.int64)
    logits[:, 0] = torch.linspace(1, 22, 30)
    ours = loss_and_gradient(softmax_cross_entropy, logits, target, reduction="none")
    exact = loss_and_gradient(F.cross_entropy, logits.double(), target, reduction="none")
    torch.testing.assert_close(ours, exact, rtol=4e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize("ignore_index", [-100, 0, 3, 255, 2**40])
def test_ignore_index(device, ignore_index):
    logits, target = random_batch((12, 5), torch.float32, device)
    target[::3] = ignore_index
    assert_matches_fp64(logits, target, ignore_index=ignore_index, label_smoothing=0.1)


@each_pair(rows=[0, 4], weighted=[False, True], reduction=REDUCTIONS)
def test_no_row_counted_gives_zero_whatever_the_logits(device, reduction, weighted, rows):
    logits, target = random_batch((rows, 5), torch.float16, device)
    logits[:1], logits[1:2] = NAN, -INF
    options = {"weight": torch.rand(5, device=device) if weighted else None, "label_smoothing": 0.1}
    loss, grad = loss_and_gradient(softmax_cross_entropy, logits, target.fill_(-100), reduction=reduction, **options)
    assert (loss == 0).all()
    assert torch.equal(grad, torch.zeros_like(logits))


def test_a_mean_over_labels_of_no_weight_is_nan_as_in_pytorch(device):
    logits, target = random_batch((4, 2), torch.float32, device)
    assert_matches_fp64(logits, target.zero_(), weight=torch.tensor([0.0, 1.0], device=device))


@each_pair(weighted=[False, True], smoothing=[0, 1], label=[-1, 5, 2**32 + 1, -(2**62)])
def test_a_label_out_of_range_gives_nan_for_its_row(device, label, smoothing, weighted):
    logits, target = random_batch((3, 5), torch.float32, device)
    options = {"weight": torch.arange(5.0, device=device) if weighted else None, "label_smoothing": smoothing}
    good = loss_and_gradient(softmax_cross_entropy, logits, target, reduction="none", **options)
    target[1] = label
    bad = loss_and_gradient(softmax_cross_entropy, logits, target, reduction="none", **options)
    for result, expected in zip(bad, good, strict=True):
        assert result[1].isnan().all()
        assert torch.equal(result[::2], expected[::2])
    assert softmax_cross_entropy(logits, target, **options).isnan()


@each_value(dtype=DTYPES, shape=[(5, 10), (2, 5000), (2, 3, 40, 2)], dim=[1, 1, 2])
def test_return_softmax(device, dtype, shape, dim):
    logits, target = random_batch(shape, dtype, device, dim=dim)
    target[0] = -100
    loss, softmax = softmax_cross_entropy(logits, target, dim=dim, return_softmax=True)
    assert torch.equal(loss, softmax_cross_entropy(logits, target, dim=dim))
    assert softmax.dtype == dtype
    assert_as_exact_as_stock(softmax, logits.softmax(dim), logits.double().softmax(dim))


@pytest.mark.parametrize("with_loss", [False, True])
def test_the_softmax_is_differentiable(device, with_loss):
    def objective(logits, target, fused):
        if fused:
            loss, softmax = softmax_cross_entropy(logits, target, return_softmax=True)
        else:
            loss, softmax = F.cross_entropy(logits, target), logits.softmax(1)
        return softmax.square().sum() + (loss if with_loss else 0)

    batch = random_batch((6, 9), torch.float32, device)
    torch.testing.assert_close(*(loss_and_gradient(objective, *batch, fused=fused) for fused in (True, False)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_soft_labels_are_differentiable(device, reduction):
    logits, target = random_batch((6, 9, 2), torch.float32, device, soft=True)
    options = {"weight": torch.rand(9, device=device), "label_smoothing": 0.1, "reduction": reduction}

    def by_target(function):
        return loss_and_gradient(lambda target, logits: function(logits, target, **options), target, logits)

    torch.testing.assert_close(by_target(softmax_cross_entropy), by_target(F.cross_entropy))


def test_fp64_logits_pass_gradcheck(device):
    logits, target = random_batch((3, 4), torch.float64, device)
    inputs = logits.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: softmax_cross_entropy(x, target, return_softmax=True), inputs)


def test_results_can_be_changed_in_place_and_backward_can_run_twice(device):
    logits, target = random_batch((6, 9, 2), torch.float32, device)
    loss, softmax = softmax_cross_entropy(logits.requires_grad_(), target, reduction="none", return_softmax=True)
    total = loss.mul_(2).sum() + softmax.zero_().sum()
    first, second = (torch.autograd.grad(total, logits, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, loss_and_gradient(F.cross_entropy, logits, target, 2, reduction="sum")[1])


def test_a_second_derivative_is_refused(device):
    logits, target = random_batch((3, 4), torch.float32, device)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(softmax_cross_entropy(logits.requires_grad_(), target), logits, create_graph=True)


@each_value(soft=[False, True], dtype=DTYPES)
def test_autocast_changes_nothing(device, dtype, soft):
    batch = random_batch((6, 20), dtype, device, soft=soft)
    options = {"weight": torch.rand(20, device=device), "label_smoothing": 0.1}
    with torch.autocast(device.type, torch.float16):
        inside = loss_and_gradient(softmax_cross_entropy, *batch, **options)
    torch.testing.assert_close(inside, loss_and_gradient(softmax_cross_entropy, *batch, **options), rtol=0, atol=0)


def test_cross_entropy_with_hits_has_the_same_loss_and_gradient(device):
    logits, target = random_batch((12, 40), torch.float16, device)
    target[::5] = 7
    options = {"label_smoothing": 0.1, "ignore_index": 7, "scale": 1024}
    fused = loss_and_gradient(lambda *batch, **kw: cross_entropy_with_hits(*batch, **kw)[0], logits, target, **options)
    torch.testing.assert_close(
        fused, loss_and_gradient(softmax_cross_entropy, logits, target, **options), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.zeros(4, 3, dtype=torch.int64)}, TypeError, "logits must be float16"),
        ({"logits": torch.zeros(4, 0)}, ValueError, "no classes"),
        ({"logits": torch.zeros(())}, ValueError, "no class axis"),
        ({"dim": 2}, ValueError, "no class axis dim=2"),
        ({"target": torch.zeros(4, 2, dtype=torch.int64)}, ValueError, r"class indices of shape \(4,\)"),
        ({"target": torch.zeros(4, dtype=torch.bool)}, TypeError, "integer class indices"),
        ({"target": torch.zeros(4)}, ValueError, "class indices must be integers"),
        ({"target": torch.zeros(4, dtype=torch.int64, device="meta")}, ValueError, "target is on meta"),
        ({"target": torch.zeros(4, 3, device="meta")}, ValueError, "target is on meta"),
        ({"target": torch.zeros(4, 3), "ignore_index": 1}, ValueError, "needs class indices"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(3,\)"),
        ({"weight": torch.ones(3, dtype=torch.int64)}, TypeError, "weight must be floating-point"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.ones(3, requires_grad=True)}, ValueError, "not differentiable in the class weights"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"label_smoothing": -0.1}, ValueError, "between 0 and 1"),
        ({"label_smoothing": NAN}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_input_names_the_cause(change, error, message):
    with pytest.raises(error, match=message):
        softmax_cross_entropy(**{"logits": torch.zeros(4, 3), "target": torch.zeros(4, dtype=torch.int64), **change})


def test_cross_entropy_with_hits_takes_only_a_matrix_and_class_indices():
    with pytest.raises(ValueError, match=r"\(batch, classes\)"):
        cross_entropy_with_hits(torch.zeros(4, 3, 2), torch.zeros(4, 2, dtype=torch.int64))
    with pytest.raises(TypeError, match="integer class indices"):
        cross_entropy_with_hits(torch.zeros(4, 3), torch.zeros(4, 3))

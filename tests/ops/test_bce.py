import pytest
import torch
from timm.data.mixup import mixup_target
from timm.loss import BinaryCrossEntropy

from halfstep import ops
from halfstep.ops import reference
from halfstep.ops.runtime.launch import record_launches
from tests.support.binaries import EACH_TARGET, assert_fit, compile_launches
from tests.support.precision import assert_as_exact_as_stock

SCALE = 1024.0


def scores(rows, classes, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(classes)
    logits = 4 * torch.randn(rows, classes, generator=generator) - 3
    return logits.to(device, dtype), torch.randint(classes, (rows,), generator=generator).to(device)


def loss_and_gradient(loss_of, logits):
    logits = logits.detach().requires_grad_()
    loss = loss_of(logits)
    return loss.detach(), torch.autograd.grad(loss * SCALE, logits)[0]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("classes", "dtype", "smoothing", "threshold", "sum_classes"),
    [
        (5, torch.float32, 0.0, None, False),
        (100, torch.bfloat16, 0.1, None, False),
        (1000, torch.float16, 0.08, None, True),
        (1000, torch.float16, 0.1, 0.2, False),
        (4100, torch.float32, 0.1, 0.2, True),
    ],
)
def test_matches_timm(device, mixed, classes, dtype, smoothing, threshold, sum_classes):
    logits, labels = scores(6, classes, device, dtype)
    timms = BinaryCrossEntropy(smoothing, threshold, sum_classes=sum_classes)
    # timm smooths mixed labels as it mixes them. One of these shares is under the threshold.
    ours, theirs = (mixup_target(labels, classes, 0.85, each) if mixed else labels for each in (0, smoothing))
    options = {"label_smoothing": smoothing, "threshold": threshold, "sum_classes": sum_classes}
    stock, exact = (
        loss_and_gradient(lambda x, wide=wide: timms(x.to(wide), theirs.to(wide) if mixed else theirs), given)
        for wide, given in ((torch.float32, logits), (torch.float64, logits.double()))
    )
    for form in (ops.binary_cross_entropy, reference.binary_cross_entropy):
        results = loss_and_gradient(lambda x, form=form: form(x, ours, **options), logits)
        assert [each.dtype for each in results] == [torch.float32, dtype]
        for compared in zip(results, stock, exact, strict=True):
            assert_as_exact_as_stock(*compared)


@pytest.mark.parametrize("classes", [3, 40, 1000])
def test_hits_are_those_of_a_stable_sort_in_any_layout(device, classes):
    logits, _ = scores(37, classes, device)
    logits = logits.round().t().contiguous().t()  # with ties, and by columns
    ranking = logits.argsort(dim=1, descending=True, stable=True)
    labels = ranking[torch.arange(37), torch.arange(37) % min(7, classes)]
    loss, hits = ops.binary_cross_entropy_with_hits(logits, labels)
    assert hits.tolist() == [(ranking[:, :k] == labels[:, None]).sum() for k in (1, 5)] + [37]
    ours, stock = (
        loss_and_gradient(lambda x, form=form: form(x, labels), logits)
        for form in (ops.binary_cross_entropy, reference.binary_cross_entropy)
    )
    torch.testing.assert_close((loss, ours), (stock[0], stock))


@pytest.mark.parametrize("fault", ["nan", -100, 7])
def test_a_nan_or_a_bad_label_reaches_the_loss_and_the_gradient(device, fault):
    logits, labels = scores(3, 7, device, torch.float16)
    if fault == "nan":
        logits[1, 2] = torch.nan
    else:
        labels[1] = fault
    loss, grad = loss_and_gradient(lambda x: ops.binary_cross_entropy(x, labels, threshold=0.2), logits)
    assert loss.isnan()
    assert grad.isnan().any(1).tolist() == [False, True, False]


def test_huge_logits_several_labels_a_row_and_an_empty_batch(device):
    logits = torch.tensor([[60000.0, -60000.0, 0.0, 60000.0]], dtype=torch.float16, device=device)
    target = torch.tensor([[True, True, False, False]], device=device)
    loss, grad = loss_and_gradient(lambda x: ops.binary_cross_entropy(x, target, sum_classes=True), logits)
    assert loss.item() == pytest.approx(120000.693)
    assert grad.tolist() == [[0, -SCALE, SCALE / 2, SCALE]]
    assert ops.binary_cross_entropy(logits[:0], target[:0]) == 0


@pytest.mark.parametrize(
    ("shape", "target", "options", "message"),
    [
        ((2, 3, 4), torch.zeros(2).long(), {}, "batch, classes"),
        ((2, 3), torch.zeros(3).long(), {}, "class indices of shape"),
        ((2, 3), torch.zeros(2), {}, "integer class indices"),
        ((2, 3), torch.zeros(2, 4), {}, "the logits' shape"),
        ((2, 3), torch.zeros(2, 3, requires_grad=True), {}, "not differentiable"),
        ((2, 3), torch.zeros(2, 3), {"threshold": 1}, "threshold"),
        ((2, 3), torch.zeros(2, 3), {"label_smoothing": -0.1}, "label_smoothing"),
    ],
)
def test_bad_arguments_are_named(shape, target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.binary_cross_entropy(torch.zeros(shape), target, **options)


def test_compiles_without_a_graph_break(device):
    logits, labels = scores(4, 10, device)

    def loss_of(x):
        return ops.binary_cross_entropy_with_hits(x, labels, label_smoothing=0.1)[0]

    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(loss_and_gradient(compiled, logits), loss_and_gradient(loss_of, logits))


def run_on_meta(sizes):
    for rows, classes in sizes:
        logits = torch.empty(rows, classes, dtype=torch.float16, device="meta")
        for target in (torch.empty(rows, dtype=torch.int64, device="meta"), logits.float()):
            loss_and_gradient(lambda x, target=target: ops.binary_cross_entropy(x, target), logits)


def test_three_launches_and_no_host_read():
    run_on_meta([(256, 1000)])  # the portable form. A read of a meta tensor raises
    with record_launches() as launches:
        run_on_meta([(256, 1000)])
    assert len(launches) == 2 * 3


@pytest.mark.parametrize("target", EACH_TARGET)
@pytest.mark.parametrize(
    "sizes", [[(256, 1000)], pytest.param([(1, 1), (32, 5), (64, 100), (256, 21841)], marks=pytest.mark.sweep)]
)
def test_compiles(target, sizes):
    assert_fit(compile_launches(run_on_meta, sizes, target=target))

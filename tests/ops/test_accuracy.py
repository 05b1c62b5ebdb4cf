import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.ops.accuracy import accuracy, count_hits
from halfstep.ops.cross_entropy import cross_entropy_with_hits
from tests.support.cases import each_value

# The interpreter computes with NumPy, which warns about the infinities and NaNs that these tests feed it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def hits_by_sorting(logits, target, topk, ignore_index):
    order = logits.double().sort(dim=1, descending=True, stable=True).indices
    counted = target != ignore_index
    found = (order == target.unsqueeze(1)) & (counted & ~logits.isnan().any(1)).unsqueeze(1)
    return torch.stack([*(found[:, :k].sum() for k in topk), counted.sum()])


def assert_matches_a_stable_sort(logits, target, topk=(1, 5), ignore_index=-100):
    counts = count_hits(logits, target, topk=topk, ignore_index=ignore_index)
    torch.testing.assert_close(counts, hits_by_sorting(logits, target, topk, ignore_index))
    if logits.ndim == 2:
        _, counts = cross_entropy_with_hits(logits, target, ignore_index=ignore_index)
        torch.testing.assert_close(counts, hits_by_sorting(logits, target, (1, 5), ignore_index))


def labels_near_the_top(logits):
    """Row n is labelled with its class of rank n % 7, so that being off by one rank changes the counts."""
    order = logits.argsort(dim=1, descending=True, stable=True)
    rows = torch.arange(len(logits), device=logits.device)
    return order[rows, rows % min(7, logits.shape[1])]


@each_value(shape=[(5, 1), (70, 3), (37, 17), (19, 200), (7, 1000), (7, 4097), (9, 6, 3, 5)], dtype=DTYPES)
def test_shapes(device, dtype, shape):
    logits = torch.randn(shape).to(device, dtype)
    assert_matches_a_stable_sort(logits, labels_near_the_top(logits))


def test_more_than_100_000_classes(device):
    logits = torch.randn(3, 100_003).to(device, torch.bfloat16)
    assert_matches_a_stable_sort(logits, labels_near_the_top(logits), topk=(1, 2, 3))


def test_a_large_map_with_many_classes(device):
    logits = torch.randn(2, 33, 32, 64, device=device)
    assert_matches_a_stable_sort(logits, labels_near_the_top(logits), topk=(1, 2))


@settings(max_examples=10)
@given(data=st.data())
def test_ties_infinities_nans_and_any_labels(device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    classes = data.draw(st.integers(1, 40))
    shape = (data.draw(st.integers(1, 40)), classes, *data.draw(st.sampled_from([(), (), (3,), (2, 2)])))
    logits = torch.tensor([-INF, -1, -0.0, 0, 1, 60000, INF])[torch.randint(data.draw(st.integers(1, 7)), shape)]
    logits[torch.rand(shape) < 0.2 / classes] = NAN
    assert_matches_a_stable_sort(
        logits.to(device, data.draw(st.sampled_from(DTYPES))),
        torch.randint(-2, classes + 1, logits[:, 0].shape).to(device),
        topk=data.draw(st.lists(st.integers(1, classes + 2), min_size=1, max_size=4)),
        ignore_index=data.draw(st.sampled_from([-100, -1, 0])),
    )


@pytest.mark.parametrize("value", [0, -500, INF, -INF])
def test_a_tie_goes_to_the_lower_index(device, value):
    logits, target = torch.full((10, 10), value, dtype=torch.float16, device=device), torch.arange(10, device=device)
    assert count_hits(logits, target, topk=(1, 5, 9)).tolist() == [1, 5, 9, 10]
    assert_matches_a_stable_sort(logits, target)


@pytest.mark.parametrize("classes", [3, 5000])
def test_a_row_with_nan_or_a_bad_label_is_wrong_for_every_k(device, classes):
    logits, target = torch.zeros(5, classes, device=device), torch.tensor([0, 0, classes, 2**32, 0], device=device)
    logits[0, 0] = logits[1, -1] = NAN
    assert count_hits(logits, target, topk=(1, classes, 2**70)).tolist() == [1, 1, 1, 5]
    assert_matches_a_stable_sort(logits, target)


def test_strided_inputs(device):
    base = torch.randn(24, 24, device=device)
    maps = torch.randn(7, 6, 4, 5, device=device)
    channels_last = maps.contiguous(memory_format=torch.channels_last)
    for logits in (base.t(), base[1::2, 3::2], base[:1].expand(9, 24), channels_last, maps[..., 1:3]):
        assert_matches_a_stable_sort(logits, labels_near_the_top(logits).repeat_interleave(2, 0)[::2])


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "classes"])
def test_offsets_beyond_32_bits(device, strides):
    storage = torch.empty(2**31 + 3, dtype=torch.float16, device=device)  # a CPU maps only the pages that are touched
    logits = storage.as_strided((3, 3), strides).copy_(torch.eye(3))
    assert count_hits(logits, torch.arange(3, device=device)).tolist() == [3, 3]


def test_fractions_are_of_the_rows_counted(device):
    logits = torch.tensor([3.0, 2, 1], device=device, requires_grad=True).expand(5, 3)
    with torch.autocast(device.type, torch.float16):
        fractions = accuracy(logits, torch.tensor([0, 1, 1, 2, -100], device=device), topk=(2, 1, 4))
    torch.testing.assert_close(fractions, torch.tensor([0.75, 0.25, 1], device=device), rtol=0, atol=0)
    assert not fractions.requires_grad


@pytest.mark.parametrize("rows", [0, 4])
def test_no_row_counted_gives_zero(device, rows):
    logits, target = torch.randn(rows, 6, device=device), torch.full((rows,), -100, device=device)
    assert accuracy(logits, target, topk=(1, 5)).tolist() == [0, 0]
    assert_matches_a_stable_sort(logits, target)


def test_fp64_logits_are_not_rounded_into_a_tie(device):
    logits = torch.tensor([1, 1 + 1e-12], dtype=torch.float64, device=device)
    assert count_hits(logits, torch.tensor(1, device=device)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk": 5}, ValueError, "sequence of positive integers"),
        ({"topk": ()}, ValueError, "sequence of positive integers"),
        ({"topk": (0, 1)}, ValueError, "sequence of positive integers"),
        ({"topk": (1.5,)}, ValueError, "sequence of positive integers"),
        ({"logits": torch.zeros(4, 3, dtype=torch.int64)}, TypeError, "logits must be float16"),
        ({"target": torch.zeros(4, 3)}, TypeError, "integer class indices"),
        ({"target": torch.zeros(5, dtype=torch.int64)}, ValueError, r"class indices of shape \(4,\)"),
        ({"target": torch.zeros(4, dtype=torch.int64, device="meta")}, ValueError, "target is on meta"),
    ],
)
def test_bad_input_names_the_cause(change, error, message):
    with pytest.raises(error, match=message):
        accuracy(**{"logits": torch.zeros(4, 3), "target": torch.zeros(4, dtype=torch.int64), **change})

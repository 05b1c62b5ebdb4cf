"""What the loss and accuracy ask of a GPU, checked without one: their launches, and the binaries that those make."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.ops.accuracy import accuracy, count_hits
from halfstep.ops.cross_entropy import cross_entropy_with_hits, softmax_cross_entropy
from halfstep.ops.runtime.launch import record_launches
from tests.support.binaries import QUICK_TARGETS, TARGETS, assert_fit, compile_launches

pytest.importorskip("triton")

# For each tile: shapes whose sizes and strides are 1, multiples of 16, and neither, in that order.
SHAPES_BY_TILE = [
    [(1, 1), (16, 32, 64, 64), (3, 21, 7, 5)],
    [(1, 100), (64, 128), (2, 33, 3)],
    [(1, 1000), (256, 1024), (2, 257, 3)],
    [(1, 100_001), (2**20, 2**16), (2, 5001, 3)],
]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def meta_batch(shape, dtype=torch.float16, soft=False):
    logits = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    return logits, torch.empty_like(logits if soft else logits[:, 0], dtype=torch.float32 if soft else torch.int64)


class DeviceWork(TorchDispatchMode):
    """Names the PyTorch ops that would launch a kernel of their own."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.ops.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_a_training_step_makes_three_launches_and_no_other_work():
    logits, target = meta_batch((256, 1000))
    scale = torch.empty((), device="meta")
    with record_launches() as launches, DeviceWork() as work:
        loss, _ = cross_entropy_with_hits(logits, target, label_smoothing=0.1)
        torch.autograd.grad(loss, logits, scale)
    assert [launch.kernel.__name__.split("_")[-2] for launch in launches] == ["forward", "reduce", "backward"]
    assert work.ops == []


@pytest.mark.parametrize("soft", [False, True])
def test_unreduced_losses_and_the_softmax_take_one_launch(soft):
    logits, target = meta_batch((8, 21, 5, 7), soft=soft)
    weight = torch.empty(21, device="meta")
    with record_launches() as launches, DeviceWork() as work:
        softmax_cross_entropy(logits, target, weight=weight, reduction="none", return_softmax=True)
    assert (len(launches), work.ops) == (1, [])


def test_counting_hits_takes_one_kernel_and_one_sum():
    batch = meta_batch((256, 1000))
    with record_launches() as launches, DeviceWork() as work:
        count_hits(*batch, topk=(1, 3, 5))
    assert (len(launches), work.ops) == (1, ["sum.dim_IntList"])


@pytest.mark.parametrize("form", [nullcontext, record_launches], ids=["portable", "kernels"])
@pytest.mark.parametrize("classes", [10, 1000])
def test_nothing_is_read_back_to_the_host(form, classes):
    """A meta tensor has no values, so any read would raise."""
    with form():
        for soft, weighted, reduction in itertools.product([False, True], [False, True], ["mean", "none"]):
            logits, target = meta_batch((4, classes), soft=soft)
            weight = torch.empty(classes, device="meta") if weighted else None
            softmax_cross_entropy(
                logits, target, weight=weight, label_smoothing=0.1, reduction=reduction
            ).sum().backward()
            assert logits.grad.shape == logits.shape
        assert cross_entropy_with_hits(*meta_batch((4, classes)))[1].shape == (3,)
        assert accuracy(*meta_batch((4, classes)), topk=(1, 5)).shape == (2,)


def imagenet_batch():
    cross_entropy_with_hits(*meta_batch((256, 1000)), label_smoothing=0.1)[0].backward()
    softmax_cross_entropy(*meta_batch((256, 1000), soft=True)).backward()
    count_hits(*meta_batch((256, 1000)), topk=(1, 5))


@pytest.mark.parametrize("target", QUICK_TARGETS)
def test_each_kernel_compiles(target):
    binaries = compile_launches(imagenet_batch, target=target)
    assert_fit(binaries)
    assert len(binaries) == 6  # forward and backward for hard and soft labels, the reduction, and accuracy


def every_configuration():
    """Every kernel with every tile. Types and shapes rotate, so that each kernel gets every type and shape."""
    for turn, shapes in enumerate(SHAPES_BY_TILE):
        hard, soft, hits = ((shapes[(turn + i) % 3], DTYPES[(turn - i) % 3]) for i in range(3))
        softmax_cross_entropy(*meta_batch(*hard)).backward()
        softmax_cross_entropy(*meta_batch(*soft, soft=True)).backward()
        count_hits(*meta_batch(*hits), topk=(1, 5))
    cross_entropy_with_hits(*meta_batch((256, 1000)), label_smoothing=0.1)[0].backward()


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_every_configuration_compiles(target):
    from halfstep.ops.kernels.rows import TILES

    binaries = compile_launches(every_configuration, target=target)
    assert_fit(binaries)
    tiled = [binary for binary in binaries if "ROWS" in binary.options]
    variants = {(b.kernel, b.options.get("SOFT"), b.options["ROWS"], b.options["CLASSES"]) for b in tiled}
    assert len(variants) == len(TILES) * 5  # forward and backward, hard and soft, and accuracy

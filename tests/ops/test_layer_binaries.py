"""The norm, pool and input kernels, compiled as the two models launch them."""

import re

import pytest
import torch

from halfstep.ops import FusedBatchNormAct, FusedMaxPool, normalize_images, resize_and_normalize
from halfstep.ops.runtime.precision import autocast
from tests.support.binaries import QUICK_TARGETS, TARGETS, assert_fit, compile_launches
from tests.support.bottlenecks import without_repeated_blocks

pytest.importorskip("triton")

META = torch.device("meta")


def one_layer_of_each_kind():
    with META:
        normalize_images(torch.empty(256, 224, 224, 3, dtype=torch.uint8), *torch.empty(2, 4)[:, :3])
        x = torch.empty(256, 64, 56, 56, dtype=torch.float16, requires_grad=True)
        sum(FusedBatchNormAct(64)(x, x, fork=True)).sum().backward()
        sum(FusedMaxPool()(x, fork=True)).sum().backward()


def both_models():
    with META:
        pixels = torch.empty(256, 176, 176, 3, dtype=torch.uint8)
        normalize_images(pixels, *torch.empty(2, 4)[:, :3], mix=torch.empty(6)[1:])
        for mix in (None, torch.empty(5)):
            normalize_images(pixels, *torch.empty(2, 4)[:, :3], mix=mix, channels=3)
        for name in ("resnet50", "resnext101_32x4d"):
            model = without_repeated_blocks(name)
            for batch in (256, 3):
                with autocast(META, torch.float16):
                    images = normalize_images(
                        torch.empty(batch, 224, 224, 3, dtype=torch.uint8), *torch.empty(2, 4)[:, :3]
                    )
                    model.train()(images).sum().backward()
                    with torch.no_grad():
                        model.eval()(images)


def other_types_and_odd_sizes():
    with META:
        for dtype, channels in ((torch.bfloat16, 1), (torch.float32, 64), (torch.float16, 67)):
            x = torch.empty(2, channels, 3, 3, dtype=dtype, requires_grad=True)
            sum(FusedBatchNormAct(channels)(x, x, fork=True)).sum().backward()
            sum(FusedMaxPool()(x, fork=True)).sum().backward()
            normalize_images(torch.empty(1, 1, channels, 3, dtype=torch.uint8), *torch.empty(2, 3), dtype=dtype)


def resize(images=256, size=176, length=2**27, **options):
    with META:
        pixels, crops = torch.empty(length, dtype=torch.uint8), torch.empty(images, 5, dtype=torch.int64)
        resize_and_normalize(pixels, crops, size, *torch.empty(2, 4)[:, :3], max_side=int(2.5 * size), **options)


def every_kind_of_resize():
    resize(images=2048, size=224, length=2**32, mix=torch.empty(6, device=META)[1:])
    resize(size=87, dtype=torch.bfloat16, channels=3)
    resize(images=1, size=1, length=1, dtype=torch.float32, mix=torch.empty(5, device=META))


@pytest.mark.parametrize(
    ("workload", "target"),
    [(resize, target) for target in QUICK_TARGETS]
    + [pytest.param(every_kind_of_resize, target, marks=pytest.mark.sweep) for target in TARGETS],
)
def test_the_resize_compiles(workload, target):
    binaries = compile_launches(workload, target=target)
    assert {binary.kernel for binary in binaries} == {"resize_and_normalize_kernel"}
    assert_fit(binaries)


@pytest.mark.parametrize(
    ("workload", "target"),
    [(one_layer_of_each_kind, target) for target in QUICK_TARGETS]
    + [pytest.param(both_models, target, marks=pytest.mark.sweep) for target in TARGETS],
)
def test_layers_compile_with_16_byte_accesses(workload, target):
    binaries = compile_launches(workload, target=target)
    assert_fit(binaries)
    assert len({binary.kernel for binary in binaries}) == 8
    for binary in binaries:
        if binary.kernel == "statistics_kernel":
            continue  # it touches no activations
        nvidia = binary.target.startswith("sm")
        loads, stores = (r"LDG\S*\.128", r"STG\S*\.128") if nvidia else (r"_load_dwordx4", r"_store_dwordx4")
        assert re.search(loads, binary.assembly), binary
        if binary.kernel not in ("moments_kernel", "gradient_sums_kernel"):
            assert re.search(stores, binary.assembly), binary
        # The only narrow accesses allowed are to the ReLU mask (2 bytes per thread and tile) and to the pool's argmax
        # (8 bytes for every 16 bytes of activations, in each window).
        windows = {"max_pool_kernel": 1, "max_pool_gradient_kernel": 4}.get(binary.kernel, 0)
        allowed = ("relu_mask_ptr" in binary.arguments) + ("taps_ptr" in binary.arguments) * windows * (
            2 if nvidia else 1
        )
        narrow = r"(?:LDG|STG)\S*\.(?:U16|64)\b" if nvidia else r"(?:global|buffer)_\w+_(?:u?short|dwordx2)"
        assert len(re.findall(narrow, binary.assembly)) <= allowed, binary


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_other_types_and_odd_sizes_compile(target):
    assert_fit(compile_launches(other_types_and_odd_sizes, target=target))

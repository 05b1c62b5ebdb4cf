"""The fused convolutions, compiled as the two models launch them."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from halfstep.engine.train_step.convs import units_of
from halfstep.models import build_model
from halfstep.ops import FusedBatchNormAct, batch_norm
from halfstep.ops.conv.autotune.trials import launches_of
from halfstep.ops.conv.autotune.units import Unit
from halfstep.ops.conv.fold import normalize_for_fold
from halfstep.ops.runtime.launch import build_ahead, launch
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.tiles import CANDIDATES, Tiles, tiles_within
from tests.support.binaries import (
    CONSUMER_TARGETS,
    QUICK_TARGETS,
    SHARED_BYTES,
    TARGETS,
    compile_launches,
    count_binaries,
)
from tests.support.bottlenecks import small_network, without_repeated_blocks
from tests.support.product_loops import main_loops, overwritten_buffers

pytest.importorskip("triton")

META = torch.device("meta")
PRODUCTS = {"pointwise", "pointwise_gradient", "fold", "fold_gradient", "outer_products", "projection", "factors"}
PRODUCTS |= {"grouped", "grouped_gradient", "grouped_weight_gradient", "gram", "junction", "junction_gradient"}
TENSOR_CORES = {"sm_80": r"HMMA", "sm_90": r"HGMMA", "sm_100": r"UTC\w*MMA", "gfx90a": "v_mfma", "gfx942": "v_mfma"}
TENSOR_CORES |= dict.fromkeys(CONSUMER_TARGETS, "HMMA")


def run_both_modes(model, tiles, images, dtype):
    model.use_kernels(dict.fromkeys(units_of(model, images.shape[2]), Tiles(*tiles)))
    with autocast(META, dtype):
        model.train()(images).sum().backward()
        with torch.no_grad():
            model.eval()(images)


def both_models(tiles, dtype):
    with META:
        for name in ("resnet50", "resnext101_32x4d"):
            run_both_modes(without_repeated_blocks(name), tiles, torch.empty(256, 4, 224, 224, dtype=dtype), dtype)


def one_layer_of_each_kind(tiles):
    with META:
        units = units_of(build_model("resnext50_32x4d", 1, norm=FusedBatchNormAct), 224)
        for name in ("conv1", "bn1", "layer1.1.junction", "layer2.0.conv1", "layer2.0.conv2", "layer2.0.conv3"):
            units[name].work(Tiles(*tiles), units[name].random_inputs(256, torch.float16))()


def odd_sizes_and_synced(tiles):
    """Integers that equal 1 are compiled in, and the last stage is down to one pixel here."""
    with META, pytest.MonkeyPatch.context() as patch:
        run_both_modes(small_network(META, fused=False), tiles, torch.empty(17, 3, 24, 24).half(), torch.float16)
        patch.setattr(batch_norm, "is_synced", lambda norm: norm.training)
        patch.setattr(torch.distributed, "all_reduce", lambda _: None)
        unit = units_of(small_network(META, fused=False), 24)["layer1.0.conv3"]
        unit.work(Tiles(*tiles), unit.random_inputs(3, torch.float16))()


def last_layers_with_drop_path(tiles, dtype, networks):
    """conv3 in each of its forms. `networks` gives the number of stages to take from each."""
    with META:
        for network, stages in networks.items():
            units = units_of(build_model(network, 1, norm=FusedBatchNormAct), 224)
            names = tuple(f"layer{stage + 1}." for stage in range(stages))
            for shape in dict.fromkeys(unit.shape for name, unit in units.items() if name.startswith(names)):
                if shape.kind in ("conv3", "junction"):
                    unit = Unit.random(shape, training=True)
                    x, residual = (each.requires_grad_() for each in unit.random_inputs(256, dtype))
                    rest = residual, torch.empty(256)
                    with autocast(META, dtype):
                        normalized = normalize_for_fold((unit.previous or unit).norm_before, x)
                        outputs = [*unit.fused(Tiles(*tiles), [normalized, *rest], None, fork=False)]
                        outputs += unit.by_layers([x, *rest])
                    sum(output.sum() for output in outputs).backward()


def faults_of(binary):
    """What would keep Hopper's tensor cores waiting, or give them the wrong operands."""
    faults = re.findall(r".*instructions are serialized.*", binary.ptxas_report)
    faults += ["a shuffle in a product's loop" for loop in main_loops(binary.assembly) if "SHFL" in loop]
    return faults + [f"a copy overwrites {buffer}" for buffer in overwritten_buffers(binary.ttgir)]


def check(binaries, tiles, target, products=PRODUCTS):
    assert {binary.kernel for binary in binaries} >= {f"{name}_kernel" for name in products}
    assert [binary for binary in binaries if binary.shared > min(CANDIDATES[tiles], SHARED_BYTES[target])] == []
    if not tiles.tma:  # those are never a default
        assert [(binary, binary.spilled) for binary in binaries if binary.spilled] == []
    products = [binary for binary in binaries if binary.kernel.removesuffix("_kernel") in PRODUCTS]
    wide_loads = r"LDG\S*\.128|UTMALDG" if target.startswith("sm") else "_load_dwordx4"
    for pattern in (TENSOR_CORES[target], wide_loads):
        assert [binary for binary in products if not re.search(pattern, binary.assembly)] == []
    if target == "sm_90":
        assert [(binary, faults) for binary in products if (faults := faults_of(binary))] == []


def a_loop_that_breaks_every_rule():
    import triton
    import triton.language as tl

    @triton.jit
    def reducing_kernel(left_ptr, right_ptr, out_ptr, depth):
        side, term = tl.arange(0, 128), tl.arange(0, 64)
        total, sums = tl.zeros([128, 128], tl.float32), tl.zeros([128], tl.float32)
        for done in range(0, depth, 64):
            left = tl.load(left_ptr + (done + term[None, :]) * 128 + side[:, None])
            total = tl.dot(left, tl.load(right_ptr + (done + term[:, None]) * 128 + side[None, :]), total)
            sums += tl.sum(left.to(tl.float32), 1)
        tl.store(out_ptr + side[:, None] * 128 + side[None, :], total)
        tl.store(out_ptr + 128 * 128 + side, sums)

    half = torch.empty(1024, 128, dtype=torch.half, device=META)
    launch(reducing_kernel, (1,), META, half, half, half.float(), 1024, num_warps=8, num_stages=3)


def test_each_kind_of_fault_in_a_products_loop_is_seen():
    (binary,) = compile_launches(a_loop_that_breaks_every_rule, target="sm_90")
    faults = " ".join(faults_of(binary))
    assert [kind for kind in ("serialized", "a shuffle", "a copy overwrites %left") if kind not in faults] == []


def cold_start(name):
    shapes = dict.fromkeys(unit.shape for unit in units_of(build_model(name, 1), 224).values())
    launches_of([Unit.random(shape, True) for shape in shapes], tiles_within(SHARED_BYTES["sm_90"]), 256, torch.half)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "most"), [("resnet50", 135), ("resnext101_32x4d", 200)])
def test_a_cold_start_builds_few_binaries(name, most):
    assert count_binaries(cold_start, name, target="sm_90") <= most


@pytest.mark.parametrize("target", QUICK_TARGETS)
@pytest.mark.sample("sm_90")
def test_each_kind_of_layer_compiles_to_tensor_cores(target):
    tiles = tiles_within(SHARED_BYTES[target])[0]
    check(compile_launches(one_layer_of_each_kind, tuple(tiles), target=target), tiles, target)


def setups_of(target):
    """Every tile size that fits the target, and both types."""
    default, *others = tiles_within(SHARED_BYTES[target])
    smaller = others or [default]
    return [(default, torch.float16), *zip(smaller, (torch.bfloat16, torch.float16), strict=False)]


EVERY_SETUP = [
    pytest.param(target, tiles, dtype, id=f"{target}-{tiles}-{dtype}")
    for target in TARGETS | CONSUMER_TARGETS
    for tiles, dtype in setups_of(target)
]


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "tiles", "dtype"), EVERY_SETUP)
def test_every_layer_of_both_models_compiles_to_tensor_cores(target, tiles, dtype):
    check(compile_launches(both_models, tuple(tiles), dtype, target=target), tiles, target)


def check_drop_path(target, tiles, dtype, networks):
    binaries = compile_launches(last_layers_with_drop_path, tuple(tiles), dtype, networks, target=target)
    binaries = [binary for binary in binaries if "drop_path_ptr" in binary.arguments]
    kernels = {"fold", "fold_gradient", "outer_products", "junction", "junction_gradient"}
    kernels |= {"normalize", "gradient_sums", "input_gradient"}
    check(binaries, tiles, target, kernels)


def test_drop_path_compiles():
    check_drop_path("sm_90", next(iter(CANDIDATES)), torch.float16, {"resnet50": 1})


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "tiles", "dtype"), EVERY_SETUP[::2])  # which still has each target, size and type
def test_drop_path_compiles_in_every_block_of_both_models(target, tiles, dtype):
    check_drop_path(target, tiles, dtype, {"resnet50": 4, "resnext101_32x4d": 4})


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
def test_odd_sizes_and_synced_norms_compile(target):
    tiles = tiles_within(SHARED_BYTES[target])[0]
    binaries = compile_launches(odd_sizes_and_synced, tuple(tiles), target=target)
    assert [binary for binary in binaries if binary.spilled or binary.shared > CANDIDATES[tiles]] == []
    assert any("drift_ptr" in binary.arguments for binary in binaries)


def build_ahead_then_launch():
    """Replaces Triton's driver with one that has a target but no device, so it needs a process of its own."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget(*TARGETS["sm_90"]))

    triton.runtime.driver.set_active(Driver())
    unit, tiles = units_of(small_network(fused=False), 32)["layer1.1.conv1"], [*CANDIDATES][-1]
    launches = launches_of([unit], [tiles], 64, torch.float16)
    build_ahead(launches, threads=2)
    missed = []
    triton.knobs.runtime.jit_cache_hook = lambda **facts: missed.append(facts["repr"]) or True
    for each in launches_of([unit], [tiles], 32, torch.float16):  # as the check's smaller batch, in real memory
        arguments = [torch.empty(16, dtype=arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in each.args]
        built = each.kernel.warmup(*arguments, grid=each.grid, **each.options)
        assert missed == []
        assert built.asm["cubin"]
    return len({each.kernel for each in launches})


@pytest.mark.sweep
def test_kernels_that_are_built_ahead_are_the_ones_that_a_launch_finds():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(build_ahead_then_launch).result() == 9

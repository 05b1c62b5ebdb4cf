"""The fused convolutions, compiled as the two models launch them."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from halfstep.engine.train_step.convs import units_of
from halfstep.models import build_model
from halfstep.ops import FusedBatchNormAct, batch_norm
from halfstep.ops.conv import conv_norm
from halfstep.ops.conv.autotune.trials import launches_of
from halfstep.ops.runtime.launch import build_ahead
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.tiles import CANDIDATES, Tiles, tiles_within
from tests.support.binaries import QUICK_TARGETS, SHARED_BYTES, TARGETS, assert_fit, compile_launches
from tests.support.bottlenecks import small_network, without_repeated_blocks

pytest.importorskip("triton")

META = torch.device("meta")
PRODUCTS = {"pointwise", "pointwise_gradient", "fold", "fold_gradient", "outer_products", "projection", "factors"}
PRODUCTS |= {"grouped", "grouped_gradient", "grouped_weight_gradient"}
TENSOR_CORES = {"sm_80": r"HMMA", "sm_90": r"HGMMA", "sm_100": r"UTC\w*MMA", "gfx90a": "v_mfma", "gfx942": "v_mfma"}


def run_both_modes(model, tiles, images, dtype):
    model.use_kernels(dict.fromkeys(units_of(model, images.shape[2]), Tiles(*tiles)))
    with autocast(META, dtype):
        model.train()(images).sum().backward()
        with torch.no_grad():
            model.eval()(images)


def both_models(tiles, dtype):
    with META:
        for name in ("resnet50", "resnext101_32x4d"):
            run_both_modes(without_repeated_blocks(name), tiles, torch.empty(256, 4, 224, 224), dtype)


def one_layer_of_each_kind(tiles):
    with META:
        units = units_of(build_model("resnext50_32x4d", 1, norm=FusedBatchNormAct), 224)
        for name in ("bn1", "layer2.0.conv1", "layer2.0.conv2", "layer2.0.conv3"):
            units[name].work(Tiles(*tiles), units[name].random_inputs(256, torch.float16))()


def odd_sizes_and_synced(tiles):
    """Integers that equal 1 are compiled in, and the last stage is down to one pixel here."""
    with META, pytest.MonkeyPatch.context() as patch:
        run_both_modes(small_network(META, fused=False), tiles, torch.empty(17, 3, 24, 24), torch.float16)
        for module in (batch_norm, conv_norm):
            patch.setattr(module, "is_synced", lambda norm: norm.training)
        patch.setattr(torch.distributed, "all_reduce", lambda _: None)
        unit = units_of(small_network(META, fused=False), 24)["layer1.0.conv3"]
        unit.work(Tiles(*tiles), unit.random_inputs(3, torch.float16))()


def last_layers_with_drop_path(tiles, dtype, networks):
    """conv3, folded and as layers. `networks` gives the number of stages to take from each."""
    with META:
        for network, stages in networks.items():
            units = units_of(build_model(network, 1, norm=FusedBatchNormAct), 224).values()
            units = {unit.shape: unit for unit in units if unit.shape.kind == "conv3"}
            for unit in [*units.values()][:stages]:
                inputs = [each.requires_grad_() for each in unit.random_inputs(256, dtype)] + [torch.empty(256)]
                with autocast(META, dtype):
                    outputs = [*unit.fused(Tiles(*tiles), inputs, None, fork=False), *unit.by_layers(inputs)]
                sum(outputs).sum().backward()


def check(binaries, tiles, target, products=PRODUCTS):
    assert {binary.kernel for binary in binaries} >= {f"{name}_kernel" for name in products}
    assert_fit(binaries)
    assert [binary for binary in binaries if binary.shared > CANDIDATES[tiles]] == []
    for binary in binaries:
        if binary.kernel.removesuffix("_kernel") in PRODUCTS:
            assert re.search(TENSOR_CORES[target], binary.assembly), binary
            assert re.search(r"LDG\S*\.128" if target.startswith("sm") else "_load_dwordx4", binary.assembly), binary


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
    for target in TARGETS
    for tiles, dtype in setups_of(target)
]


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "tiles", "dtype"), EVERY_SETUP)
def test_every_layer_of_both_models_compiles_to_tensor_cores(target, tiles, dtype):
    check(compile_launches(both_models, tuple(tiles), dtype, target=target), tiles, target)


def check_drop_path(target, tiles, dtype, networks):
    binaries = compile_launches(last_layers_with_drop_path, tuple(tiles), dtype, networks, target=target)
    binaries = [binary for binary in binaries if "drop_path_ptr" in binary.arguments]
    kernels = {"fold", "fold_gradient", "outer_products", "normalize", "gradient_sums", "input_gradient"}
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
        assert pool.submit(build_ahead_then_launch).result() == 10

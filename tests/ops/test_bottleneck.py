"""The fused convolutions joined into a network, compared with the same network run layer by layer."""

import copy
import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from halfstep.engine.train_step.convs import units_of
from halfstep.ops import FusedBatchNormAct
from halfstep.ops.runtime.launch import record_launches
from halfstep.ops.runtime.precision import autocast
from tests.support import interpreter
from tests.support.bottlenecks import SMALL_RESNEXT, small_network
from tests.support.cases import each_value

CPU = torch.device("cpu")


def images_for(device, dtype=torch.float32, count=4):
    return torch.randn(count, 3, 36, 36, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def drop_path_for(device, count=4):
    """Each of the small network's later blocks drops other images."""
    return ((torch.arange(4)[:, None] + torch.arange(count)) % 3 != 0).to(device) / 0.7


def step(model, images, dtype, extra=lambda: 0, drop_path=None):
    dropping = nullcontext() if drop_path is None else model.dropping_paths(drop_path)
    with autocast(images.device, torch.float32 if dtype == torch.float64 else dtype), dropping:
        logits = model(images)
    (logits.to(torch.promote_types(images.dtype, torch.float32)).square().sum() + extra()).backward()
    return (
        {"logits": logits.detach()}
        | {name: p.grad for name, p in model.named_parameters()}
        | dict(model.named_buffers())
    )


def distance(ours, theirs):
    """The largest relative difference of any tensor."""
    return max(((ours[name] - value).double().norm() / value.double().norm()).item() for name, value in theirs.items())


def test_the_algebra_is_exact_in_fp64():
    fused, plain = (small_network(fused=choice).double() for choice in (True, False))
    images = images_for(CPU, torch.float64)
    torch.testing.assert_close(*(step(model, images, torch.float64) for model in (fused, plain)), rtol=1e-9, atol=1e-10)
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(images), plain.eval()(images), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("hooked", [None, "layer1", "layer1.1", "layer1.1.bn3"])
def test_the_algebra_is_exact_with_drop_path(hooked):
    fused, plain = (small_network(fused=choice).double() for choice in (True, False))
    if hooked:
        fused.get_submodule(hooked).register_forward_hook(lambda *_: None)
    results = (
        step(model, images_for(CPU, torch.float64), torch.float64, drop_path=drop_path_for(CPU))
        for model in (fused, plain)
    )
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-10)


def with_stable_relus(model):
    """Keeps ReLU inputs far from 0, since a sign flipped by rounding would hide any real error."""
    for name, layer in model.named_modules():
        if isinstance(layer, FusedBatchNormAct):
            layer.bias.data = (
                torch.where(torch.arange(layer.num_features) % 3 == 1, -8.0, 4.0).to(layer.bias) * layer.weight.data
            )
            layer.bias.data *= name != "bn1"
    return model


MIXES = {
    "all": lambda name: True,
    "every other block": lambda name: name.startswith(("layer1.1", "layer3")),
    "the rest": lambda name: not name.startswith(("layer1.1", "layer3")) and "conv2" not in name,
    "no junctions": lambda name: "junction" not in name,
    "no shortcuts": lambda name: "downsample" not in name,
    "grouped only": lambda name: "conv2" in name,
}


@each_value(mix=list(MIXES), drops=[True, False])
@pytest.mark.sample("every other block-False")
def test_any_mix_of_forms_is_as_exact_as_the_layers(device, mix, drops, monkeypatch):
    fused, plain, exact = (with_stable_relus(small_network(device, fused=choice)) for choice in (True, False, False))
    fused.use_kernels({name: tiles for name, tiles in fused.tiles.items() if MIXES[mix](name)})
    images, drop_path = images_for(device).half(), drop_path_for(device) if drops else None
    exact = step(exact.double(), images.double(), torch.float64, drop_path=drop_path)
    exact = {name: value for name, value in exact.items() if value.ndim > 1}

    def error_and_logits(model):
        error = distance(step(model, images, torch.float16, drop_path=drop_path), exact)
        with torch.no_grad(), autocast(device, torch.float16):
            return error, model.eval()(images)

    ours, our_logits = error_and_logits(fused)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # on a CPU the layers are then torch's own
    theirs, their_logits = error_and_logits(plain)
    assert ours < min(3 * theirs, 0.1)
    torch.testing.assert_close(our_logits, their_logits, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "path", ["layer1.0", "layer1", "layer1.1.bn3", "layer2.0.conv1", "layer2.0.downsample", "maxpool"]
)
def test_a_hook_sees_right_values_and_gradients(path):
    results = []
    for fused in (True, False):
        model, seen = small_network(fused=fused).double(), []

        def record(_layer, _inputs, output, seen=seen):
            seen.append(output if isinstance(output, torch.Tensor) else output[0])

        model.get_submodule(path).register_forward_hook(record)
        result = step(model, images_for(CPU, torch.float64), torch.float64, lambda seen=seen: seen[0].sin().sum())
        results.append(result | {"feature": seen[0].detach()})
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-10)


@pytest.mark.sweep
def test_the_gradient_of_a_hooked_feature_is_complete_in_the_kernels(interpreted):
    grads = []
    for fused in (True, False):
        model, seen = with_stable_relus(small_network(fused=fused)), []
        model.layer1[0].register_forward_hook(lambda _layer, _inputs, fork, seen=seen: seen.extend(fork))
        with autocast(CPU, torch.float16):
            score = model(images_for(CPU)).float().square().sum()
        grads.append(sum(torch.autograd.grad(score, seen)).float())
    assert (grads[0] - grads[1]).norm() < 0.05 * grads[1].norm()  # including channels that a BlockOutput would mask


def launched(model, needs_grad=True, images=4):
    with (
        record_launches() as launches,
        autocast(torch.device("meta"), torch.float16),
        torch.set_grad_enabled(needs_grad),
    ):
        logits = model(torch.empty(images, 3, 36, 36, device="meta"))
        if logits.requires_grad:
            logits.sum().backward()
    return [launch.kernel.__name__ for launch in launches]


def test_only_the_last_block_and_a_hooked_one_need_a_separate_relu_backward():
    model = small_network("meta", fused=True)
    assert launched(model).count("relu_backward_kernel") == 1
    model.layer2.register_forward_hook(lambda *_: None)
    assert launched(model).count("relu_backward_kernel") == 3  # before the stage and after it


def test_narrow_blocks_meet_in_one_kernel_unless_one_is_frozen():
    model = small_network("meta", fused=True)
    assert launched(model).count("junction_gradient_kernel") == 4
    model.layer2.eval().requires_grad_(False)
    assert launched(model).count("junction_gradient_kernel") == 2


def test_a_frozen_block_passes_the_gradient_to_the_conv3_before_it(interpreted):
    model = small_network(fused=True, architecture=replace(SMALL_RESNEXT, depths=(2, 0, 0, 0)))
    model.requires_grad_(False).layer1[1].eval()
    weight = model.layer1[0].conv3.weight.requires_grad_()
    with autocast(CPU, torch.float16):
        model(images_for(CPU)).sum().backward()
    assert weight.grad.any()


def test_evaluation_folds_every_norm_unless_it_needs_a_gradient():
    model = small_network("meta", fused=True).eval()
    assert set(launched(model, needs_grad=False)) == {"max_pool_kernel", "fold_kernel", "grouped_kernel"}
    assert "fold_kernel" not in launched(model)
    model.requires_grad_(False).fc.requires_grad_()
    assert "fold_kernel" in launched(model)


def test_shapes_that_the_kernels_do_not_suit_run_as_layers():
    odd = replace(SMALL_RESNEXT, groups=2, group_width=12)
    model = small_network("meta", fused=True, architecture=odd)
    assert {name.partition(".")[0] for name in units_of(model, 32)} == {"conv1", "bn1", "layer2", "layer3", "layer4"}
    assert "grouped_kernel" not in launched(model)


def test_a_block_with_too_few_pixels_runs_as_layers():
    model = small_network("meta", fused=True)
    assert launched(model).count("gram_kernel") - launched(model, images=3).count("gram_kernel") == 2  # the last one's


def test_a_fused_network_copies_and_pickles_with_torchvisions_names():
    fused, plain = small_network(fused=True), small_network(fused=False)
    assert list(fused.state_dict()) == list(plain.state_dict())
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert twin.layer2[0].tiles == fused.layer2[0].tiles != {}


def one_rank_of_a_synced_network(rank, rendezvous):
    interpreter.load_kernels()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    for drops in (False, True):
        check_synced_rank(rank, drops, in_kernels=False)
    if interpreter.AVAILABLE:
        check_synced_rank(rank, drops=True, in_kernels=True)
    dist.destroy_process_group()


def check_synced_rank(rank, drops, in_kernels):
    images = images_for(CPU, torch.float64, count=6)
    images[:2] += 1  # so that the ranks' own statistics are far from the pooled ones
    share, drop_path = (slice(0, 2), slice(2, 6))[rank], drop_path_for(CPU, 6) if drops else None
    expected = step(with_stable_relus(small_network(fused=False)).double(), images, torch.float64, drop_path=drop_path)

    def synced(dtype, fused=True):
        model = with_stable_relus(small_network(fused=fused, norm=partial(FusedBatchNormAct, sync=True)))
        wide = torch.promote_types(dtype, torch.float32)
        results = step(model.to(wide), images[share].to(wide), dtype, drop_path=drop_path[:, share] if drops else None)
        for weight in model.parameters():
            dist.all_reduce(weight.grad.as_strided([weight.numel()], [1]))
        return results | {"logits": expected["logits"]}

    if in_kernels:
        matrices = {name: value for name, value in expected.items() if value.ndim > 1 or "running" in name}
        allowed = min(3 * distance(synced(torch.float16, fused=False), matrices), 0.1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            assert distance(synced(torch.float16), matrices) < allowed
    else:
        torch.testing.assert_close(synced(torch.float64), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.sweep
def test_synced_ranks_with_uneven_shares_match_one_large_batch(tmp_path):
    torch.multiprocessing.spawn(one_rank_of_a_synced_network, args=(tmp_path / "rendezvous",), nprocs=2)

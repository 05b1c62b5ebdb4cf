"""ops.fuse on narrow copies of torchvision's and timm's ResNets, each compared with its unfused self."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet as tv
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import FrozenBatchNorm2d

from halfstep import ops
from halfstep.ops.conv.autotune import trials
from halfstep.ops.portable import fold as portable_fold
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.launch import KernelBuildError, record_launches
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.runtime.tolerance import STOCK_ERROR_MULTIPLE

timm = pytest.importorskip("timm")

CPU, META = torch.device("cpu"), torch.device("meta")


class Narrow(tv.ResNet):
    def _make_layer(self, block, planes, *args, **options):
        return super()._make_layer(block, 16 if planes < 256 else 32, *args, **options)


def torchvisions(block=tv.Bottleneck, **options):
    model = Narrow(block, [2, 1, 1, 1], **options)
    model.fc = nn.Linear(32 * block.expansion, 5)
    return model


def timms(block=timm.models.resnet.Bottleneck, **options):
    return timm.models.ResNet(block, (2, 1, 1, 1), 5, channels=(16, 16, 32, 32), **options)


# Each with the number of 1×1 convolutions that it folds. Most have 5 conv3 and 3 shortcuts.
MODELS = {
    "bottleneck": (torchvisions, 8),
    "basic": (partial(torchvisions, tv.BasicBlock), 0),
    "grouped": (partial(torchvisions, groups=16, width_per_group=16), 8),
    "dilated": (partial(torchvisions, replace_stride_with_dilation=[False, True, True]), 7),
    "eps": (partial(torchvisions, norm_layer=partial(nn.BatchNorm2d, eps=0.01, momentum=0.5)), 8),
    "drop-in": (partial(torchvisions, norm_layer=ops.FusedBatchNorm2d), 8),
    "timm": (timms, 8),
    "timm basic": (partial(timms, timm.models.resnet.BasicBlock, avg_down=True, drop_path_rate=0.5), 0),
    "resnet-d": (partial(timms, stem_type="deep", stem_width=16, avg_down=True, drop_path_rate=0.5), 9),
    "dilated groups": (partial(timms, cardinality=16, base_width=16, output_stride=8), 7),
    "dilated pool": (partial(timms, avg_down=True, output_stride=8), 5),
    "reduced": (partial(timms, base_width=128, block_reduce_first=2), 8),
    "3×3 shortcut": (partial(timms, down_kernel_size=3), 2),
    "drop block": (partial(timms, drop_block_rate=0.2), 4),
    "attention": (partial(timms, block_args={"attn_layer": "se"}), 0),
    "anti-aliased": (partial(timms, aa_layer=nn.AvgPool2d), 2),
}


def pair(build=torchvisions, dtype=torch.float64, conv="fused"):
    """A fused model and its unfused twin. ReLU inputs stay far from 0, where a rounding would hide any real error."""
    torch.manual_seed(0)
    plain = build().to(dtype)
    for name, layer in plain.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.affine:
            layer.weight.data.uniform_(0.1, 0.5)
            shift = torch.where(torch.arange(layer.num_features) % 3 == 1, -8.0, 4.0) * name.startswith("layer")
            layer.bias.data = layer.weight.data * (shift if dtype == torch.float32 else torch.randn_like(shift))
    return ops.fuse(copy.deepcopy(plain), conv=conv), plain


def step(model, dtype=torch.float64, forward=None, size=(64, 32), count=8):
    weight = next(model.parameters())
    images = torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(1)).to(weight).requires_grad_()
    torch.manual_seed(2)
    with autocast(weight.device, torch.float32 if dtype == torch.float64 else dtype):
        outputs = forward(model, images) if forward else [model(images)]
    sum(each.to(weight.dtype).square().mean() for each in outputs).mul(64).backward()
    results = {f"output {place}": each.detach() for place, each in enumerate(outputs)} | {"images": images.grad}
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return results | grads | dict(model.named_buffers())


def assert_same(fused, plain, **options):
    torch.testing.assert_close(step(fused, **options), step(plain, **options), rtol=1e-8, atol=1e-9)


@pytest.fixture
def folds(monkeypatch):
    """Grows by one for each convolution that the portable form folds."""
    calls, real = [], portable_fold.convolve
    monkeypatch.setattr(portable_fold, "convolve", lambda *args: calls.append(None) or real(*args))
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_results_are_exact_in_fp64(name, folds):
    fused, plain = pair(MODELS[name][0])
    assert_same(fused, plain)
    assert len(folds) == MODELS[name][1]
    with torch.no_grad():
        images = torch.randn(2, 3, 32, 32).double()
        torch.testing.assert_close(fused.eval()(images), plain.eval()(images), rtol=1e-8, atol=1e-9)


def assert_as_exact(fused, plain, dtype, **options):
    exact = step(copy.deepcopy(plain).double(), **options)
    exact = {name: value for name, value in exact.items() if value.ndim > 1 or "running" in name}
    ours, theirs = (
        max(((got[name] - value).norm() / value.norm().clamp(min=1e-30)).item() for name, value in exact.items())
        for got in (step(fused, dtype, **options), step(plain, dtype, **options))
    )
    assert ours < min(STOCK_ERROR_MULTIPLE * theirs, 0.1)


@pytest.mark.parametrize("name", ["eps", "grouped", "timm basic", "resnet-d"])
@pytest.mark.sample("portable-eps")
def test_fp16_is_as_exact_as_the_unfused_model(device, name):
    fused, plain = (model.to(device) for model in pair(MODELS[name][0], torch.float32))
    assert_as_exact(fused, plain, torch.float16)
    with torch.no_grad(), autocast(device, torch.float16):
        images = torch.randn(2, 3, 32, 32, device=device)
        torch.testing.assert_close(fused.eval()(images), plain.eval()(images), rtol=0.01, atol=0.01)


def test_a_stage_alone_in_the_kernels(interpreted):
    stages = [model.layer2 for model in pair(MODELS["resnet-d"][0], torch.float32, conv="auto")]
    with record_launches() as launches:
        assert_as_exact(*stages, torch.float16, forward=partial(on_features, channels=64), size=(7, 5))
    assert [launch.kernel.__name__ for launch in launches].count("fold_kernel") == 2


def on_features(stage, images, channels):
    x = images.flatten()[torch.randperm(len(images) * channels * 35) % images.numel()].view(-1, channels, 7, 5)
    return [stage(x if x.dtype == torch.float64 else x.half())]


def freeze_one(model):
    model.layer1[1].bn3.eval().requires_grad_(False)


def freeze_all(model):
    for layer in model.modules():
        layer.training &= not isinstance(layer, nn.BatchNorm2d)


def set_on(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, copy.deepcopy(value))


def stride_first(model):
    model.layer2[0].conv1.stride, model.layer2[0].conv2.stride = (2, 2), (1, 1)


def wrap_forward(model):
    block = model.layer1[0]
    block.forward = lambda x, forward=block.forward: 2 * forward(x)


CHANGES = {
    "eval": (nn.Module.eval, 0),
    "one frozen norm": (freeze_one, 7),
    "frozen norms": (freeze_all, 0),
    "FrozenBatchNorm2d": (set_on("layer1.1", "bn2", FrozenBatchNorm2d(16)), 7),
    "momentum=None": (set_on("layer2.0.downsample.1", "momentum", None), 6),
    "untracked": (set_on("layer1.1.bn3", "track_running_stats", False), 7),
    "affine=False": (set_on("layer1.1", "bn3", nn.BatchNorm2d(64, affine=False, dtype=torch.float64)), 7),
    "activation": (set_on("layer1.1", "act2", nn.GELU()), 7),
    "stem activation": (set_on("", "act1", nn.GELU()), 8),
    "pool": (set_on("maxpool", "padding", 0), 8),
    "bias": (set_on("layer1.1", "conv3", nn.Conv2d(16, 64, 1, dtype=torch.float64)), 7),
    "stride first": (stride_first, 6),
    "wrapped forward": (wrap_forward, 8),
    "SyncBatchNorm": (nn.SyncBatchNorm.convert_sync_batchnorm, 0),
    "checkpointing": (lambda model: model.set_grad_checkpointing(), 16),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_fuse_is_followed(name, folds):
    (change, count), models = CHANGES[name], pair(partial(timms, drop_path_rate=0.5))
    for model in models:
        change(model)
    assert_same(*models, count=16)
    assert len(folds) == count


@pytest.mark.sweep
@pytest.mark.parametrize("change", [freeze_one, freeze_all])
def test_frozen_norms_and_fp32_in_the_kernels(interpreted, change):
    models = pair(partial(timms, drop_path_rate=0.5), torch.float32, conv="auto")
    for model in models:
        change(model)
    with record_launches() as launches:
        assert_as_exact(*copy.deepcopy(models), torch.float16)
        assert_as_exact(*models, torch.float32)
    assert launches


@pytest.mark.parametrize("path", ["bn1", "relu", "layer1", "layer1.0", "layer1.1.bn3", "layer2.0.downsample.0"])
def test_a_hook_sees_the_same_values_and_gradients(path, folds):
    def forward(model, images):
        seen, layer = [], model.get_submodule(path)
        layer.register_forward_hook(lambda _layer, inputs, output: seen.extend([inputs[0].clone(), output.clone()]))
        logits = model(images)
        return [logits, *seen, *torch.autograd.grad(logits.sum(), images, retain_graph=True)]

    assert_same(*pair(), forward=forward)
    assert len(folds) == {"layer1.1.bn3": 7, "layer2.0.downsample.0": 6}.get(path, 8)


def test_the_gradient_of_a_blocks_output_is_not_masked():
    def forward(model, images):
        seen = []
        model.layer1[0].register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
        logits = model(images)
        return [logits, *torch.autograd.grad(logits.square().sum(), seen, retain_graph=True)]

    assert_same(*pair(), forward=forward)


EXTRACTORS = {
    "getter": (torchvisions, lambda m, x: IntermediateLayerGetter(m, {"layer1": "a", "layer4": "b"})(x).values(), 8),
    "fx": (torchvisions, lambda m, x: create_feature_extractor(m, ["layer1.0.add", "layer3"])(x).values(), 0),
    "children": (torchvisions, lambda m, x: [m.layer2[:1](nn.Sequential(*[*m.children()][:5])(x))], 4),
    "features_only": (timms, lambda m, x: timm.models.FeatureListNet(m)(x), 8),
    "forward_features": (timms, lambda m, x: [m.forward_features(x)], 8),
    "intermediates": (timms, lambda m, x: m.forward_intermediates(x)[1], 8),
}


@pytest.mark.parametrize("name", EXTRACTORS)
def test_feature_extraction(name, folds):
    build, forward, count = EXTRACTORS[name]
    assert_same(*pair(build), forward=forward)
    assert len(folds) == count


def test_it_keeps_every_tensor_and_survives_copies_and_a_second_fuse(folds):
    plain = pair()[1]
    model = nn.Sequential(copy.deepcopy(plain))
    before = [(name, id(each), each.stride()) for name, each in model.state_dict(keep_vars=True).items()]
    assert ops.fuse(ops.fuse(model), conv="fused") is model
    assert before == [(name, id(each), each.stride()) for name, each in model.state_dict(keep_vars=True).items()]
    assert isinstance(model[0], Narrow)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin[0], copy.deepcopy(plain))
    assert len(folds) == 16
    assert [type(each) for each in ops.unfuse(model)[0].modules()] == [type(each) for each in plain.modules()]


def test_it_says_what_it_fused():
    class Doubled(tv.Bottleneck):
        def forward(self, x):
            return 2 * super().forward(x)

    model = timms(cardinality=16, base_width=16, aa_layer=nn.AvgPool2d)
    model.layer1[1] = Doubled(64, 16)
    model.layer3[0].aa = model.layer4[0].aa = nn.Identity()
    model.layer3[0].bn1.register_forward_hook(print)
    assert ops.fusion_report(ops.fuse(model, conv="fused")) == {
        "bn1": "left alone: maxpool is AvgPool2d",
        "layer1.0": "fused: norms, conv1, conv2, conv3",
        "layer1.1": "left alone: Doubled has a forward of its own",
        "layer2.0": "left alone: aa is AvgPool2d",
        "layer3.0": "left alone: one of its layers has a hook",
        "layer4.0": "fused: norms",
    }
    with pytest.warns(UserWarning, match="found nothing"):
        ops.fuse(torchvisions(norm_layer=FrozenBatchNorm2d))
    with pytest.raises(ValueError, match="auto, fused or reference, not 'fast'"):
        ops.fuse(model, conv="fast")


def test_a_block_refuses_what_it_refused_before(interpreted):
    with pytest.raises(RuntimeError, match="channels"), autocast(CPU, torch.float16):
        pair(dtype=torch.float32)[0].layer1[1](torch.zeros(4, 32, 4, 4, dtype=torch.float16))


def test_a_block_takes_fp32_under_autocast(interpreted):
    x = torch.randn(4, 64, 4, 4)
    with autocast(CPU, torch.float16):
        torch.testing.assert_close(*(model.layer1[1](x) for model in pair(dtype=torch.float32)))


@pytest.mark.parametrize(("conv", "expected"), [("auto", [4, 4, 1]), ("fused", [4, 4, 1]), ("reference", [0, 0, 0])])
def test_relus_are_handed_on_across_stages(conv, expected):
    with record_launches() as launches:
        step(pair(dtype=torch.float32, conv=conv)[0].to(META), torch.float16)
    names = [launch.kernel.__name__ for launch in launches]
    counts = [names.count(f"{name}_kernel") for name in ("fold", "junction", "relu_backward")]
    assert counts == expected
    assert "max_pool_kernel" in names


@pytest.mark.sweep
def test_it_scripts_traces_exports_and_vmaps_as_the_plain_model(interpreted):
    (fused, plain), x = (model.eval() for model in pair(dtype=torch.float32)), torch.randn(2, 3, 32, 32)
    twins = [torch.jit.script(fused), torch.jit.trace(fused, x), torch.export.export(fused, (x,)).module()]
    with record_launches() as launches:
        for twin in [*twins, lambda x: torch.func.vmap(fused)(x[None])[0]]:
            torch.testing.assert_close(twin(x), plain(x))
        assert not launches
        fused(x)
        assert launches


@pytest.mark.sweep
def test_it_compiles_with_no_graph_break(device, monkeypatch):
    monkeypatch.setattr(trials, "can_be_timed", lambda _: False)  # the eager twin's trials would count as launches
    torch.compiler.reset()
    in_kernels = uses_kernels("conv", device)
    build, dtype = (torchvisions, torch.float16) if in_kernels else (partial(timms, avg_down=True), torch.float64)
    models, results = [pair(build, torch.promote_types(dtype, torch.float32))[0].to(device) for _ in range(2)], []
    models[0].compile(backend="aot_eager", fullgraph=True)
    for model in models:
        model.layer3, model.layer4, model.fc = nn.Sequential(), nn.Sequential(), nn.Identity()  # for speed
        with record_launches() as launches:
            results.append((step(model, dtype, size=(16, 16)), len(launches)))
    torch.testing.assert_close(*results)


def one_rank_of_ddp(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    models = [nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) for model in pair()]
    for _ in range(2):
        assert_same(*models, count=8 + rank)
    dist.destroy_process_group()


@pytest.mark.sweep
def test_a_second_batch_size_compiles_with_static_shapes(interpreted):
    torch.compiler.reset()
    shapes = []

    def backend(graph, inputs):
        shapes.append(graph.graph.output_node().args[0][0].meta["example_value"].shape)
        return graph

    block = torch.compile(pair(dtype=torch.float32, conv="reference")[0].layer1[1], backend=backend, fullgraph=True)
    for count in (4, 3):
        block(torch.randn(count, 64, 4, 4))
    assert [str(shape[0]) for shape in shapes] == ["4", "3"]


@pytest.mark.sweep
def test_under_ddp(tmp_path):
    torch.multiprocessing.spawn(one_rank_of_ddp, args=(tmp_path / "rendezvous",), nprocs=2)


class TestAuto:
    @pytest.fixture
    def timed(self, interpreted, monkeypatch, tmp_path):
        """The shapes that get timed. Fusing wins for the stem and in the first stage of a 32 px input."""
        shapes = []

        def clock(unit, tiles, *_, fork=False):
            shapes.append(unit.shape)
            return 2.0 if tiles is None else 1.0 if unit.shape.size >= 8 and unit.shape.stride == 1 else 3.0

        monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
        monkeypatch.setattr(trials, "can_be_timed", lambda _: True)
        monkeypatch.setattr(trials, "_fault_of", lambda *_: None)
        monkeypatch.setattr(trials, "clock", clock)
        return shapes

    @staticmethod
    def folds_in(model, count=4):
        with record_launches() as launches, autocast(CPU, torch.float16), torch.no_grad():
            model(torch.zeros(count, 3, 32, 32))
        return sum(launch.kernel.__name__ in ("fold_kernel", "junction_kernel") for launch in launches)

    @pytest.mark.sweep
    def test_it_follows_the_timings_and_times_each_kind_of_input_once(self, timed):
        model = pair(dtype=torch.float32, conv="auto")[0]
        assert ops.fusion_report(model)["layer1.0"] == "fused: norms, conv1, conv3 (if timed as faster)"
        state = torch.get_rng_state()
        assert self.folds_in(model) == 2
        assert torch.equal(state, torch.get_rng_state())
        assert {each.item() for name, each in model.named_buffers() if "tracked" in name} == {1}
        report = list(ops.fusion_report(model).values())
        assert report == ["fused: norms, maxpool", *["fused: norms, conv1, conv3"] * 2, *["fused: norms"] * 3]
        timed.clear()
        assert self.folds_in(model, count=3) == self.folds_in(copy.deepcopy(model)) == 2  # the copy reads the cache
        assert self.folds_in(model, count=2) == 2  # an epoch's short last batch
        assert not timed
        self.folds_in(model, count=8)
        assert timed

    def test_nothing_is_timed_under_compile_or_in_a_deterministic_run(self, timed, monkeypatch):
        model = pair(dtype=torch.float32, conv="auto")[0]
        for owner, name in ((torch.compiler, "is_compiling"), (torch, "are_deterministic_algorithms_enabled")):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, lambda: True)
                assert self.folds_in(model) == 0
        assert not timed

    @pytest.mark.sweep
    def test_compile_follows_an_eager_calls_choice(self, timed):
        torch.compiler.reset()
        model = pair(dtype=torch.float32, conv="auto")[0]
        model.layer2, model.layer3, model.layer4, model.fc = (nn.Identity() for _ in range(4))
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert (self.folds_in(compiled), len(timed)) == (0, 0)
        assert self.folds_in(model) == self.folds_in(compiled) == 2

    @pytest.mark.sweep
    def test_real_trials_run_inside_a_checkpoint(self, interpreted, monkeypatch, tmp_path):
        monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
        monkeypatch.setattr(trials, "can_be_timed", lambda _: True)
        for name in ("WARMUP_CALLS", "REPLAYS", "ROUNDS"):
            monkeypatch.setattr(trials, name, int(name != "WARMUP_CALLS"))
        model, x = pair(MODELS["resnet-d"][0], torch.float32)[0], torch.randn(2, 64, 7, 5).half().requires_grad_()
        with torch.autocast("cpu", torch.float16):
            y = checkpoint(model.layer2, x, use_reentrant=False)
        y.sum().backward()
        assert model.layer2[0].bn3.num_batches_tracked == 2  # once more in backward, as without fuse
        assert ops.fusion_report(model)["layer2.0"] == "fused: norms, conv1, conv3, downsample.0"
        assert any((tmp_path / "convs").iterdir())

    @pytest.mark.parametrize("error", [KernelBuildError, torch.OutOfMemoryError])
    def test_it_carries_on_if_timing_fails(self, timed, monkeypatch, error):
        def fail(*_):
            raise error.__new__(error)

        monkeypatch.setattr("halfstep.ops.runtime.backend._without_kernels", set())
        monkeypatch.setattr(trials, "clock", fail)
        with pytest.warns(UserWarning, match="ops.fuse"):
            assert self.folds_in(pair(dtype=torch.float32, conv="auto")[0]) == 0

"""The fused norms under nn.BatchNorm2d's settings, and under torch's tools for it."""

import copy

import pytest
import timm
import torch
from torch import nn

from halfstep import ops
from halfstep.ops.reference import BatchNormAct
from halfstep.ops.runtime.precision import autocast
from tests.support.bottlenecks import small_network
from tests.support.norms import NORM_CHANGES


def assert_acts_as_torchs(ours, theirs, device):
    torch.manual_seed(0)
    batches, results = torch.randn(3, 4, 16, 3, 3, device=device) + 5, []
    for layer in (ours, theirs):
        x = batches.clone().requires_grad_()
        outputs = torch.stack([layer(x[0]), layer(x[1]), layer.eval()(x[2])])
        outputs = outputs.relu() if layer is theirs and ours.relu else outputs
        grads = torch.autograd.grad(outputs, [x, *layer.parameters()], batches.cos())
        results.append((outputs, grads, layer.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", NORM_CHANGES)
def test_a_setting_changed_after_construction_is_followed(device, name):
    layers = ops.FusedBatchNormAct(16).to(device), nn.BatchNorm2d(16).to(device)
    for layer in layers:
        NORM_CHANGES[name](layer)
    assert_acts_as_torchs(*layers, device)


@pytest.mark.parametrize(
    "options", [{"eps": 0.1}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_it_takes_torchs_arguments(device, options):
    layers = (kind(16, device=device, **options) for kind in (ops.FusedBatchNormAct, nn.BatchNorm2d))
    assert_acts_as_torchs(*layers, device)


def test_weight_averaging_can_recompute_its_statistics(device):
    norm, batches = ops.FusedBatchNormAct(16).to(device), torch.randn(3, 4, 16, 2, 2, device=device) + 5
    torch.optim.swa_utils.update_bn(batches, norm)
    torch.testing.assert_close(norm.running_mean, batches.mean((0, 1, 3, 4)))


def test_one_value_a_channel_is_refused_where_no_other_rank_adds_more(device):
    with pytest.raises(ValueError, match="more than one value"):
        ops.FusedBatchNormAct(8, sync=True).to(device)(torch.zeros(1, 8, 1, 1, device=device))


def test_an_empty_batch_evaluates_with_zero_gradients(device):
    norm = ops.FusedBatchNormAct(8).to(device).eval()
    norm(torch.zeros(0, 8, 2, 2, device=device)).sum().backward()
    assert norm.weight.grad.tolist() == [0] * 8


@pytest.mark.parametrize("name", NORM_CHANGES)
@pytest.mark.sample("untracked|no ReLU")
def test_folded_blocks_follow_their_norms_settings(name):
    results, images = [], torch.randn(4, 3, 36, 36, dtype=torch.float64, requires_grad=True)
    for fused in (True, False):
        model = small_network(fused=fused).double()
        for path in ("layer1.1.bn3", "layer2.0.downsample.1"):
            NORM_CHANGES[name](model.get_submodule(path))
        logits = model(images)
        results.append((logits, torch.autograd.grad(logits.square().sum(), images), model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", ["untracked", "cumulative", "no ReLU"])
@pytest.mark.sample("interpreter-no ReLU")
def test_the_fused_stem_follows_its_norms_settings(device, name):
    results, images = [], torch.randn(4, 3, 16, 16, device=device)
    for fused in (True, False):
        model = small_network(device, fused=fused)
        model.layer1, model.layer2, model.layer3, model.layer4 = (nn.Sequential() for _ in range(4))
        model.fc = nn.Identity()
        model.bn1.bias.data -= 2  # so that the ReLU matters after the pool
        NORM_CHANGES[name](model.bn1)
        with autocast(device, torch.float16):
            results.append((model(images), model.bn1.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.convert_sync_batchnorm])
@pytest.mark.parametrize("kind", [ops.FusedBatchNormAct, BatchNormAct])
def test_converting_to_sync_batch_norm_stops_and_keeps_the_layer(convert, kind):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), kind(8))
    with pytest.raises(TypeError, match=r"convert_sync_batchnorm would drop.*sync=True"):
        convert(model)
    assert model(torch.randn(2, 3, 4, 4)).min() == 0


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_tools_that_walk_a_layers_attributes_still_work():
    model, x = nn.Sequential(BatchNormAct(3)).eval(), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))


@pytest.mark.parametrize("name", ["fused", "deep stem", "a block left alone"])
@pytest.mark.sample("portable-deep stem")
def test_fuse_in_fp32_is_as_exact_as_the_stock_model(device, monkeypatch, name):
    """Each rounding error may flip a ReLU, and each flip moves the gradients by about 1%."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    options = {"stem_type": "deep" if name == "deep stem" else "", "stem_width": 16, "zero_init_last": False}
    stock = timm.models.ResNet(timm.models.resnet.Bottleneck, (2, 1, 1, 1), channels=(16,) * 4, **options)
    stock.layer2, stock.layer3, stock.layer4 = (nn.Identity() for _ in range(3))
    if name == "a block left alone":
        stock.layer1[1].act2 = nn.GELU()
    images = torch.randn(8, 3, 96, 96)
    exact = copy.deepcopy(stock).double().forward_features(images.double())
    ours, theirs = (
        (model.to(device).forward_features(images.to(device)).cpu() - exact).norm()
        for model in (ops.fuse(copy.deepcopy(stock), conv="fused"), stock)
    )
    assert ours < 1.5 * theirs

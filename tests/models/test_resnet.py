import math
from dataclasses import replace

import pytest
import torch
import torchvision
from torchvision.models.resnet import BasicBlock, Bottleneck

from halfstep.engine.config.fields import options_of
from halfstep.models import ARCHITECTURES, build_model
from halfstep.models.resnet import Architecture
from tests.stock_resnet20 import ResNet20


def torchvision_model(name):
    if name == "resnext101_32x4d":  # torchvision has the class, but no name for this width
        return torchvision.models.ResNet(Bottleneck, [3, 4, 23, 3], groups=32, width_per_group=4)
    return torchvision.models.get_model(name)


def test_every_architecture_has_a_config():
    assert options_of("model") == sorted([*ARCHITECTURES, "timm"])


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "resnet20"])
def test_names_shapes_and_order_are_torchvisions(name):
    with torch.device("meta"):
        ours, theirs = build_model(name, 1000), torchvision_model(name)
    assert [(key, value.shape) for key, value in ours.state_dict().items()] == [
        (key, value.shape) for key, value in theirs.state_dict().items()
    ]


def shorten(name, monkeypatch, **options):
    """Leaves that architecture one block of each kind, and returns torchvision's model of it."""
    short = replace(ARCHITECTURES[name], depths=(2, 1, 1, 1))
    monkeypatch.setitem(ARCHITECTURES, name, short)
    widths = {"groups": short.groups, "width_per_group": short.group_width}
    return torchvision.models.ResNet(Bottleneck if short.bottleneck else BasicBlock, short.depths, **widths, **options)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnext50_32x4d"])
def test_outputs_and_gradients_are_torchvisions(name, monkeypatch):
    torch.manual_seed(0)
    theirs = shorten(name, monkeypatch, num_classes=7).to(memory_format=torch.channels_last)
    ours = build_model(name, 7)
    assert ours.layer1[0].conv2.weight.is_contiguous(memory_format=torch.channels_last)
    assert ours.layer4[0].conv2.weight.std().item() == pytest.approx(theirs.layer4[0].conv2.weight.std().item(), 0.01)
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(4, 3, 40, 40).contiguous(memory_format=torch.channels_last)
    for model in (ours, theirs):
        model(images).square().sum().backward()
    torch.testing.assert_close(ours.conv1.weight.grad, theirs.conv1.weight.grad)
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))


def test_resnet20_is_the_papers():
    torch.manual_seed(0)
    ours, theirs = build_model("resnet20", 10).double(), ResNet20(10).double()
    assert sum(weight.numel() for weight in ours.parameters()) == 269_722  # its "0.27M"
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(4, 3, 27, 27).double()  # an odd side, which a strided shortcut must round up too
    for model in (ours, theirs):
        model(images).square().sum().backward()
    torch.testing.assert_close(ours.conv1.weight.grad, theirs.conv1.weight.grad)
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_small_stem_is_a_3x3_convolution_with_no_pool(name, monkeypatch):
    theirs = shorten(name, monkeypatch, num_classes=7)
    theirs.conv1, theirs.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    ours = build_model(f"{name}_small_stem", 7)
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_zero_initialised_residuals_are_torchvisions(name, monkeypatch):
    theirs = shorten(name, monkeypatch, num_classes=2, zero_init_residual=True)
    ours = build_model(name, 2, zero_init_residual=True)
    zeros = [[key for key, value in model.named_parameters() if not value.any()] for model in (ours, theirs)]
    assert zeros[0] == zeros[1]


@pytest.mark.parametrize(
    ("init", "fan", "classifier_std", "bias"),
    [
        ("torchvision", 32, (3 * 256) ** -0.5, None),
        ("fan_in", 128, (3 * 256) ** -0.5, None),
        ("mlperf", 128, 0.01, 0.0),
        ("mosaic", 128, (2 / 256) ** 0.5, -math.log(100)),
    ],
)
def test_each_initialisation_has_its_recipes_distributions(monkeypatch, init, fan, classifier_std, bias):
    monkeypatch.setitem(ARCHITECTURES, "small", Architecture((1, 1, 2, 1), group_width=8, stem_width=8))
    torch.manual_seed(0)
    model = build_model("small", 100, init=init).requires_grad_(False)
    weight = model.layer3[1].conv1.weight / math.sqrt(2 / fan)  # from 128 channels to 32
    assert weight.std() == pytest.approx(1, abs=0.03)
    assert (weight.abs().max() < 2.28) == (init == "mlperf")
    assert model.fc.weight.std() == pytest.approx(classifier_std, rel=0.02)
    assert model.fc.bias.std() > 0.01 if bias is None else model.fc.bias.tolist() == pytest.approx([bias] * 100)
    for norm in (model.bn1, model.layer4[0].bn3, model.layer4[0].downsample[1]):
        assert 0 <= norm.weight.min() < 0.5 < norm.weight.max() < 1 if init == "mosaic" else norm.weight.eq(1).all()
        assert not norm.bias.any()


def test_an_unknown_initialisation_is_refused():
    with pytest.raises(ValueError, match="'xavier': choose from torchvision"):
        build_model("resnet18", 2, init="xavier")

import pytest
import torch
import torchvision
from torchvision.models.resnet import Bottleneck

from halfstep.engine.config.settings import options_of
from halfstep.models import ARCHITECTURES, build_model


def torchvision_model(name, **options):
    if name == "resnext101_32x4d":  # torchvision has the class, but no name for this width
        return torchvision.models.ResNet(Bottleneck, [3, 4, 23, 3], groups=32, width_per_group=4, **options)
    return torchvision.models.get_model(name, **options)


def test_every_architecture_has_a_config():
    assert options_of("model") == sorted(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_names_shapes_and_order_are_torchvisions(name):
    with torch.device("meta"):
        ours, theirs = build_model(name, 1000), torchvision_model(name)
    assert [(key, value.shape) for key, value in ours.state_dict().items()] == [
        (key, value.shape) for key, value in theirs.state_dict().items()
    ]


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnext50_32x4d"])
def test_outputs_and_gradients_are_torchvisions(name):
    torch.manual_seed(0)
    theirs = torchvision_model(name, num_classes=7).to(memory_format=torch.channels_last)
    ours = build_model(name, 7)
    assert ours.layer1[0].conv2.weight.is_contiguous(memory_format=torch.channels_last)
    assert ours.layer4[0].conv2.weight.std().item() == pytest.approx(theirs.layer4[0].conv2.weight.std().item(), 0.01)
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(4, 3, 40, 40).contiguous(memory_format=torch.channels_last)
    for model in (ours, theirs):
        model(images).square().sum().backward()
    torch.testing.assert_close(ours.conv1.weight.grad, theirs.conv1.weight.grad)
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_zero_initialised_residuals_are_torchvisions(name):
    ours, theirs = build_model(name, 2, zero_init_residual=True), torchvision_model(name, zero_init_residual=True)
    zeros = [[key for key, value in model.named_parameters() if not value.any()] for model in (ours, theirs)]
    assert zeros[0] == zeros[1]

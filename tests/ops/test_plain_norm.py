"""FusedBatchNorm2d in the place of nn.BatchNorm2d."""

import pytest
import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import get_graph_node_names

from halfstep.ops import FusedBatchNorm2d
from halfstep.ops.runtime.backend import uses_kernels
from halfstep.ops.runtime.launch import record_launches


@pytest.mark.parametrize(
    ("options", "layout", "in_kernels"),
    [
        ({"eps": 0.1, "momentum": 0.3}, torch.channels_last, True),
        ({}, torch.contiguous_format, False),
        ({"momentum": None}, torch.channels_last, False),
        ({"affine": False}, torch.channels_last, False),
        ({"track_running_stats": False}, torch.channels_last, False),
    ],
)
def test_it_gives_torchs_results_and_layout_under_in_place_ops(device, options, layout, in_kernels):
    x, results = torch.randn(3, 8, 5, 4, device=device).contiguous(memory_format=layout).requires_grad_(), []
    with record_launches() as launches:
        for layer in (kind(8, **options, device=device) for kind in (FusedBatchNorm2d, nn.BatchNorm2d)):
            outputs = [layer.train(training)(x).add_(x).relu_() for training in (True, False)]
            grads = torch.autograd.grad(sum(outputs).square().sum(), [x, *layer.parameters()])
            results.append((outputs, grads, layer.state_dict(), outputs[0].stride()))
    torch.testing.assert_close(*results)
    assert bool(launches) == (in_kernels and uses_kernels("norm", device))


def test_it_refuses_what_torch_refuses(device):
    for shape in ([1, 8, 1, 1], [2, 8, 3], [2, 4, 1, 1]):
        with pytest.raises((ValueError, RuntimeError)):
            FusedBatchNorm2d(8, device=device)(torch.zeros(shape, device=device))


def test_it_traces_and_scripts_as_torchs_does():
    with torch.device("meta"):
        assert get_graph_node_names(resnet18(norm_layer=FusedBatchNorm2d)) == get_graph_node_names(resnet18())
    model, x = nn.Sequential(FusedBatchNorm2d(3)), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(model(x), torch.jit.script(model)(x))

"""The pieces of a network that have a fused form, each runnable alone, and a run's plan of which to fuse."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from halfstep.engine.config import OpsConfig
from halfstep.engine.runtime.precision import autocast
from halfstep.models.resnet import Bottleneck, ResNet
from halfstep.ops import FusedBatchNormAct, FusedMaxPool, conv_norm
from halfstep.ops.backend import backend_of
from halfstep.ops.bottleneck import as_fork, stem
from halfstep.ops.conv_norm import Handoff, every_nth_pixel
from halfstep.ops.reference import BatchNormAct, MaxPool
from halfstep.ops.tiles import Tiles

Kind = Literal["stem", "conv1", "conv2", "conv3", "shortcut"]
GROUP_WIDTHS = (4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Shape:
    kind: Kind
    inputs: int
    outputs: int
    size: int  # of the input, in pixels
    stride: int = 1  # for conv1, the shortcut's
    groups: int = 1
    gated: bool = False  # whether conv1's backward also runs the backward of the previous block's ReLU

    def __str__(self) -> str:
        extras = f", stride {self.stride}" * (self.stride > 1) + f", {self.groups} groups" * (self.groups > 1)
        return f"{self.kind} {self.inputs}→{self.outputs} at {self.size} px{extras}"


@dataclass(frozen=True)
class Unit:
    """A convolution with its norm. The stem is its norm and its pool, and its convolution is not run."""

    shape: Shape
    conv: nn.Conv2d
    norm: BatchNormAct

    def copy(self, norm: Callable[..., BatchNormAct] = FusedBatchNormAct) -> "Unit":
        """A copy with its own layers, whose norm is built by `norm`."""
        conv = copy.deepcopy(self.conv)
        twin = norm(self.shape.outputs, relu=self.norm.relu).to(conv.weight.device)
        twin.load_state_dict(self.norm.state_dict())
        return replace(self, conv=conv, norm=twin)

    @property
    def weights(self) -> list[Tensor]:
        return [self.norm.weight, self.norm.bias] + [self.conv.weight] * (self.shape.kind != "stem")

    def random_inputs(self, images: int, dtype: torch.dtype) -> list[Tensor]:
        """The input, and for conv3 the residual."""
        shape = self.shape
        widths = [shape.inputs, shape.outputs] if shape.kind == "conv3" else [shape.inputs]
        size, device = (images, shape.size, shape.size), self.conv.weight.device
        noise = [torch.randn(*size, width, dtype=dtype, device=device).permute(0, 3, 1, 2) for width in widths]
        return noise if shape.kind == "stem" else [each.relu_() for each in noise]

    def gates_of(self, x: Tensor) -> Tensor | None:
        """The bit-packed ReLU mask that a folded block would return with its output `x`."""
        if not self.shape.gated:
            return None
        closed = (x <= 0).permute(0, 2, 3, 1).reshape(-1, x.shape[1] // 8, 8).to(torch.uint8)
        return (closed << torch.arange(8, dtype=torch.uint8, device=x.device)).sum(2, dtype=torch.uint8)

    def fused(self, tiles: Tiles, inputs: Sequence[Tensor], gates: Tensor | None, fork: bool) -> Sequence[Tensor]:
        """The fused outputs. A shortcut gets only the pixels it reads. Without `fork`, conv3 defers ReLU's backward."""
        x, kind = inputs[0], self.shape.kind
        if kind == "stem":
            return as_fork(stem(self.norm, FusedMaxPool(), x, fused=True))[: 1 + fork]
        (layer,) = conv_norm.conv_norms([(self.conv, self.norm, tiles)], x.dtype)
        if kind == "conv1":
            return conv_norm.pointwise(layer, Handoff(x, gates), self.shape.stride)
        if kind == "conv2":
            return [conv_norm.grouped(layer, x)]
        output = conv_norm.folded(layer, *inputs, relu=self.norm.relu)
        return output.fork() if fork and kind == "conv3" else [output.values]

    def by_layers(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same work unfused, as with `ops.conv=reference`, where conv3's norm sums the two branches' gradients."""
        if self.shape.kind == "stem":
            pool = FusedMaxPool() if isinstance(self.norm, FusedBatchNormAct) else MaxPool()
            return pool(self.norm(inputs[0]), fork=True)
        outputs = self.norm(self.conv(inputs[0]), *inputs[1:], fork=True)
        return outputs if self.shape.kind == "conv3" else outputs[:1]

    def work(self, tiles: Tiles | None, inputs: Sequence[Tensor], fork: bool = False) -> Callable[[], Any]:
        """A forward pass, plus backward in training: fused with these tiles, or unfused if `tiles` is None."""
        gates = self.gates_of(inputs[0]) if tiles else None
        if tiles and self.shape.kind == "shortcut":
            inputs = [every_nth_pixel(inputs[0], self.shape.stride)]
        forward = partial(self.fused, tiles, gates=gates, fork=fork) if tiles else self.by_layers
        return forward_and_backward(forward, inputs, self.weights, self.norm.training)


def forward_and_backward(
    forward: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor], training: bool = True
) -> Callable[[], Any]:
    """Work to time, with random incoming gradients. Out of training it is the forward pass alone."""
    leaves, grads = [each.detach().requires_grad_(training) for each in inputs], list[Tensor]()

    def run() -> Any:
        with autocast(leaves[0].device, leaves[0].dtype), torch.set_grad_enabled(training):
            outputs = forward(leaves)
        if not training:
            return outputs
        if not grads:
            grads.extend(torch.randn_like(each, memory_format=torch.channels_last) for each in outputs)
        return torch.autograd.grad(outputs, [*leaves, *weights], grads)

    return run


def units_of(model: ResNet, image_size: int) -> dict[str, Unit]:
    """The units that the kernels support, in network order, under the names that `ResNet.use_kernels` takes."""
    size, width = _shrunk(image_size, 2), model.bn1.num_features
    units = {"bn1": Unit(Shape("stem", width, width, size), model.conv1, model.bn1)}
    size, gated = _shrunk(size, 2), False
    for name, block in model.named_modules():
        if not isinstance(block, Bottleneck):
            continue
        inputs, width, outputs = block.conv1.in_channels, block.conv2.in_channels, block.conv3.out_channels
        stride, groups = block.conv2.stride[0], block.conv2.groups
        if groups > 1 and width / groups in GROUP_WIDTHS and width % 16 == 0:
            units[f"{name}.conv2"] = Unit(Shape("conv2", width, width, size, stride, groups), block.conv2, block.bn2)
        if folds := not any(channels % 16 for channels in (inputs, width, outputs)):
            first = Shape("conv1", inputs, width, size, stride, gated=gated)
            units[f"{name}.conv1"] = Unit(first, block.conv1, block.bn1)
            units[f"{name}.conv3"] = Unit(Shape("conv3", width, outputs, _shrunk(size, stride)), block.conv3, block.bn3)
            if isinstance(block.downsample, nn.Sequential):
                conv, norm = cast(tuple[nn.Conv2d, BatchNormAct], block.downsample)
                units[f"{name}.downsample.0"] = Unit(Shape("shortcut", inputs, outputs, size, stride), conv, norm)
        size, gated = _shrunk(size, stride), folds
    return units


def _shrunk(size: int, stride: int) -> int:
    return -(-size // stride)


@dataclass(frozen=True)
class ConvPlan:
    tiles: dict[int, dict[str, Tiles]]  # for each image size, the fused layers by name
    summary: str
    table: list[dict[str, Any]]  # for each shape: both timings, the choice, and any kernel that was dropped


def conv_mode(ops: OpsConfig, precision: str, device: torch.device) -> str:
    """`fused` or `reference`, or `auto` if timing is to decide."""
    if ops.conv != "auto":
        return ops.conv
    # The fused convolutions include BatchNorm, so they are not for a run that asks for the stock one.
    if backend_of("conv", device) == "portable" or precision == "fp32" or ops.norm != "fused":
        return "reference"
    return "auto" if can_be_timed(device) else "fused"


def can_be_timed(device: torch.device) -> bool:
    """Whether the kernels can be meaningfully timed on this device."""
    return device.type == "cuda" and backend_of("conv", device) == "triton"

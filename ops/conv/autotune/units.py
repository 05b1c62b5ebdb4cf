"""The pieces of a network that have a fused form, each runnable alone."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halfstep.ops.batch_norm import FusedBatchNormAct
from halfstep.ops.conv import conv_norm
from halfstep.ops.conv.bottleneck import Pairs, as_fork, shortcut_stride, stem
from halfstep.ops.conv.conv_norm import BlockOutput, every_nth_pixel
from halfstep.ops.max_pool import FusedMaxPool
from halfstep.ops.reference import BatchNormAct, MaxPool
from halfstep.ops.runtime.precision import autocast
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
    takes_relu_mask: bool = False  # whether conv1's backward also runs the backward of the previous block's ReLU

    def __str__(self) -> str:
        text = f"{self.kind} {self.inputs}→{self.outputs} at {self.size} px"
        if self.stride > 1:
            text += f", stride {self.stride}"
        if self.groups > 1:
            text += f", {self.groups} groups"
        return text


@dataclass(frozen=True)
class Unit:
    """A convolution with its norm. The stem is its norm and its pool, and its convolution is not run."""

    shape: Shape
    conv: nn.Conv2d
    norm: BatchNormAct

    @staticmethod
    @torch.no_grad()
    def random(shape: Shape, training: bool) -> "Unit":
        """New layers on the CPU. A norm's default ones and zeros would hide a kernel's faults."""
        size = 3 if shape.kind == "conv2" else 1
        stride = 1 if shape.kind == "conv1" else shape.stride
        conv = nn.Conv2d(shape.inputs, shape.outputs, size, stride, size // 2, groups=shape.groups, bias=False)
        norm = FusedBatchNormAct(shape.outputs, relu=shape.kind != "shortcut").train(training)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")
        norm.weight.uniform_(0.1, 0.5)
        norm.bias.normal_(0, 0.1)
        conv.weight.data = conv.weight.clone(memory_format=torch.channels_last)
        return Unit(shape, conv, norm)

    def copy(self, norm: Callable[..., BatchNormAct] = FusedBatchNormAct) -> "Unit":
        """A copy with its own layers, whose norm is built by `norm`."""
        conv = copy.deepcopy(self.conv)
        twin = norm(self.shape.outputs, relu=self.norm.relu).to(conv.weight.device)
        twin.load_state_dict(self.norm.state_dict())
        return replace(self, conv=conv, norm=twin)

    @property
    def weights(self) -> list[Tensor]:
        of_norm: list[Tensor] = [self.norm.weight, self.norm.bias]
        return of_norm if self.shape.kind == "stem" else [*of_norm, self.conv.weight]

    def random_inputs(self, images: int, dtype: torch.dtype) -> list[Tensor]:
        """The input, and for conv3 the residual."""
        shape = self.shape
        widths = [shape.inputs, shape.outputs] if shape.kind == "conv3" else [shape.inputs]
        size, device = (images, shape.size, shape.size), self.conv.weight.device
        noise = [torch.randn(*size, width, dtype=dtype, device=device).permute(0, 3, 1, 2) for width in widths]
        return noise if shape.kind == "stem" else [each.relu_() for each in noise]

    def relu_mask_of(self, x: Tensor) -> Tensor | None:
        """The bit-packed ReLU mask that a folded block would return with its output `x`."""
        if not self.shape.takes_relu_mask:
            return None
        closed = (x <= 0).permute(0, 2, 3, 1).reshape(-1, x.shape[1] // 8, 8).to(torch.uint8)
        return (closed << torch.arange(8, dtype=torch.uint8, device=x.device)).sum(2, dtype=torch.uint8)

    def fused(self, tiles: Tiles, inputs: Sequence[Tensor], relu_mask: Tensor | None, fork: bool) -> Sequence[Tensor]:
        """The fused outputs. A shortcut gets only the pixels it reads. Without `fork`, conv3 defers ReLU's backward."""
        x, kind = inputs[0], self.shape.kind
        if kind == "stem":
            outputs = as_fork(stem(self.norm, FusedMaxPool(), x, fused=True))
            return outputs if fork else outputs[:1]
        (layer,) = conv_norm.conv_norms([(self.conv, self.norm, tiles)], x.dtype)
        if kind == "conv1":
            return conv_norm.pointwise(layer, BlockOutput(x, relu_mask), self.shape.stride)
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
        relu_mask = self.relu_mask_of(inputs[0]) if tiles else None
        if tiles and self.shape.kind == "shortcut":
            inputs = [every_nth_pixel(inputs[0], self.shape.stride)]
        forward = partial(self.fused, tiles, relu_mask=relu_mask, fork=fork) if tiles else self.by_layers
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


def shapes_of(pairs: Pairs, size: int, takes_relu_mask: bool) -> dict[str, Shape]:
    """A bottleneck's units that the kernels support, for an input of this size. See Shape for `takes_relu_mask`."""
    conv1, conv2, conv3 = (pairs[name][0] for name in ("conv1", "conv2", "conv3"))
    narrow, inputs = conv1.weight.shape[:2]
    outputs, width = conv3.weight.shape[:2]
    stride, groups = conv2.stride[0], conv2.groups
    is_plain = narrow == width and conv2.dilation == (1, 1)
    shapes = {}
    if is_plain and groups > 1 and width / groups in GROUP_WIDTHS and width % 16 == 0:
        shapes["conv2"] = Shape("conv2", width, width, size, stride, groups)
    if not any(channels % 16 for channels in (inputs, narrow, width, outputs)):
        step = shortcut_stride(pairs)
        shapes["conv1"] = Shape("conv1", inputs, narrow, size, step, takes_relu_mask=takes_relu_mask)
        shapes["conv3"] = Shape("conv3", width, outputs, shrunk(size, stride))
        if "downsample.0" in pairs:  # if its stride is not the block's, a pool comes first
            shapes["downsample.0"] = Shape("shortcut", inputs, outputs, shrunk(size, stride // step), step)
    return shapes


def shrunk(size: int, stride: int) -> int:
    return -(-size // stride)

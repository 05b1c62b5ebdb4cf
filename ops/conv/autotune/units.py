"""The pieces of a network that have a fused form, each runnable alone."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.batch_norm import FusedBatchNormAct
from halfstep.ops.conv import conv_norm
from halfstep.ops.conv.bottleneck import Pairs, as_fork, shortcut_stride
from halfstep.ops.conv.conv_norm import BlockOutput, ConvNorm, every_nth_pixel
from halfstep.ops.conv.fold import OpenBlock, folded, junction, normalize_for_fold
from halfstep.ops.conv.stem import first_convolution, norm_relu_pool
from halfstep.ops.max_pool import FusedMaxPool
from halfstep.ops.reference import BatchNormAct, MaxPool
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.tiles import WIDEST_JUNCTION, Tiling

Kind = Literal["first", "stem", "conv1", "conv2", "conv3", "shortcut", "junction"]
GROUP_WIDTHS = (4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Shape:
    kind: Kind
    inputs: int
    outputs: int
    size: int  # of the input, in pixels
    stride: int = 1  # for conv1 and a junction, the shortcut's
    groups: int = 1
    takes_relu_mask: bool = False  # whether conv1's backward also runs the backward of the previous block's ReLU
    previous: int = 0  # the inputs of the conv3 that a junction runs before its conv1

    def __str__(self) -> str:
        before = f"{self.previous}→" if self.previous else ""
        text = f"{self.kind} {before}{self.inputs}→{self.outputs} at {self.size} px"
        if self.stride > 1:
            text += f", stride {self.stride}"
        if self.groups > 1:
            text += f", {self.groups} groups"
        return text


@dataclass(frozen=True)
class Unit:
    """A convolution with its norm. `first` is the network's first, and `stem` its norm and pool without it."""

    shape: Shape
    conv: nn.Conv2d
    norm: BatchNormAct
    previous: "Unit | None" = None  # in a junction, the conv3 before this conv1. The inputs are then that one's
    norm_before: BatchNormAct | None = None  # timed with conv3, which takes over part of its backward

    @staticmethod
    @torch.no_grad()
    def random(shape: Shape, training: bool) -> "Unit":
        """New layers on the CPU."""
        size = {"first": 7, "conv2": 3}.get(shape.kind, 1)
        stride = 1 if shape.kind in ("conv1", "junction") else shape.stride
        conv = nn.Conv2d(shape.inputs, shape.outputs, size, stride, size // 2, groups=shape.groups, bias=False)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")
        conv.weight.data = conv.weight.clone(memory_format=torch.channels_last)
        unit = Unit(shape, conv, random_norm(shape.outputs, relu=shape.kind != "shortcut").train(training))
        if shape.kind == "junction":
            return replace(
                unit, previous=Unit.random(Shape("conv3", shape.previous, shape.inputs, shape.size), training)
            )
        return replace(unit, norm_before=random_norm(shape.inputs)) if shape.kind == "conv3" and training else unit

    def copy(self, norm: Callable[..., BatchNormAct] = FusedBatchNormAct) -> "Unit":
        """A copy with its own layers, whose norms are built by `norm`."""

        def twin_of(layer: BatchNormAct) -> BatchNormAct:
            twin = norm(layer.num_features, relu=layer.relu).to(self.conv.weight.device)
            twin.load_state_dict(layer.state_dict())
            return twin

        previous = self.previous.copy(norm) if self.previous else None
        norm_before = twin_of(self.norm_before) if self.norm_before else None
        conv = copy.deepcopy(self.conv).requires_grad_()
        conv.zero_grad()
        return Unit(self.shape, conv, twin_of(self.norm), previous, norm_before)

    @property
    def layers(self) -> nn.ModuleList:
        """All that it runs."""
        own = [self.norm] if self.shape.kind == "stem" else [self.norm, self.conv]
        before = [self.norm_before] if self.norm_before else []
        return nn.ModuleList([*own, *before, *(self.previous.layers if self.previous else [])])

    @property
    def weights(self) -> list[Tensor]:
        """Those of its own norm and convolution."""
        of_norm: list[Tensor] = [self.norm.weight, self.norm.bias]
        return of_norm if self.shape.kind == "stem" else [*of_norm, self.conv.weight]

    def random_inputs(self, images: int, dtype: torch.dtype) -> list[Tensor]:
        """The input, and for conv3 the residual."""
        if self.previous:
            return self.previous.random_inputs(images, dtype)
        shape = self.shape
        widths = [shape.inputs, shape.outputs] if shape.kind == "conv3" else [shape.inputs]
        size, device = (images, shape.size, shape.size), self.norm.weight.device
        noise = [torch.randn(*size, width, dtype=dtype, device=device).permute(0, 3, 1, 2) for width in widths]
        return noise if shape.kind in ("first", "stem") else [each.relu_() for each in noise]

    def relu_mask_of(self, x: Tensor) -> Tensor | None:
        """The ReLU mask that a folded block would return with its output `x`, as kernels/relu_mask.py lays it out."""
        if not self.shape.takes_relu_mask:
            return None
        closed = (x <= 0).permute(0, 2, 3, 1).flatten(0, 2).to(torch.uint8)
        blocks = F.pad(closed, (0, 0, 0, -len(closed) % 64)).unflatten(0, (-1, 8, 8))
        bits = blocks << torch.arange(8, dtype=torch.uint8, device=x.device)[:, None, None]
        return bits.sum(1, dtype=torch.uint8).flatten(0, 1)

    def fused(self, tiling: Tiling, inputs: Sequence[Any], relu_mask: Tensor | None, fork: bool) -> Sequence[Tensor]:
        """The fused outputs. A shortcut gets only the pixels it reads. Without `fork`, conv3 defers ReLU's backward."""
        x, kind = inputs[0], self.shape.kind
        if kind == "first":
            return [self.norm(first_convolution(self.conv, x))]
        if kind == "stem":
            outputs = as_fork(norm_relu_pool(self.norm, FusedMaxPool(), x, fused=True))
            return outputs if fork else outputs[:1]
        dtype = inputs[1].dtype if len(inputs) > 1 else x.dtype
        layer = self._with_rounded_weight(tiling, dtype)
        if self.previous:
            residual, drop_path = inputs[1], inputs[2] if len(inputs) > 2 else None
            block = OpenBlock(residual, self.previous._with_rounded_weight(tiling, dtype), x, drop_path)
            return junction(block, layer, self.shape.stride, tiling)
        if kind == "conv1":
            return conv_norm.pointwise(layer, BlockOutput(x, relu_mask), self.shape.stride)
        if kind == "conv2":
            return [conv_norm.grouped(layer, x)]
        output = folded(layer, *inputs, relu=self.norm.relu)
        return output.fork() if fork and kind == "conv3" else [output.values]

    def _with_rounded_weight(self, tiling: Tiling, dtype: torch.dtype) -> ConvNorm:
        (weight,) = conv_norm.rounded_weights([self.conv], dtype)
        return ConvNorm.of(self.conv, self.norm, weight, tiling)

    def by_layers(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same work unfused, as with `ops.conv=reference`, where conv3's norm sums the two branches' gradients."""
        if self.shape.kind == "stem":
            pool = FusedMaxPool() if isinstance(self.norm, FusedBatchNormAct) else MaxPool()
            return pool(self.norm(inputs[0]), fork=True)
        if self.previous:
            branch, shortcut = self.previous.by_layers(inputs)
            return self.norm(self.conv(branch)), shortcut
        outputs = self.norm(self.conv(inputs[0]), *inputs[1:], fork=True)
        return outputs if self.shape.kind == "conv3" else outputs[:1]

    def work(self, tiling: Tiling | None, inputs: Sequence[Tensor], fork: bool = False) -> Callable[[], Any]:
        """A forward pass, plus backward in training: fused with these tiles, or unfused if `tiling` is None."""
        relu_mask = self.relu_mask_of(inputs[0]) if tiling else None
        if tiling and self.shape.kind == "shortcut":
            inputs = [every_nth_pixel(inputs[0], self.shape.stride)]
        before = (self.previous or self).norm_before

        def forward(leaves: Sequence[Any]) -> Sequence[Tensor]:
            x, *rest = leaves
            if before:
                x = normalize_for_fold(before, x) if tiling and self.norm.training else before(x)
            return self.fused(tiling, [x, *rest], relu_mask, fork) if tiling else self.by_layers([x, *rest])

        constant = self.shape.kind == "first"  # images need no gradient
        return forward_and_backward(forward, inputs, [*self.layers.parameters()], self.norm.training, constant)


@torch.no_grad()
def random_norm(channels: int, relu: bool = True) -> FusedBatchNormAct:
    """A norm's default ones and zeros would hide a kernel's faults."""
    norm = FusedBatchNormAct(channels, relu=relu)
    norm.weight.uniform_(0.1, 0.5)
    norm.bias.normal_(0, 0.1)
    return norm


def forward_and_backward(
    forward: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    training: bool = True,
    constant_inputs: bool = False,
) -> Callable[[], Any]:
    """Work to time, with random incoming gradients. Out of training it is the forward pass alone."""
    leaves, grads = [each.detach().requires_grad_(training and not constant_inputs) for each in inputs], list[Tensor]()

    def run() -> Any:
        with autocast(leaves[0].device, leaves[0].dtype), torch.set_grad_enabled(training):
            outputs = forward(leaves)
        if not training:
            return outputs
        if not grads:
            grads.extend(torch.randn_like(each, memory_format=torch.channels_last) for each in outputs)
        return torch.autograd.grad(outputs, weights if constant_inputs else [*leaves, *weights], grads)

    return run


def shapes_of(pairs: Pairs, size: int, previous: int) -> dict[str, Shape]:
    """A bottleneck's units that the kernels support, for an input of this size.

    `previous` is the number of inputs of the conv3 of the block before, or 0 if that cannot be folded.
    """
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
        shapes["conv1"] = Shape("conv1", inputs, narrow, size, step, takes_relu_mask=previous > 0)
        if previous and max(previous, narrow) <= WIDEST_JUNCTION:
            shapes["junction"] = Shape("junction", inputs, narrow, size, step, previous=previous)
        shapes["conv3"] = Shape("conv3", width, outputs, shrunk(size, stride))
        if "downsample.0" in pairs:  # if its stride is not the block's, a pool comes first
            shapes["downsample.0"] = Shape("shortcut", inputs, outputs, shrunk(size, stride // step), step)
    return shapes


def shrunk(size: int, stride: int) -> int:
    return -(-size // stride)

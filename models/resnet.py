"""ResNet v1.5 and ResNeXt. Each norm layer also does the add and the ReLU that follow it, so it can fuse them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.initialisation import INITIALISATIONS
from halfstep.ops.conv.bottleneck import BlockInput, Fork, as_fork, bottleneck, cast_together, is_hooked
from halfstep.ops.conv.stem import first_convolution, norm_relu_pool
from halfstep.ops.reference import BatchNormAct, MaxPool
from halfstep.ops.tiles import Tiling

NormLayer = Callable[..., BatchNormAct]


@dataclass(frozen=True)
class Architecture:
    depths: tuple[int, int, int, int]
    bottleneck: bool = True
    groups: int = 1
    group_width: int = 64  # channels per group in the first stage
    stem_width: int = 64
    small_stem: bool = False  # 3×3 with a stride of 1 and no pool, for images of about 32 px
    padded_shortcuts: bool = False  # they have no weights


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet20": Architecture((3, 3, 3, 0), bottleneck=False, stem_width=16, small_stem=True, padded_shortcuts=True),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3)),
    "resnet101": Architecture((3, 4, 23, 3)),
    "resnet152": Architecture((3, 8, 36, 3)),
    "resnext50_32x4d": Architecture((3, 4, 6, 3), groups=32, group_width=4),
    "resnext101_32x4d": Architecture((3, 4, 23, 3), groups=32, group_width=4),
    "resnext101_32x8d": Architecture((3, 4, 23, 3), groups=32, group_width=8),
    "resnext101_64x4d": Architecture((3, 4, 23, 3), groups=64, group_width=4),
    "wide_resnet50_2": Architecture((3, 4, 6, 3), group_width=128),
    "wide_resnet101_2": Architecture((3, 4, 23, 3), group_width=128),
}
SMALL_STEM = "_small_stem"  # may follow any of those names


def is_ours(name: str) -> bool:
    return name.removesuffix(SMALL_STEM) in ARCHITECTURES


def architecture_named(name: str) -> Architecture:
    architecture = ARCHITECTURES[name.removesuffix(SMALL_STEM)]
    return replace(architecture, small_stem=True) if name.endswith(SMALL_STEM) else architecture


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int, norm: NormLayer) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), norm(outputs, relu=False))


class PaddedShortcut(nn.Module):
    """Takes every other pixel, and doubles the channels with zeros: option A of He et al. (2016)."""

    def forward(self, x: Tensor) -> Tensor:
        zeros = x.shape[1] // 2
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, zeros, zeros))


class Stem(nn.Conv2d):
    """The first convolution. Its weight has three input channels, and is padded to match a padded input."""

    def __init__(self, outputs: int, size: int = 7, stride: int = 2) -> None:
        super().__init__(3, outputs, size, stride, padding=size // 2, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        weight = self.weight if images.shape[1] == 3 else F.pad(self.weight, (0, 0, 0, 0, 0, 1))
        return F.conv2d(images, weight, None, self.stride, self.padding)


class Block(nn.Module):
    drop_path: Tensor | None = None  # inside `ResNet.dropping_paths`, the branch's factor for each image

    def join(self, norm: BatchNormAct, branch: Tensor, shortcut: Tensor) -> Fork:
        """The last norm, which adds the shortcut."""
        if self.training and not norm.training and self.drop_path is not None:  # a frozen norm's call would ignore it
            return norm.compute(branch, shortcut, self.drop_path)
        return norm(branch, shortcut, self.drop_path, fork=True)


class BasicBlock(Block):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: NormLayer, padded_shortcut: bool = False) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), norm(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), norm(outputs)
        is_padded = padded_shortcut and stride > 1
        self.downsample = PaddedShortcut() if is_padded else _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Fork) -> Fork:
        branch = self.bn1(self.conv1(x[0]))
        return self.join(self.bn2, self.conv2(branch), self.downsample(x[1]))


class Bottleneck(Block):
    tiles: Mapping[str, Tiling] = {}  # for the convolutions that run as fused ops

    def __init__(self, inputs: int, width: int, outputs: int, stride: int, groups: int, norm: NormLayer) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 1), norm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, groups), norm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Fork) -> Fork:
        return as_fork(bottleneck(self, x)) if self.tiles else self.by_layers(x)

    def by_layers(self, x: Fork) -> Fork:
        branch = self.bn1(self.conv1(x[0]))
        branch = self.bn2(self.conv2(branch))
        return self.join(self.bn3, self.conv3(branch), self.downsample(x[1]))


def _is_plain_bottleneck(block: nn.Module) -> bool:
    return type(block) is Bottleneck and not is_hooked(block)


class GlobalAvgPool(nn.AdaptiveAvgPool2d):
    """Average pooling with a channels-last gradient. torch's is not, which costs the last block a transpose."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None] if x.requires_grad else super().forward(x)


class ResNet(nn.Module):
    tiles: Mapping[str, Tiling] = {}
    midpoint: Callable[[Any], Any] | None = None  # a hook that maps layer2's output to layer3's input

    def __init__(
        self,
        architecture: Architecture,
        num_classes: int,
        norm: NormLayer = BatchNormAct,
        pool: type[MaxPool] = MaxPool,
        init: str = "torchvision",
    ) -> None:
        super().__init__()
        if init not in INITIALISATIONS:
            raise ValueError(f"unknown initialisation {init!r}: choose from {', '.join(INITIALISATIONS)}")
        channels = architecture.stem_width
        self.conv1 = Stem(channels, size=3, stride=1) if architecture.small_stem else Stem(channels)
        self.bn1 = norm(channels)
        self.maxpool = None if architecture.small_stem else pool()
        self.layer1, channels = _stage(architecture, 0, channels, norm)
        self.layer2, channels = _stage(architecture, 1, channels, norm)
        self.layer3, channels = _stage(architecture, 2, channels, norm)
        self.layer4, channels = _stage(architecture, 3, channels, norm)
        self.avgpool = GlobalAvgPool(1)
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            INITIALISATIONS[init](module)

    def forward(self, images: Tensor) -> Tensor:
        """From images (N, 3, H, W), or (N, 4, H, W) if padded for the tensor cores, to logits (N, classes)."""
        x: Any = first_convolution(self.conv1, images) if "conv1" in self.tiles else self.conv1(images)
        if self.maxpool is None:
            x = self.bn1(x, fork=True)
        elif self.tiles:
            x = norm_relu_pool(self.bn1, self.maxpool, x, fused="bn1" in self.tiles)
        else:
            x = self.maxpool(self.bn1(x), fork=True)
        stages = (self.layer1, self.layer2, self.layer3, self.layer4)
        # A module that is called might change the type of the activations, so then each block casts for itself.
        is_inlined = all(self._inlines(stage) and all(map(_is_plain_bottleneck, stage)) for stage in stages)
        rounded = cast_together(chain(*stages), x[0]) if is_inlined else None
        for stage in stages[:2]:
            x = self._run(stage, x, rounded)
        if self.midpoint:
            x = self.midpoint(x)
        for stage in stages[2:]:
            x = self._run(stage, x, rounded)
        return self.fc(self.avgpool(as_fork(x)[0]).flatten(1))

    def _inlines(self, stage: nn.Module) -> bool:
        return bool(self.tiles) and type(stage) is nn.Sequential and not is_hooked(stage)

    def _run(self, stage: nn.Sequential, x: BlockInput, rounded: Mapping[nn.Conv2d, Tensor] | None) -> BlockInput:
        """Fused blocks pass their outputs on directly. A module with a hook is called normally, on plain tensors."""
        if not self._inlines(stage):
            return stage(as_fork(x))
        for block in stage:
            x = bottleneck(block, x, rounded) if _is_plain_bottleneck(block) else block(as_fork(x))
        return x

    def use_kernels(self, tiles: Mapping[str, Tiling]) -> None:
        """Runs these layers as fused ops: `conv1` and `bn1` in the stem, and such as `layer1.0.conv3`."""
        self.tiles = dict(tiles)
        for prefix, block in self.named_modules():
            if isinstance(block, Bottleneck):
                own = (name for name in tiles if name.startswith(f"{prefix}."))
                block.tiles = {name.removeprefix(f"{prefix}."): tiles[name] for name in own}

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    @contextmanager
    def dropping_paths(self, factors: Tensor) -> Iterator[None]:
        """Applies drop path to the training passes inside.

        Args:
            factors: fp32 (blocks - 1, images) on the model's device, by which each block after the first multiplies its
                branch. 0 drops the branch.
        """
        blocks = self.blocks()[1:]
        try:
            for block, row in zip(blocks, factors, strict=True):
                block.drop_path = row
            yield
        finally:
            for block in blocks:
                block.drop_path = None


def last_norms(model: nn.Module) -> dict[str, Any]:
    """The norm layers that end a residual branch, by name, in our ResNets and in timm's."""
    found = {}
    for name, block in model.named_modules():
        last = "bn3" if hasattr(block, "bn3") else "bn2"
        if hasattr(block, "downsample") and isinstance(getattr(block, last, None), nn.BatchNorm2d):
            found[f"{name}.{last}"] = getattr(block, last)
    return found


def zero_residuals(model: nn.Module) -> None:
    """Starts each block as the identity, which lets early training take larger steps."""
    for norm in last_norms(model).values():
        nn.init.zeros_(norm.weight)


def _stage(architecture: Architecture, level: int, inputs: int, norm: NormLayer) -> tuple[nn.Sequential, int]:
    """The blocks of one resolution, and the channels that they put out."""
    outputs = (architecture.stem_width * (4 if architecture.bottleneck else 1)) << level
    width = (architecture.groups * architecture.group_width) << level
    blocks = nn.Sequential()
    for position in range(architecture.depths[level]):
        stride = 2 if level > 0 and position == 0 else 1
        if architecture.bottleneck:
            blocks.append(Bottleneck(inputs, width, outputs, stride, architecture.groups, norm))
        else:
            blocks.append(BasicBlock(inputs, outputs, stride, norm, architecture.padded_shortcuts))
        inputs = outputs
    return blocks, inputs


def build_model(
    name: str,
    num_classes: int,
    *,
    norm: NormLayer = BatchNormAct,
    pool: type[MaxPool] = MaxPool,
    zero_init_residual: bool = False,
    init: str = "torchvision",
) -> ResNet:
    """A channels-last ResNet with random weights.

    Args:
        name: A key of ARCHITECTURES. With `_small_stem` after it, the stem is 3×3 and has no pool.
        num_classes: The classifier's outputs.
        norm: Builds each norm layer from its channels and `relu=`, as `ops.FusedBatchNormAct` does.
        pool: The stem's pool, such as `ops.FusedMaxPool`.
        zero_init_residual: Whether each block starts as the identity.
        init: A key of INITIALISATIONS.
    """
    model = ResNet(architecture_named(name), num_classes, norm, pool, init)
    if zero_init_residual:
        zero_residuals(model)
    return model.to(memory_format=torch.channels_last)

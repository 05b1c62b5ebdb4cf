"""ResNet v1.5 and ResNeXt. Each norm layer also does the add and the ReLU that follow it, so it can fuse them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ops.reference import BatchNormAct, MaxPool

NormLayer = Callable[..., BatchNormAct]
# A block's input, once for its branch and once for its shortcut. The layer that made it adds their gradients.
Fork = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Architecture:
    depths: tuple[int, int, int, int]
    bottleneck: bool = True
    groups: int = 1
    group_width: int = 64  # channels a group in the first stage
    stem_width: int = 64


ARCHITECTURES = {
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3)),
    "resnet101": Architecture((3, 4, 23, 3)),
    "resnet152": Architecture((3, 8, 36, 3)),
    "resnext50_32x4d": Architecture((3, 4, 6, 3), groups=32, group_width=4),
    "resnext101_32x4d": Architecture((3, 4, 23, 3), groups=32, group_width=4),
    "resnext101_32x8d": Architecture((3, 4, 23, 3), groups=32, group_width=8),
    "resnext101_64x4d": Architecture((3, 4, 23, 3), groups=64, group_width=4),
}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int, norm: NormLayer) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), norm(outputs, relu=False))


class Stem(nn.Conv2d):
    """The first convolution. Its weight has three input channels, and is padded to match a padded input."""

    def __init__(self, outputs: int) -> None:
        super().__init__(3, outputs, 7, stride=2, padding=3, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        weight = self.weight if images.shape[1] == 3 else F.pad(self.weight, (0, 0, 0, 0, 0, 1))
        return F.conv2d(images, weight, None, self.stride, self.padding)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: NormLayer) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), norm(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Fork) -> Fork:
        branch = self.bn1(self.conv1(x[0]))
        return self.bn2(self.conv2(branch), self.downsample(x[1]), fork=True)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int, groups: int, norm: NormLayer) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 1), norm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, groups), norm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Fork) -> Fork:
        branch = self.bn1(self.conv1(x[0]))
        branch = self.bn2(self.conv2(branch))
        return self.bn3(self.conv3(branch), self.downsample(x[1]), fork=True)


class ResNet(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        num_classes: int,
        norm: NormLayer = BatchNormAct,
        pool: type[MaxPool] = MaxPool,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = Stem(architecture.stem_width), norm(architecture.stem_width)
        self.maxpool = pool()
        self.layer1, channels = _stage(architecture, 0, architecture.stem_width, norm)
        self.layer2, channels = _stage(architecture, 1, channels, norm)
        self.layer3, channels = _stage(architecture, 2, channels, norm)
        self.layer4, channels = _stage(architecture, 3, channels, norm)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        """`images` have three channels, or a fourth of padding for the tensor cores."""
        x = self.maxpool(self.bn1(self.conv1(images)), fork=True)
        x, _ = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))

    def zero_residuals(self) -> None:
        """Starts each block as the identity, which lets early training take larger steps."""
        for block in self.modules():
            if isinstance(block, BasicBlock | Bottleneck):
                nn.init.zeros_((block.bn3 if isinstance(block, Bottleneck) else block.bn2).weight)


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
            blocks.append(BasicBlock(inputs, outputs, stride, norm))
        inputs = outputs
    return blocks, outputs


def build_model(
    name: str,
    num_classes: int,
    *,
    norm: NormLayer = BatchNormAct,
    pool: type[MaxPool] = MaxPool,
    zero_init_residual: bool = False,
) -> ResNet:
    model = ResNet(ARCHITECTURES[name], num_classes, norm, pool)
    if zero_init_residual:
        model.zero_residuals()
    return model.to(memory_format=torch.channels_last)

"""The pieces of our ResNet that have a fused form, and a run's plan of which to fuse."""

from dataclasses import dataclass
from typing import Any

import torch

from halfstep.engine.config import OpsConfig
from halfstep.models.resnet import Bottleneck, ResNet
from halfstep.ops.conv.autotune.trials import can_be_timed
from halfstep.ops.conv.autotune.units import Shape, Unit, shapes_of, shrunk
from halfstep.ops.conv.bottleneck import pairs_of
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.tiles import Tiling


def units_of(model: ResNet, image_size: int) -> dict[str, Unit]:
    """The units that the kernels support, in network order, under the names that `ResNet.use_kernels` takes."""
    units, size, previous = {}, image_size, None
    if model.maxpool is not None:  # the stem's kernels are for the 7×7 convolution and the pool
        width, halved = model.bn1.num_features, shrunk(image_size, 2)
        units["conv1"] = Unit(Shape("first", 4, width, image_size, 2), model.conv1, model.bn1)
        units["bn1"] = Unit(Shape("stem", width, width, halved), model.conv1, model.bn1)
        size = shrunk(halved, 2)
    for prefix, block in model.named_modules():
        if isinstance(block, Bottleneck):
            pairs = pairs_of(block)
            for name, shape in shapes_of(pairs, size, previous.shape.inputs if previous else 0).items():
                is_junction = name == "junction"
                conv, norm = pairs["conv1" if is_junction else name]
                units[f"{prefix}.{name}"] = Unit(shape, conv, norm, previous if is_junction else None)
            size, previous = shrunk(size, block.conv2.stride[0]), units.get(f"{prefix}.conv3")
    return units


@dataclass(frozen=True)
class ConvPlan:
    tiles: dict[int, dict[str, Tiling]]  # for each image size, the fused layers by name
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

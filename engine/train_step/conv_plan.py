"""Which convolutions of a run are fused."""

from dataclasses import dataclass
from typing import Any

import torch

from halfstep.engine.config import OpsConfig
from halfstep.ops.backend import backend_of
from halfstep.ops.tiles import Tiles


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
    return "auto" if has_clock(device) else "fused"


def has_clock(device: torch.device) -> bool:
    """Whether timing the kernels on this device says how fast they are."""
    return device.type == "cuda" and backend_of("conv", device) == "triton"

"""What `ops.conv` comes to in a run."""

from dataclasses import dataclass
from typing import Any

import torch

from halfstep.engine.config import Config
from halfstep.ops.backend import backend_of
from halfstep.ops.tiles import Tiles


@dataclass(frozen=True)
class ConvPlan:
    tiles: dict[int, dict[str, Tiles]]  # for each image size, the fused layers by name
    summary: str
    table: list[dict[str, Any]]  # for each shape: both timings, the choice, and any kernel that was dropped


def conv_mode(config: Config, device: torch.device) -> str:
    """`fused` or `reference`, or `auto` if that is left to the clock."""
    if config.ops.conv != "auto":
        return config.ops.conv
    backend = backend_of("conv", device)
    # The fused convolutions take BatchNorm with them, which is not for a run that asks for the stock one.
    if backend == "portable" or config.precision.name == "fp32" or config.ops.norm != "fused":
        return "reference"
    if not has_clock(device):
        return "fused"
    return "reference" if config.deterministic else "auto"


def has_clock(device: torch.device) -> bool:
    """Whether timing the kernels on this device says how fast they are."""
    return device.type == "cuda" and backend_of("conv", device) == "triton"

"""The tile sizes of the convolution kernels, and which of them a device has room for."""

import functools
from typing import NamedTuple

import torch

from halfstep.ops.runtime.backend import backend_of


class Tiles(NamedTuple):
    """A program computes `rows` × `columns` of a matrix product, `depth` terms at a time, `stages` loads ahead."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}×{self.depth}"


# Each with the most shared memory that any kernel needs for it. The first that fits a card is its default.
CANDIDATES = {
    Tiles(128, 128, 64, 8, 3): 112 * 1024,
    Tiles(128, 64, 64, 8, 3): 96 * 1024,
    Tiles(128, 64, 32, 8, 2): 64 * 1024,
}
INTERPRETED = Tiles(1024, 512, 512, 4, 1)  # the interpreter's time depends mostly on the number of tiles

_H100_MULTIPROCESSORS, _H100_SHARED_BYTES = 132, 232_448  # assumed for CPU and meta devices


def tiles_within(shared_bytes: int) -> list[Tiles]:
    """A card that is too small for any gets the last, and a kernel that does not fit it then fails to build."""
    return [tiles for tiles, needed in CANDIDATES.items() if needed <= shared_bytes] or [*CANDIDATES][-1:]


def tiles_for(device: torch.device) -> list[Tiles]:
    """Those that fit the device, with its default first."""
    backend = backend_of("conv", device)
    if backend == "triton-interpreter":
        return [INTERPRETED]
    if backend == "portable" or device.type != "cuda":
        return tiles_within(_H100_SHARED_BYTES)
    properties = torch.cuda.get_device_properties(device)
    # Only NVIDIA's cards have a larger limit that a kernel can opt in to.
    return tiles_within(getattr(properties, "shared_memory_per_block_optin", properties.shared_memory_per_block))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _H100_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count

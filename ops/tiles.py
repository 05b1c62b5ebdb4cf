"""The tile sizes of the convolution kernels, and which of them a device has room for."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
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
    registers: int = 255  # a thread's. With 128, a multiprocessor has room for two programs of eight warps
    tma: bool = False  # whether tiles move by the tensor memory accelerator of sm_90 and later
    persistent: bool = False  # whether a program keeps its strip of a shallow weight, and takes many tiles in turn

    def __str__(self) -> str:
        traits = {"capped": self.registers < 255, "TMA": self.tma, "persistent": self.persistent}
        return " ".join([f"{self.rows}×{self.columns}×{self.depth}", *(name for name, has in traits.items() if has)])


class TilesByKernel(NamedTuple):
    forward: Tiles
    statistics: Tiles  # a folded convolution's pass over its input
    weight_gradient: Tiles
    input_gradient: Tiles

    def __str__(self) -> str:
        return ", ".join(f"{kernel.replace('_', ' ')} {tiles}" for kernel, tiles in self._asdict().items())


Tiling = Tiles | TilesByKernel  # of one layer


def by_kernel(tiling: Tiling) -> TilesByKernel:
    return tiling if isinstance(tiling, TilesByKernel) else TilesByKernel(tiling, tiling, tiling, tiling)


# Each with the shared memory that a card needs for it. A card tries the first three that fit, and the first is its
# default. Only timing chooses the ones with TMA, which may spill a few registers.
CANDIDATES = {
    Tiles(128, 128, 64, 8, 3): 112 * 1024,
    Tiles(128, 128, 64, 8, 3, registers=128, tma=True): 227 * 1024,
    Tiles(256, 128, 64, 8, 3, tma=True, persistent=True): 227 * 1024,
    Tiles(128, 64, 64, 8, 3): 96 * 1024,
    Tiles(128, 64, 32, 8, 2): 64 * 1024,
}
INTERPRETED = Tiles(1024, 512, 512, 4, 1)  # the interpreter's time depends mostly on the number of tiles
WIDEST_JUNCTION = 128  # the narrow channels that a tile of kernels/junction.py holds

least_span = 1  # in tiles. It is no context variable, since backward runs in another thread

_H100_MULTIPROCESSORS, _H100_SHARED_BYTES = 132, 232_448  # assumed for CPU and meta devices


def tiles_within(shared_bytes: int) -> list[Tiles]:
    """A card that is too small for any gets the last, and a kernel that does not fit it then fails to build."""
    return [tiles for tiles, needed in CANDIDATES.items() if needed <= shared_bytes][:3] or [*CANDIDATES][-1:]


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


@contextmanager
def spans_of_at_least(count: int) -> Iterator[None]:
    """Inside, a program that can take several tiles takes that many, even if the tensor is too small to need it."""
    global least_span
    before, least_span = least_span, count
    try:
        yield
    finally:
        least_span = before


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _H100_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count

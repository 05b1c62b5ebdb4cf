"""Autotunes one unit: each tile size is checked against fp64, then timed for each kernel, against the plain layers."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from halfstep.ops.conv.autotune.check import three_ways
from halfstep.ops.conv.autotune.units import Unit
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.capture import Recorder, seconds_for
from halfstep.ops.runtime.compare import compare
from halfstep.ops.runtime.launch import KernelBuildError, Launch, record_launches
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.tiles import Tiles, TilesByKernel, Tiling, by_kernel, tiles_for

WARMUP_CALLS, REPLAYS, ROUNDS = 2, 5, 3
CHECKED_IMAGES = 32


@dataclass
class Trial:
    """Times are in seconds."""

    by_layers: float
    fused: float | None = None  # with the fastest tiles, if any gave correct results
    tiles: Tiling | None = None
    relu_backward: float = 0.0  # conv3's extra time when no folded block follows to run this
    dropped: dict[str, str] = field(default_factory=dict)  # rejected tile sizes, with the reasons
    is_final: bool = True  # False, and so not cached, if a kernel failed to build: that may be fixed by the next run

    def __post_init__(self) -> None:
        if isinstance(self.tiles, list):  # from a cache
            is_nested = isinstance(self.tiles[0], list)
            self.tiles = TilesByKernel(*(Tiles(*each) for each in self.tiles)) if is_nested else Tiles(*self.tiles)


def can_be_timed(device: torch.device) -> bool:
    """Whether the kernels can be meaningfully timed on this device."""
    return device.type == "cuda" and backend_of("conv", device) == "triton"


def launches_of(units: list[Unit], candidates: list[Tiles], images: int, dtype: torch.dtype) -> list[Launch]:
    with record_launches() as launches:
        for unit in (each.copy() for each in units):
            unit.layers.to("meta")
            inputs = unit.random_inputs(images, dtype)
            modes = (True,) if unit.shape.kind == "junction" else (True, False)
            for training, tiles in itertools.product(modes, (None, *candidates)):
                unit.layers.train(training)
                unit.work(tiles, inputs, fork=True)()
    return launches


def try_unit(unit: Unit, images: int, dtype: torch.dtype, recorder: Recorder) -> Trial:
    """Times forward and backward if the unit's norm is in training mode, and forward alone otherwise."""
    device, inputs = unit.norm.weight.device, unit.random_inputs(images, dtype)
    trial = Trial(clock(unit, None, inputs, recorder))
    kernels, times = _tiled_kernels(unit), {}
    for tiles in tiles_for(device) if kernels else tiles_for(device)[:1]:
        try:
            if fault := _fault_of(unit, tiles, [each[:CHECKED_IMAGES] for each in inputs]):
                trial.dropped[str(tiles)] = fault
                continue
            times[tiles] = clock(unit, tiles, inputs, recorder)
        except KernelBuildError as error:
            trial.dropped[str(tiles)], trial.is_final = str(error), False
    if not times:
        return trial
    # From the size that is fastest for all kernels together, each in turn tries the others.
    best = min(times, key=times.__getitem__)
    trial.fused, trial.tiles = times[best], best
    for kernel, tiles in itertools.product(kernels if len(kernels) > 1 else (), times):
        if tiles != best:
            mixed = by_kernel(trial.tiles)._replace(**{kernel: tiles})
            seconds = clock(unit, mixed, inputs, recorder)
            if seconds < trial.fused:
                trial.fused, trial.tiles = seconds, mixed
    if unit.shape.kind == "conv3" and unit.norm.training:
        trial.relu_backward = max(0.0, clock(unit, trial.tiles, inputs, recorder, fork=True) - trial.fused)
    return trial


def _tiled_kernels(unit: Unit) -> tuple[str, ...]:
    """The fields of TilesByKernel that the unit reads."""
    if unit.shape.kind in ("first", "stem"):
        return ()
    if not unit.norm.training:
        return ("forward",)
    is_folded = unit.shape.kind not in ("conv1", "conv2")
    return tuple(kernel for kernel in TilesByKernel._fields if is_folded or kernel != "statistics")


def _fault_of(unit: Unit, tiles: Tiles, inputs: list[torch.Tensor]) -> str | None:
    inputs = [inputs[0].clone(), *inputs[1:]]
    inputs[0][:, 0] += 8  # a channel with a large mean takes a loop of its own in a folded convolution
    with without_autotuning():
        with torch.no_grad(), autocast(inputs[0].device, inputs[0].dtype):
            grad = torch.randn_like(unit.by_layers(inputs)[0])
        backend = backend_of("conv", grad.device)
        findings = [compare("conv", backend, results) for results in three_ways(unit, tiles, inputs, grad)]
    worst = max(filter(None, findings), key=lambda finding: finding.load, default=None)
    return str(worst) if worst and worst.load > 1 else None


def clock(
    unit: Unit, tiles: Tiling | None, inputs: list[torch.Tensor], recorder: Recorder, fork: bool = False
) -> float:
    """Times a graph replay, as the unit will really run. Eager launches would measure host overhead instead."""
    device, replay = inputs[0].device, recorder.warm_up_and_record(unit.work(tiles, inputs, fork), WARMUP_CALLS)
    return min(seconds_for(replay, REPLAYS, device) for _ in range(ROUNDS)) / REPLAYS


@contextmanager
def restoring_rng_and_memory(device: torch.device) -> Iterator[None]:
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        gc.collect()  # hooks and scratch layers form reference cycles
        torch.cuda.empty_cache()


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Tuning cuDNN for a batch size that is used once takes time and memory."""
    autotunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = autotunes

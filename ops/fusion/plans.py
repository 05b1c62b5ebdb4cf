"""What a fused stem or block runs for each kind of input. The first call with a new kind times its layers."""

import os
import sys
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.conv.autotune import trials
from halfstep.ops.conv.autotune.choose import Tuner, default_cache, pick, worth_timing
from halfstep.ops.conv.autotune.units import Shape
from halfstep.ops.conv.conv_norm import has_kernels
from halfstep.ops.runtime.backend import fall_back
from halfstep.ops.runtime.launch import KernelBuildError
from halfstep.ops.tiles import Tiling, tiles_for

_MOST_THREADS = 16  # for compiling: every rank has a pool of its own


class Plan(NamedTuple):
    setting: object  # from `setting_of`
    images: int
    area: int  # of each image, in pixels
    tiles: dict[str, Tiling]

    def serves(self, setting: object, x: Tensor) -> bool:
        """Within a factor of two, so that ever-changing sizes are not timed without end, and for any shorter batch."""
        area = x.shape[2] * x.shape[3]
        return self.setting == setting and len(x) < 2 * self.images and self.area / 2 < area < 2 * self.area


def setting_of(x: Tensor, training: bool, shapes: Mapping[str, Shape]) -> object:
    """Whether a junction is on offer depends on the plan of the block before, so that does not count."""
    return x.device, x.dtype, training, tuple(name for name in shapes if name != "junction")


def needs_timing(conv: str, x: Tensor) -> bool:
    if conv == "reference" or not (has_kernels(x) and trials.can_be_timed(x.device)):
        return False
    return not torch.are_deterministic_algorithms_enabled()


def may_time_now(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return torch._C._current_graph_task_id() == -1  # a checkpoint's second pass occupies the thread that runs backward


def untimed(conv: str, shapes: Mapping[str, Shape], x: Tensor) -> dict[str, Tiling]:
    """The choice that needs no timing, as in the trainer."""
    fuses = conv == "fused" or (conv == "auto" and has_kernels(x) and not trials.can_be_timed(x.device))
    return dict.fromkeys(shapes, tiles_for(x.device)[0]) if fuses else {}


def timed(conv: str, shapes: Mapping[str, Shape], x: Tensor, training: bool) -> dict[str, Tiling]:
    """Each rank chooses alone: a collective would hang unless all ranks met each new input together."""
    shapes = worth_timing(shapes, x.device, training, always=conv == "fused")
    try:
        # Autocast, no_grad and a checkpoint's hooks belong to the caller's thread, and must not reach the trials.
        with ThreadPoolExecutor(1) as thread:
            tuner = thread.submit(_try, shapes, x.device, len(x), x.dtype, training).result()
    except KernelBuildError as error:
        warnings.warn(f"ops.fuse is running torch's own layers. {error}", stacklevel=1)
        for op in ("conv", "norm"):
            fall_back(op)
        return {}
    except torch.OutOfMemoryError:
        warnings.warn("ops.fuse ran out of memory while timing, so these convolutions stay unfolded.", stacklevel=1)
        return {}
    for fault in tuner.faults():
        warnings.warn(f"ops.fuse dropped a kernel for {fault}.", stacklevel=1)
    return pick(shapes, tuner.tried, always=conv == "fused")


def _try(shapes: Mapping[str, Shape], device: torch.device, images: int, dtype: torch.dtype, training: bool) -> Tuner:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), trials.restoring_rng_and_memory(device):
        tuner = Tuner(shapes.values(), device, images, dtype, training, default_cache())
        if tuner.missing:
            print(f"ops.fuse is timing {len(tuner.missing)} layer shapes, once for this card.", file=sys.stderr)
            tuner.build_kernels(min(os.cpu_count() or 1, _MOST_THREADS))
        for unit in tuner.missing:
            tuner.time(unit)
    return tuner

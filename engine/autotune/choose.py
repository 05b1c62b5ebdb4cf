"""Chooses a run's fused convolutions for each of its image sizes, with a progress bar and a table of the timings."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from joblib import cpu_count

from halfstep.data.progress import progress_bar
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.convs import ConvPlan, units_of
from halfstep.models import build_model
from halfstep.ops.conv.autotune.choose import Tuner, pick, worth_timing
from halfstep.ops.conv.autotune.trials import Trial, restoring_rng_and_memory
from halfstep.ops.conv.autotune.units import Shape
from halfstep.ops.runtime.launch import KernelBuildError
from halfstep.ops.tiles import Tiling

_SUMMED_UP = {"stem layers": ("first", "stem"), "blocks": ("conv3",), "grouped convolutions": ("conv2",)}


def choose(
    model_name: str,
    precision: str,
    device: torch.device,
    images: int,
    sizes: Sequence[int],
    training: bool,
    always: bool,
) -> ConvPlan | None:
    """Plans for batches of `images` at each size, the main one last. `always` fuses all, and picks only the tiles."""
    with restoring_rng_and_memory(device):
        model = build_model(model_name, 1)
        shapes = {size: {name: unit.shape for name, unit in units_of(model, size).items()} for size in sizes}
        timed = {size: worth_timing(at_size, device, training, always) for size, at_size in shapes.items()}
        wanted = [shape for at_size in timed.values() for shape in at_size.values()]
        tuner = Tuner(wanted, device, images, DTYPES[precision], training, cache_folder())
        try:
            _time_missing(tuner)
        except KernelBuildError:  # even the unfused layers failed to build; the audit will see that and fall back
            return None
    tiles = {size: pick(at_size, tuner.tried, always) for size, at_size in timed.items()}
    table = [row for size in sizes for row in _rows(timed[size], tiles[size], tuner.tried)]
    if faults := tuner.faults():
        more = f" result.json lists {len(faults) - 1} more." if len(faults) > 1 else ""
        print(f"warning: dropped a kernel for {faults[0]}.{more}", file=sys.stderr)
    return ConvPlan(tiles, _summary(shapes[sizes[-1]], tiles[sizes[-1]], len(tuner.missing)), table)


def _time_missing(tuner: Tuner) -> None:
    if not tuner.missing:
        return
    progress = progress_bar(auto_refresh=False)
    if progress.disable:
        print(f"Timing {len(tuner.missing)} layer shapes, once for this card.", flush=True)
    with progress:  # redrawn between trials only, since a thread that draws would disturb the timing
        bar = progress.add_task("Building kernels", total=len(tuner.missing))
        progress.refresh()
        tuner.build_kernels(cpu_count())
        for done, unit in enumerate(tuner.missing):
            progress.update(bar, description=f"Timing {unit.shape}", completed=done, refresh=True)
            tuner.time(unit)


def _rows(
    shapes: Mapping[str, Shape], tiles: Mapping[str, Tiling], tried: Mapping[Shape, Trial]
) -> list[dict[str, Any]]:
    rows = []
    for shape in dict.fromkeys(shapes.values()):
        trial, names = tried[shape], [name for name in shapes if shapes[name] == shape]
        rows.append(
            {
                "shape": str(shape),
                "layers": len(names),
                "fused_layers": [name for name in names if name in tiles],
                "reference_ms": 1000 * trial.by_layers,
                "fused_ms": trial.fused and 1000 * trial.fused,
                "tiles": str(trial.tiles) if trial.tiles and shape.kind not in ("first", "stem") else None,
                "dropped": trial.dropped,
            }
        )
    return rows


def _summary(shapes: Mapping[str, Shape], tiles: Mapping[str, Tiling], timed: int) -> str:
    parts = []
    for what, kinds in _SUMMED_UP.items():
        if names := [name for name, shape in shapes.items() if shape.kind in kinds]:
            parts.append(f"{sum(name in tiles for name in names)} of {len(names)} {what}")
    return f"fused: {', '.join(parts)} ({f'timed {timed} shapes' if timed else 'timings from the cache'})"

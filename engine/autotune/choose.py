"""Times each layer shape once per GPU model, and picks the fastest mix of fused and unfused layers."""

import dataclasses
import hashlib
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from halfstep import ops
from halfstep.data.progress import progress_bar
from halfstep.engine.audit.run import randomise_norms, restoring_rng_and_memory
from halfstep.engine.autotune import trials
from halfstep.engine.autotune.trials import Trial
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.capture import recorder_for
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import write_text
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.convs import ConvPlan, Shape, Unit, units_of
from halfstep.models import build_model
from halfstep.ops.launch import KernelBuildError
from halfstep.ops.tiles import Tiles, multiprocessors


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
        model = build_model(model_name, 1, norm=ops.FusedBatchNormAct, pool=ops.FusedMaxPool)
        randomise_norms(model.train(training))
        units = {size: units_of(model, size) for size in sizes}
        distinct = {unit.shape: unit for at_size in units.values() for unit in at_size.values()}
        try:
            tried, timed = _try_all(list(distinct.values()), device, images, precision)
        except KernelBuildError:  # even the unfused layers failed to build; the audit will see that and fall back
            return None
    shapes = {size: {name: unit.shape for name, unit in at_size.items()} for size, at_size in units.items()}
    tiles = {size: pick(at_size, tried, always) for size, at_size in shapes.items()}
    table = [row for size in sizes for row in _rows(shapes[size], tiles[size], tried)]
    if faults := [(shape, why) for shape, trial in tried.items() for why in trial.dropped.values()]:
        more = f" result.json lists {len(faults) - 1} more." * (len(faults) > 1)
        print(f"warning: dropped a kernel for {faults[0][0]}: {faults[0][1]}.{more}", file=sys.stderr)
    return ConvPlan(tiles, _summary(shapes[sizes[-1]], tiles[sizes[-1]], timed), table)


def pick(shapes: Mapping[str, Shape], tried: Mapping[Shape, Trial], always: bool = False) -> dict[str, Tiles]:
    """The layers to fuse. The stem and grouped convolutions are chosen one by one, the rest of each block together.

    A folded block costs an extra pass unless the next is folded too, so blocks are chosen by dynamic programming.
    """

    def gain(name: str) -> float:
        trial = tried[shapes[name]]
        return -torch.inf if trial.fused is None else 1.0 if always else trial.by_layers - trial.fused

    chosen = [name for name, shape in shapes.items() if shape.kind in ("stem", "conv2") and gain(name) > 0]
    # The best total gain so far and its layers: with the latest block not folded, and folded.
    plain, folded, gate = (0.0, list[str]()), (-torch.inf, list[str]()), 0.0
    for block in (name.removesuffix("conv3") for name, shape in shapes.items() if shape.kind == "conv3"):
        names = [name for name, shape in shapes.items() if name.startswith(block) and shape.kind != "conv2"]
        before = max(plain, folded)
        plain = max(plain, (folded[0] - gate, folded[1]))
        folded = (before[0] + sum(map(gain, names)), before[1] + names)
        gate = 0.0 if always else tried[shapes[f"{block}conv3"]].gate
    chosen += folded[1] if folded[0] - gate > plain[0] else plain[1]
    return {name: tiles for name in shapes if name in chosen and (tiles := tried[shapes[name]].tiles)}


def _try_all(units: list[Unit], device: torch.device, images: int, precision: str) -> tuple[dict[Shape, Trial], int]:
    """Every unit's trial, and how many of them were not in the cache."""
    facts = _setup_of(device), images, precision
    paths = {unit.shape: _cache_path(*facts, unit.shape, unit.norm.training) for unit in units}
    tried = {shape: trial for shape, path in paths.items() if (trial := _read(path))}
    missing, progress = [unit for unit in units if unit.shape not in tried], progress_bar(auto_refresh=False)
    if not missing:
        return tried, 0
    if progress.disable:
        print(f"Timing {len(missing)} layer shapes, once for this card.", flush=True)
    recorder = recorder_for(device)
    with progress:  # redrawn between trials only, since a thread that draws would disturb the timing
        bar = progress.add_task("Building kernels", total=len(missing))
        progress.refresh()
        trials.build_kernels(missing, device, images, DTYPES[precision])
        for done, unit in enumerate(missing):
            progress.update(bar, description=f"Timing {unit.shape}", completed=done, refresh=True)
            for layer in (unit.conv, unit.norm):
                layer.to(device)
            tried[unit.shape] = trial = trials.try_unit(unit, images, DTYPES[precision], recorder)
            if trial.is_final:
                _write(paths[unit.shape], trial)
    return tried, len(missing)


def _setup_of(device: torch.device) -> list[Any]:
    """Everything that a timing depends on, apart from the workload."""
    import triton

    sources = sorted([*Path(ops.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")])
    sources.append(Path(inspect.getfile(Unit)))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [card, multiprocessors(device), torch.__version__, torch.backends.cudnn.version(), triton.__version__, code]


def _cache_path(*key: object) -> Path:
    return cache_folder() / "convs" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _read(path: Path) -> Trial | None:
    with suppress(OSError, ValueError, TypeError):  # a missing or damaged entry is timed again
        return Trial(**json.loads(path.read_bytes()))
    return None


def _write(path: Path, trial: Trial) -> None:
    with suppress(OSError, UserError):  # caching is optional: the next run times again, and says so
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(dataclasses.asdict(trial)))


def _rows(
    shapes: Mapping[str, Shape], tiles: Mapping[str, Tiles], tried: Mapping[Shape, Trial]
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
                "tiles": str(trial.tiles) if trial.tiles and shape.kind != "stem" else None,
                "dropped": trial.dropped,
            }
        )
    return rows


def _summary(shapes: Mapping[str, Shape], tiles: Mapping[str, Tiles], timed: int) -> str:
    parts = []
    for kind, what in {"stem": "stem", "conv3": "blocks", "conv2": "grouped convolutions"}.items():
        if names := [name for name, shape in shapes.items() if shape.kind == kind]:
            parts.append(f"{sum(name in tiles for name in names)} of {len(names)} {what}")
    return f"fused: {', '.join(parts)} ({f'timed {timed} shapes' if timed else 'timings from the cache'})"

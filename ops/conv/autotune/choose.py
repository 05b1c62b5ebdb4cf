"""Times each layer shape once per GPU model, and picks the fastest mix of fused and unfused layers."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from halfstep.ops.conv.autotune import trials
from halfstep.ops.conv.autotune.trials import Trial
from halfstep.ops.conv.autotune.units import Shape, Unit
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.capture import recorder_for
from halfstep.ops.runtime.launch import build_ahead
from halfstep.ops.tiles import Tiling, multiprocessors, tiles_for


def default_cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "halfstep"
    return Path(os.environ.get("HALFSTEP_CACHE") or default).expanduser()


class Tuner:
    """The trials of some shapes, on random layers and inputs. It starts with those that the cache holds."""

    def __init__(
        self,
        shapes: Iterable[Shape],
        device: torch.device,
        images: int,
        dtype: torch.dtype,
        training: bool,
        cache: Path,
    ) -> None:
        self.device, self.images, self.dtype = device, images, dtype
        facts = _setup_of(device), images, dtype, training
        self._paths = {shape: cache / "convs" / _file_name(*facts, shape) for shape in shapes}
        self.tried = {shape: trial for shape, path in self._paths.items() if (trial := _read(path))}
        self.missing = [Unit.random(shape, training) for shape in self._paths if shape not in self.tried]
        self._recorder = recorder_for(device)

    def build_kernels(self, threads: int) -> None:
        """Compiles in parallel. Compiling at each trial's first launch would take far longer than the trials."""
        if backend_of("conv", self.device) == "triton":
            build_ahead(trials.launches_of(self.missing, tiles_for(self.device), self.images, self.dtype), threads)

    def time(self, unit: Unit) -> None:
        for layer in (unit.conv, unit.layers):
            layer.to(self.device)
        self.tried[unit.shape] = trial = trials.try_unit(unit, self.images, self.dtype, self._recorder)
        if trial.is_final:
            _write(self._paths[unit.shape], trial)

    def faults(self) -> list[str]:
        return [f"{shape}: {why}" for shape, trial in self.tried.items() for why in trial.dropped.values()]


def worth_timing(shapes: Mapping[str, Shape], device: torch.device, training: bool, always: bool) -> dict[str, Shape]:
    """Below sm_80 Triton's matrix products get no tensor cores, and cannot beat cuDNN. Only the stem has none."""
    if not always and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return {name: shape for name, shape in shapes.items() if shape.kind in ("first", "stem")}
    return {name: shape for name, shape in shapes.items() if training or shape.kind != "junction"}


class _Choice(NamedTuple):
    gain: float  # in seconds
    layers: list[str]


def pick(shapes: Mapping[str, Shape], tried: Mapping[Shape, Trial], always: bool = False) -> dict[str, Tiling]:
    """The layers to fuse. A block's conv1 and conv3 are chosen together, and its shortcut and junction only with them.

    What a folded block costs depends on whether the next is folded too, so blocks are chosen by dynamic programming.
    """

    def gain(name: str, *instead: str) -> float:
        """Over the plain layers, or over other fused units that do the same work."""
        trial = tried[shapes[name]]
        if trial.fused is None:
            return -torch.inf
        if always:
            return 1.0
        others = sum(tried[shapes[other]].fused or 0.0 for other in instead)
        return (others if instead else trial.by_layers) - trial.fused

    def with_optional(choice: _Choice, name: str, *instead: str) -> _Choice:
        if name not in shapes or gain(name, *instead) <= 0:
            return choice
        return _Choice(choice.gain + gain(name, *instead), [*choice.layers, name])

    chosen = [name for name, shape in shapes.items() if shape.kind in ("first", "stem", "conv2") and gain(name) > 0]
    # The best choices so far: with the latest block not folded, and with it folded.
    plain, folded = _Choice(0.0, []), _Choice(-torch.inf, [])
    relu_backward = 0.0  # what the latest block costs if it is folded and the next is not
    latest = None  # its conv3
    for block in (name.removesuffix("conv3") for name, shape in shapes.items() if shape.kind == "conv3"):
        conv1, conv3 = f"{block}conv1", f"{block}conv3"
        before = max(plain, with_optional(folded, f"{block}junction", latest, conv1) if latest else folded)
        plain = max(plain, _Choice(folded.gain - relu_backward, folded.layers))
        names = [name for name in (conv1, conv3) if name in shapes]
        folded = _Choice(before.gain + sum(map(gain, names)), before.layers + names)
        folded = with_optional(folded, f"{block}downsample.0")
        relu_backward, latest = 0.0 if always else tried[shapes[conv3]].relu_backward, conv3
    chosen += folded.layers if folded.gain - relu_backward > plain.gain else plain.layers
    return {name: tiles for name in shapes if name in chosen and (tiles := tried[shapes[name]].tiles)}


def _setup_of(device: torch.device) -> list[object]:
    """Everything that a timing depends on, apart from the workload."""
    import triton

    sources = sorted(Path(__file__).parents[2].rglob("*.py"))  # all of ops/, with its kernels
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return [card, multiprocessors(device), torch.__version__, torch.backends.cudnn.version(), triton.__version__, code]


def _file_name(*key: object) -> str:
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _read(path: Path) -> Trial | None:
    with suppress(OSError, ValueError, TypeError):  # a missing or damaged entry is timed again
        return Trial(**json.loads(path.read_bytes()))
    return None


def _write(path: Path, trial: Trial) -> None:
    with suppress(OSError):  # caching is optional: the next run times again, and says so
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(trial)))

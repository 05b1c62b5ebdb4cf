"""Writes a trace of a range of steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from halfstep.engine.config import ProfileConfig
from halfstep.engine.runtime.distributed import DistributedContext

T = TypeVar("T")


def profiled(
    steps: Iterable[tuple[int, T]], config: ProfileConfig, world: DistributedContext, folder: Path
) -> Iterator[tuple[int, T]]:
    """Passes numbered steps through, tracing the work that is done with those that `config` asks for."""
    first, last = config.steps or (0, 0)  # counted from 1, as in the log
    profiler = None
    try:
        for step, item in steps:
            if profiler is None and first <= step + 1 <= last:
                profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
                profiler.start()
            if profiler is None:
                yield step, item
                continue
            with torch.profiler.record_function(f"step {step + 1}"):
                yield step, item
            if step + 1 == last:
                _save(profiler, world, folder)
                profiler = None
    finally:
        if profiler is not None:  # the run ended inside the range
            _save(profiler, world, folder)


def _save(profiler: torch.profiler.profile, world: DistributedContext, folder: Path) -> None:
    profiler.stop()  # which waits for the device
    folder.mkdir(parents=True, exist_ok=True)  # another node may not share rank 0's disk
    profiler.export_chrome_trace(str(folder / f"trace-rank{world.rank}.json"))

"""Writes a trace of a range of steps, for Perfetto or chrome://tracing."""

import warnings
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TypeVar

import torch

from halfstep.engine.config import ProfileConfig
from halfstep.engine.runtime.distributed import DistributedContext

T = TypeVar("T")


def profiled(
    steps: Iterable[T], done: int, config: ProfileConfig, world: DistributedContext, folder: Path
) -> Generator[T]:
    """Passes the steps after the first `done` through, tracing the work on those that `config` asks for."""
    if not config.steps:
        yield from steps
        return

    def save(profiler: torch.profiler.profile) -> None:
        folder.mkdir(parents=True, exist_ok=True)  # another node may not share rank 0's disk
        profiler.export_chrome_trace(str(folder / f"trace-rank{world.rank}.json"))

    first, last = config.steps  # counted from 1, as in the log
    with warnings.catch_warnings(action="ignore"):  # torch warns of no warm-up; a resumed run may have no room for it
        plan = torch.profiler.schedule(skip_first=first, wait=0, warmup=0, active=last - first + 1, repeat=1)
    with torch.profiler.profile(schedule=plan, on_trace_ready=save, record_shapes=True, acc_events=True) as profiler:
        for step, item in enumerate(steps, done):
            profiler.step_num = step  # a resumed run does not start at 0
            profiler.step()
            with torch.profiler.record_function(f"step {step + 1}"):
                yield item

"""Times a run's steps and its loader, apart and together."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from halfstep.data.batches import Batch, BatchSource, Loaded
from halfstep.data.loader import PREFETCH
from halfstep.data.sampler import Request
from halfstep.engine.loading.loaders import Loader
from halfstep.engine.loading.validation_cache import ValidationCache
from halfstep.engine.runtime import host_memory
from halfstep.engine.runtime.distributed import DistributedContext

Work = Callable[[Iterable[list[Batch]]], object]  # takes each step's batches

TIMED_WAVES = 4


def discard(stream: Iterable[list[Batch]]) -> None:
    deque(stream, maxlen=0)


def seconds_of(action: Callable[[], object], world: DistributedContext) -> float:
    """Of the slowest rank, with the device's work."""

    def now() -> float:
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        return time.perf_counter()

    began = now()
    action()
    return max(world.gather(now() - began))


class Fed(NamedTuple):
    ips: float
    wait_seconds: float  # for the first batches, while the workers start
    available_bytes: int  # of memory while they run, on the node that has least


class Timer:
    """For one kind of batch. Rates are in images a second, over all ranks, which must all take part.

    Workers deliver in waves, and work ahead while nobody asks. So each timing starts its own workers, lets waves
    pass until each of their slots has been touched and pinned, and then covers whole waves.
    """

    def __init__(self, loader: Loader, requests: Iterator[Request], per_step: int, least_steps: int) -> None:
        self._loader, self._requests, self._per_step, self._least_steps = loader, requests, per_step, least_steps
        self._world = loader.world
        (workers,) = self._world.highest(loader.workers)
        self._wave = math.lcm(workers or 1, per_step) // per_step  # in steps
        self._untimed_steps = self._in_whole_waves(max(1, PREFETCH * workers / per_step))
        self._steps = self._in_whole_waves(max(least_steps, TIMED_WAVES * workers / per_step))
        # These are loaded again and again, so that they come from the page cache.
        self._repeated = list(itertools.islice(requests, self._in_whole_waves(least_steps) * per_step))

    def device_alone(self, work: Work) -> tuple[float, float]:
        """The rate on batches that are on the device already, and the seconds of the first step."""
        loader = replace(self._loader, workers=0)
        resident = list(loader.on_device(loader.load(self._repeated[:1]))) * self._per_step
        first = seconds_of(lambda: work([resident]), self._world)
        work([resident])  # the second step still allocates
        return self._rate(work, [resident] * self._least_steps, self._least_steps), first

    def loader_alone(self) -> float:
        """From the page cache. Call it before `together`, since it reads the images into that."""
        untimed_steps = max(self._untimed_steps, len(self._repeated) // self._per_step)
        return self._fed(discard, self._loader, self._loader.load(itertools.cycle(self._repeated)), untimed_steps).ips

    def together(self, work: Work) -> Fed:
        return self._fed(work, self._loader, self._loader.load(itertools.cycle(self._repeated)), self._untimed_steps)

    def loader_on(self, source: BatchSource) -> float:
        """The loader alone, on samples of another source that it has not read yet."""
        loader = replace(self._loader, source=source)
        return self._fed(discard, loader, loader.load(self._requests), self._untimed_steps).ips

    def from_cache(self, work: Work, device: torch.device) -> tuple[float, float]:
        """The rates of validation crops that are kept on `device`: alone, and with `work`."""
        cache = ValidationCache(self._loader.source, self._repeated, device, self._loader.timeout)
        deque(cache.one_pass(self._loader.load), maxlen=0)

        def passes() -> Generator[Loaded]:
            while True:
                yield from cache.one_pass(self._loader.load)

        return self._fed(discard, self._loader, passes(), 1).ips, self._fed(work, self._loader, passes(), 1).ips

    def _fed(self, work: Work, loader: Loader, loaded: Generator[Loaded], untimed_steps: int) -> Fed:
        """`loaded` must come from `loader`, whose stream its slots wait for."""
        with closing(loaded):
            batches = loader.on_device(loaded)
            stream = ([next(batches) for _ in range(self._per_step)] for _ in itertools.count())
            wait = seconds_of(lambda: next(stream), self._world)
            work(itertools.islice(stream, untimed_steps - 1))
            ips = self._rate(work, itertools.islice(stream, self._steps), self._steps)
            return Fed(ips, wait, min(self._world.gather(host_memory.available_bytes())))

    def _rate(self, work: Work, stream: Iterable[list[Batch]], steps: int) -> float:
        images = steps * self._per_step * self._loader.batch_size * self._world.size
        return images / seconds_of(lambda: work(stream), self._world)

    def _in_whole_waves(self, steps: float) -> int:
        return self._wave * math.ceil(steps / self._wave)

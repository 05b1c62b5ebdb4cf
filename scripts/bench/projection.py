"""Projects a run's time from a few of its real steps and evaluation batches, fed by the real loader."""

import dataclasses
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from halfstep.data.batches import Batch, BatchSource
from halfstep.data.sampler import Request, eval_requests
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.schedule import Schedule, image_size
from halfstep.engine.job import choose_convs, tune_process
from halfstep.engine.loading.datasets import open_dataset
from halfstep.engine.loading.loaders import Loader, train_sampler, worker_count
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.pace import paced
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper

Work = Callable[[Iterable[list[Batch]]], object]  # takes each step's batches


@dataclass(frozen=True)
class Scale:
    train_images: int
    val_images: int
    classes: int


@dataclass(frozen=True)
class Phase:
    """The part of a run that trains, or validates, at one size. Rates are over all ranks."""

    name: str
    size: int
    images: int
    device_ips: float  # on batches that are on the device already
    loader_ips: float  # with nothing to do but copy them there
    ips: float
    first_seconds: float  # of the first step, which builds kernels and captures a graph

    @property
    def minutes(self) -> float:
        return (self.images / self.ips + self.first_seconds) / 60

    @property
    def is_loader_bound(self) -> bool:
        return self.loader_ips < self.device_ips


@dataclass(frozen=True)
class Projection:
    minutes: float
    loader_bound_share: float  # of those minutes
    phases: list[Phase]
    scale: Scale
    data: str
    device: str
    workers: int
    setup_seconds: float
    backends: dict[str, str]
    cuda_graph: bool


def project(overrides: list[str], world: DistributedContext, steps: int, scale: Scale | None) -> Projection:
    """For a dataset of `scale`, or else the one that `overrides` name. Every rank must take part."""
    config, began = load_config(overrides), time.perf_counter()
    train = config.train
    data = open_dataset(config.data, config.augment, pinned=world.device.type == "cuda")
    scale = scale or Scale(len(data.train), len(data.val), len(data.classes))
    whole = train_sampler(scale.train_images, config.augment, train, config.seed, world)
    epochs = Counter(image_size(config.data, epoch) for epoch in range(train.epochs))
    schedule = Schedule.of(train, config.optim, config.ema, whole.steps_per_epoch)
    timer = _Timer(world, whole.micro_batch_size, worker_count(config.data, world), steps)

    tune_process(config, world.device)
    convs = choose_convs(config, world, timer.batch_size, sorted(epochs))
    stepper = Stepper(TrainStep(config, max(scale.classes, len(data.classes)), world, convs))
    setup_seconds, numbers = time.perf_counter() - began, itertools.count()

    def take_steps(stream: Iterable[list[Batch]]) -> None:
        for batches, number in zip(paced(stream, world.device), numbers, strict=False):
            stepper.step(batches, schedule.peak_lr / 1000, number, schedule.ema_rate(number))

    def validate(stream: Iterable[list[Batch]]) -> None:
        stepper.train_step.evaluate(paced(itertools.chain.from_iterable(stream), world.device))

    phases, source = [], _at_least(data.train, train.batch_size)
    sampler = dataclasses.replace(whole, images=len(source))
    for size, count in epochs.items():
        sized, requests = dataclasses.replace(source, size=size, sizes=()), sampler.requests(range(2**62))
        images = count * whole.steps_per_epoch * train.batch_size
        phases.append(Phase("Training", size, images, *timer.time(take_steps, sized, requests, train.accumulate)))
    source = _at_least(data.val, timer.batch_size)
    requests = itertools.cycle(eval_requests(len(source), timer.batch_size)[: len(source) // timer.batch_size])
    evaluations = math.ceil(train.epochs / config.eval.every_epochs)
    images = scale.val_images * evaluations * (2 if config.ema.is_on else 1)
    phases.append(Phase("Validation", source.size, images, *timer.time(validate, source, requests, train.accumulate)))

    minutes = sum(phase.minutes for phase in phases)
    starved = sum(phase.minutes for phase in phases if phase.is_loader_bound) / minutes
    return Projection(
        minutes,
        starved,
        phases,
        scale,
        data.description,
        world.device.type,
        timer.workers,
        setup_seconds,
        stepper.train_step.ops.backends(),
        stepper.replays_cuda_graph,
    )


def _at_least(source: Any, images: int) -> Any:
    """Lists a small dataset's files several times over. As separate samples, they share no decoding."""
    if len(source) >= images:
        return source
    if not hasattr(source, "split"):
        return dataclasses.replace(source, images=images)
    return dataclasses.replace(source, split=source.split.take(np.arange(images) % len(source)))


@dataclass(frozen=True)
class _Timer:
    world: DistributedContext
    batch_size: int  # on this rank
    workers: int
    steps: int

    def time(self, work: Work, source: BatchSource, requests: Iterator[Request], per_step: int) -> list[float]:
        """A Phase's three rates, and its first step's seconds."""
        loader = Loader(source, self.batch_size, self.workers, self.world)
        resident = [loader.transfer(source.load(next(requests)).batch)] * per_step
        first = self._seconds(work, [resident])
        work([resident])  # the second step still allocates
        rates = [self.steps / self._seconds(work, [resident] * self.steps)]
        # Workers deliver in waves, and work ahead while nobody asks. So each timing starts its own workers, lets their
        # first wave pass, and covers whole waves.
        (workers,) = self.world.highest(self.workers)
        wave = math.lcm(workers or 1, per_step) // per_step  # in steps
        steps = wave * math.ceil(max(self.steps, 4 * workers / per_step) / wave)
        for each in (lambda stream: deque(stream, maxlen=0), work):
            with closing(loader.load(requests)) as loaded:
                batches = loader.on_device(loaded)
                stream = ([next(batches) for _ in range(per_step)] for _ in itertools.count())
                each(itertools.islice(stream, wave))
                rates.append(steps / self._seconds(each, itertools.islice(stream, steps)))
        return [*(rate * per_step * self.batch_size * self.world.size for rate in rates), first]

    def _seconds(self, work: Work, stream: Iterable[list[Batch]]) -> float:
        """Of the slowest rank."""
        self._wait()
        began = time.perf_counter()
        work(stream)
        self._wait()
        return max(self.world.gather(time.perf_counter() - began))

    def _wait(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)

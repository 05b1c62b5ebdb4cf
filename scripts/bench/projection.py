"""Starts a run as training would, and projects its time from a few of its steps and evaluation batches."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from halfstep.data.batches import Batch, EvalImages, TrainImages
from halfstep.data.sampler import eval_requests
from halfstep.engine.checkpoints.resume import snapshot
from halfstep.engine.config import Config
from halfstep.engine.config.keys import updated
from halfstep.engine.config.schedule import evaluation_count, image_size
from halfstep.engine.job import open_loaders
from halfstep.engine.loading.datasets import Dataset, open_dataset
from halfstep.engine.loading.loaders import Loader
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.interrupts import Interrupts
from halfstep.engine.runtime.pace import paced
from halfstep.engine.training.divergence import fault_before_saving
from halfstep.engine.training.inputs import checked_inputs
from halfstep.engine.training.rehearsal import rehearsed
from halfstep.engine.training.setup import settle_start
from halfstep.engine.training.trainer import Trainer
from halfstep.engine.training.validation import CachePlan, plan_cache, wanted_cache_bytes
from halfstep.scripts.bench.disk import stored_bytes, uncached
from halfstep.scripts.bench.phases import Disk, Phase, Projection, Scale
from halfstep.scripts.bench.rates import Timer, seconds_of


def process_seconds() -> float:
    """Since this process began, which a run too spends on importing and on joining the other ranks."""
    return time.time() - psutil.Process().create_time()


def project(
    config: Config, given: Collection[str], world: DistributedContext, steps: int, scale: Scale | None, launch: float
) -> Projection:
    """For a dataset of `scale`, or else the config's own. `launch` is `process_seconds`. Every rank must take part."""
    trainer, setup_seconds = _set_up(config, given, world, scale)
    config, loaders, data = trainer.config, trainer.loaders, trainer.loaders.data
    cache = plan_cache(config, loaders, fits_card=trainer.kernels.has_room_for_cache)
    is_on_host = cache.device is not None and cache.device.type == "cpu"
    held_bytes = wanted_cache_bytes(config, loaders) * world.local_size if is_on_host else 0
    training = _time_training(trainer, steps, held_bytes)
    validation = _time_validation(trainer, steps, cache, training[-1].disk)
    batch = loaders.batch_at(trainer.last_step - 1)

    def pause_to_save() -> None:  # the file itself is written in the background
        fault_before_saving(trainer.train_step, batch)
        snapshot(trainer.state, trainer.train_step, loaders, {})

    return Projection(
        training,
        validation,
        startup_seconds=max(world.gather(launch + setup_seconds)),
        saves=_save_count(trainer, sum(phase.minutes for phase in training)),
        save_seconds=seconds_of(pause_to_save, world),
        scale=Scale(len(data.train), len(data.val), len(data.classes)),
        data=data.description,
        validation_cache=cache.summary,
        loader_advice=loaders.advice(),
        accumulate=config.train.accumulate,
        device=world.device.type,
        backends=trainer.train_step.ops.backends(),
        cuda_graph=trainer.stepper.replays_cuda_graph,
    )


def _set_up(
    config: Config, given: Collection[str], world: DistributedContext, scale: Scale | None
) -> tuple[Trainer, float]:
    """A new run's trainer, which writes nothing until it reports, and the seconds that it took to build."""
    began, is_auto = time.perf_counter(), config.train.accumulate == "auto"
    data = world.on_all(lambda: open_dataset(config.data, config.augment, pinned=world.device.type == "cuda"))
    first = {"train.accumulate": 1 if is_auto else config.train.accumulate, "data.value_range": data.value_range}
    start = settle_start(updated(config, first), given, data, None, world)
    opening = time.perf_counter() - began
    if scale:
        start = start._replace(data=_scaled(start.data, scale))
    began = time.perf_counter()
    checked_inputs(open_loaders(start.config, world, start.data), start, None, Path())
    config, kernels = rehearsed(start, world, None, is_auto=is_auto)
    trainer = Trainer(config, start.data, world, kernels, None, (), Interrupts(deadline=None))
    if start.weights:
        trainer.start_from(start.weights)
    return trainer, opening + time.perf_counter() - began


def _scaled(data: Dataset, scale: Scale) -> Dataset:
    """Lists the files several times over. As separate samples, they share no decoding."""

    def repeated(source: Any, images: int) -> Any:
        if not hasattr(source, "split"):
            return replace(source, images=images)
        return replace(source, split=source.split.take(np.arange(images) % len(source)))

    return replace(
        data,
        classes=data.classes + [f"class_{label}" for label in range(len(data.classes), scale.classes)],
        train=repeated(data.train, scale.train_images),
        val=repeated(data.val, scale.val_images),
        labels=None if data.labels is None else np.resize(data.labels, scale.train_images),
    )


def _time_training(trainer: Trainer, least_steps: int, held_bytes: int) -> list[Phase]:
    """A phase for each size. `held_bytes` of a node's memory will go to the validation crops."""
    config, loaders, schedule, world = trainer.config, trainer.loaders, trainer.schedule, trainer.world
    source, sampler, numbers = loaders.data.train, loaders.sampler, itertools.count()
    loader = Loader(source, sampler.micro_batch_size, loaders.workers, world, loaders.timeout)

    def take_steps(stream: Iterable[list[Batch]]) -> None:
        for batches, number in zip(paced(stream, world.device), numbers, strict=False):
            trainer.stepper.step(batches, schedule.peak_lr / 1000, number, schedule.ema_rate(number))

    steps_at, epoch_at = Counter[int](), dict[int, int]()
    for epoch, first_step in enumerate(range(0, trainer.last_step, sampler.steps_per_epoch)):
        size = image_size(config.data, epoch)
        steps_at[size] += min(sampler.steps_per_epoch, trainer.last_step - first_step)
        epoch_at[size] = epoch

    phases, requests = list[Phase](), sampler.requests(range(2**62))
    for size, steps in steps_at.items():
        at_this_size = (replace(request, epoch=epoch_at[size]) for request in requests)
        timer = Timer(loader, at_this_size, sampler.accumulate, least_steps)
        device_ips, first_seconds = timer.device_alone(take_steps)
        loader_ips, fed, disk = timer.loader_alone(), timer.together(take_steps), None
        if isinstance(source, TrainImages):
            stored, room = stored_bytes(source.split.for_size(size)), max(0, fed.available_bytes - held_bytes)
            if any(world.gather(stored > room)):
                disk = Disk(max(world.gather(stored)), room, _uncached_rate(timer, source, world))
        first_seconds -= sampler.batch_size / device_ips  # which `images` counts
        first_seconds += 0 if phases or not loader.workers else fed.wait_seconds  # one loader spans all epochs
        rates = device_ips, loader_ips, fed.ips
        images = steps * sampler.batch_size
        phases.append(Phase("Training", size, images, loader.workers, *rates, max(0, first_seconds), disk))
    return phases


def _time_validation(trainer: Trainer, least_steps: int, cache: CachePlan, full_disk: Disk | None) -> list[Phase]:
    """The passes that decode, and any that do not. With `full_disk`, the training images crowd these out of memory."""
    train_step, world, val = trainer.train_step, trainer.world, trainer.loaders.val
    source, batch_size = val.source, min(val.batch_size, len(val.source))
    whole_batches = eval_requests(len(source) - len(source) % batch_size, batch_size)
    loader = Loader(source, batch_size, val.workers, world, val.timeout)
    timer = Timer(loader, itertools.cycle(whole_batches), 1, least_steps)

    def evaluate(stream: Iterable[list[Batch]]) -> None:
        batches = paced(itertools.chain.from_iterable(stream), world.device)
        if train_step.average:
            train_step.evaluate_with_average(batches)
        else:
            train_step.evaluate(batches)

    device_ips, first_seconds = timer.device_alone(evaluate)
    loader_ips, fed, disk = timer.loader_alone(), timer.together(evaluate), None
    if full_disk and isinstance(source, EvalImages):
        disk = replace(full_disk, uncached_ips=_uncached_rate(timer, source, world))
    first_seconds = max(0, first_seconds - batch_size * world.size / device_ips) + (
        fed.wait_seconds if val.workers else 0
    )
    passes = evaluation_count(trainer.config.train, trainer.config.eval, trainer.steps_per_epoch)
    images = len(source) * (1 if cache.device else passes)
    rates = device_ips, loader_ips, fed.ips
    phases = [Phase("Validation", source.size, images, val.workers, *rates, first_seconds, disk)]
    if cache.device:
        images, kept = len(source) * (passes - 1), timer.from_cache(evaluate, cache.device)
        phases.append(Phase("Kept crops", source.size, images, 0, device_ips, *kept))
    return phases


def _uncached_rate(timer: Timer, source: TrainImages | EvalImages, world: DistributedContext) -> float | None:
    split = uncached(source.split)
    if not all(world.gather(split is not None)):
        return None
    assert split
    return timer.loader_on(replace(source, split=split))


def _save_count(trainer: Trainer, minutes: float) -> int:
    """After each epoch, and within it by the clock or by the step, whichever comes more often."""
    every, epochs = trainer.config.checkpoint, math.ceil(trainer.last_step / trainer.steps_per_epoch)
    by_time = epochs * int(minutes / epochs / (every.every_minutes or math.inf))
    return epochs + max(by_time, int(trainer.last_step / (every.every_steps or math.inf)))

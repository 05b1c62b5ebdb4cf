"""A run's passes over its validation set, and where it keeps the crops between them."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from halfstep.data.batches import Batch
from halfstep.data.loader import PREFETCH
from halfstep.data.user.dataset import UserImages
from halfstep.engine.config import Config
from halfstep.engine.config.schedule import evaluation_count
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.loading.validation_cache import cache_bytes
from halfstep.engine.runtime import host_memory
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.meter import Confusion, Score
from halfstep.engine.runtime.text import in_binary_units
from halfstep.engine.train_step.step import TrainStep

# The most that the crops may take of the host's available memory. The rest is also the training images' page cache.
SHARE_AT_START = 0.25  # when the workers, and a CPU's step, have yet to take theirs
SHARE_AT_FIRST_PASS = 0.5


class CachePlan(NamedTuple):
    """The same on every rank."""

    device: torch.device | None  # that keeps the crops. None if they are streamed
    summary: str  # for the header


def wanted_cache_bytes(config: Config, loaders: DataLoaders) -> int:
    """Of the rank with the most images. 0 if the run would not keep its crops, whatever room there is."""
    if _why_stream(config, loaders):
        return 0
    return loaders.world.highest(cache_bytes(loaders.val.source, loaders.val.requests))[0]


def plan_cache(config: Config, loaders: DataLoaders, *, fits_card: bool) -> CachePlan:
    """`fits_card` is what the rehearsal has shown. All ranks call this together."""
    world, nbytes = loaders.world, wanted_cache_bytes(config, loaders)
    crops, each = f"{in_binary_units(nbytes)} of crops", " a rank" if world.size > 1 else ""
    buffers = f"Decoding buffers {in_binary_units(_buffer_bytes(loaders))}{each} on the host"
    if reason := _why_stream(config, loaders):
        is_known = not isinstance(loaders.val.source, UserImages)  # its items may be floats, of any shape
        return CachePlan(None, f"streamed, since {reason}" + (f". {buffers}" if is_known else ""))
    if fits_card:
        return CachePlan(world.device, f"decoded once, and kept on the card: {crops}{each}. {buffers}")
    if _fits_host(nbytes, SHARE_AT_START, world):
        return CachePlan(torch.device("cpu"), f"decoded once, and kept in host memory: {crops}{each}. {buffers}")
    return CachePlan(None, f"streamed, since {crops}{each} do not fit in memory beside the run. {buffers}")


def has_lost_its_room(loaders: DataLoaders) -> bool:
    """The host gives a cache its pages only as they are filled, and kills the process if it then has none."""
    cache = loaders.val.cache
    if not cache or cache.device.type != "cpu":
        return False
    return not _fits_host(cache.unfilled_bytes, SHARE_AT_FIRST_PASS, loaders.world)


def _fits_host(nbytes: int, share: float, world: DistributedContext) -> bool:
    """Whether every rank of every node may take so much."""
    is_too_much = nbytes * world.local_size > share * host_memory.available_bytes()
    return not world.highest(is_too_much)[0]


def _why_stream(config: Config, loaders: DataLoaders) -> str | None:
    if not config.eval.cache:
        return "eval.cache=false"
    if isinstance(loaders.val.source, UserImages):
        return "your dataset may give other pixels at each call"
    if evaluation_count(config.train, config.eval, loaders.sampler.steps_per_epoch) == 1:
        return "the run evaluates only once"
    return None


def _buffer_bytes(loaders: DataLoaders) -> int:
    """A worker's batches are held by it and by the rank. The rank also holds one that it scores, and the next."""
    val = loaders.val
    shared = own = min(val.batch_size, len(val.source)) * val.source.size**2 * 3
    if loaders.world.device.type == "cuda":
        own = 2 ** math.ceil(math.log2(own))  # as torch rounds pinned memory
    return val.workers * PREFETCH * (shared + own) + 2 * own


class Validation(NamedTuple):
    score: Score
    confusion: Confusion


def passes_of(train_step: TrainStep) -> list[tuple[str, ...]]:
    """The weights that each pass of an evaluation scores, under a checkpoint's names."""
    if not train_step.average:
        return [("model",)]
    # Any other model may derive state from its weights in eval(), so they cannot change within a pass.
    return [("model", "ema")] if train_step.is_ours else [("model",), ("ema",)]


def validate(
    train_step: TrainStep, loaders: DataLoaders, should_stop: Callable[[], object], names: tuple[str, ...]
) -> tuple[dict[str, Validation], list[str]]:
    """One of `passes_of`, and the newly damaged files.

    A stop request abandons the pass, which could outlast the job scheduler's grace period.
    """
    world, scores = loaders.world, list[Score]()
    confusions = world.on_all(lambda: [Confusion(len(loaders.data.classes), world.device) for _ in names])
    watches = [confusion.add for confusion in confusions]

    def evaluate(batches: Iterable[Batch]) -> Score:
        until_stopped = itertools.takewhile(lambda _: not should_stop(), batches)
        if len(names) == 1:
            scores.append(train_step.evaluate(until_stopped, ema="ema" in names, watch=watches[0]))
        else:
            scores.extend(train_step.evaluate_with_average(until_stopped, *watches))
        return scores[0]

    with_damaged, newly_damaged = loaders.validate(evaluate)
    results = {}
    for name, score, confusion in zip(names, scores, confusions, strict=True):
        whole = replace(score, images=with_damaged.images, balanced_top1=confusion.balanced_top1(world))
        results[name] = Validation(whole, confusion)
    return results, newly_damaged

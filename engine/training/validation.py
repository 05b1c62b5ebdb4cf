"""One pass of a run over its validation set."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from halfstep.data.batches import Batch
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.meter import Confusion, Score
from halfstep.engine.train_step.step import TrainStep


class Validation(NamedTuple):
    score: Score
    confusion: Confusion
    newly_damaged: list[str]


def validate(
    train_step: TrainStep, loaders: DataLoaders, should_stop: Callable[[], object], *, ema: bool
) -> Validation:
    """A stop request abandons the pass, which could outlast the job scheduler's grace period."""
    world = loaders.world
    confusion = world.on_all(partial(Confusion, len(loaders.data.classes), world.device))

    def evaluate(batches: Iterable[Batch]) -> Score:
        until_stopped = itertools.takewhile(lambda _: not should_stop(), batches)
        score = train_step.evaluate(until_stopped, ema=ema, watch=confusion.add)
        return replace(score, balanced_top1=confusion.balanced_top1(world))

    score, newly_damaged = loaders.validate(evaluate)
    return Validation(score, confusion, newly_damaged)

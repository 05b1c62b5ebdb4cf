"""Adapters from the released signatures, which take the whole config, to the current ones, which take sections."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from halfstep.engine import job
from halfstep.engine.audit import auditor
from halfstep.engine.config import Config, registry, schedule
from halfstep.engine.config.settings import flatten
from halfstep.engine.evaluation import output
from halfstep.engine.loading import datasets, loaders
from halfstep.engine.reporting import records, reporter
from halfstep.engine.train_step import mixing, opset
from halfstep.engine.training import run, trainer
from halfstep.engine.weights import pretrained

Tap = Callable[..., None]
Check = namedtuple("Check", "tap kernels")
CHECKS = {op: Check(resolve_name(row.audit), row.kernels) for op, row in registry.OPS.items()}


class Feed(loaders.DataLoaders):
    def __init__(self, config: Config, world: Any) -> None:
        super().__init__(config.data, config.augment, config.train, config.seed, world)


class OpSet(opset.OpSet):
    def __init__(self, config: Config, world: Any) -> None:
        super().__init__(config.ops, config.precision, config.train, config.optim, world)
        self.config = config


class Mixer(mixing.Mixer):
    def __init__(self, config: Config, world: Any) -> None:
        super().__init__(config.augment, config.seed, config.train.accumulate, world)


class Schedule(schedule.Schedule):
    @classmethod
    def from_config(cls, config: Config, steps_per_epoch: int) -> schedule.Schedule:
        return cls.of(config.train, config.optim, config.ema, steps_per_epoch)


class Records(records.Records):
    def __init__(self, folder: Path, config: Config, lengths: dict[str, int]) -> None:
        super().__init__(folder, flatten(config), lengths)


class MainReporter(reporter.MainReporter):
    def __init__(self, folder: Path, config: Config, steps: range, steps_per_epoch: int, curves: Any) -> None:
        super().__init__(Records(folder, config, curves), steps, config.train.epochs, steps_per_epoch)


class RunDir(ExitStack):
    def claim(self, config: Config) -> Path:
        return job.claim_run_folder(config, self)


class Auditor(auditor.Auditor):
    def __init__(self, config: Config, world: Any, feed: Feed, passed: bool = False) -> None:
        super().__init__(config.audit, world, job.make_auditor(config, world, len(feed.data.classes)).check, passed)
        self.config, self.feed = config, feed

    def before_training(self, step: int) -> Any:
        return self.at_start(lambda: self.feed.batch_at(step), for_training=True)

    during_training = auditor.Auditor.audit


class Loop(trainer.Trainer):
    def __init__(
        self,
        feed: Any,
        learner: Any,
        schedule: Any,
        auditor: Any,
        reporter: Any,
        interrupts: Any,
        folder: Any,
        state: Any,
    ) -> None:
        monitor, saver, profiled = run.make_observers(learner.config, feed, reporter, folder)
        super().__init__(feed, learner, schedule, auditor, monitor, saver, interrupts, profiled, state)
        self.config, self.folder = learner.config, folder


def introduction(loop: Loop, weights: str | None) -> str:
    return run.introduction(loop.config, loop, loop.folder, weights)


def open_data_set(config: Config, *, pinned: bool) -> datasets.Dataset:
    return datasets.open_dataset(config.data, config.augment, pinned=pinned)


def load_for_training(model: Any, config: Config, classes: list[str]) -> str:
    return pretrained.load_for_training(model, config.model, classes)


def report(folder: Path, config: Config, data: Any, predictions: Any, result: dict[str, Any]) -> None:
    job.begin_run(folder, config)
    output.report(folder, data, predictions, result)


def audits(op: str, *, kernels: Sequence[str]) -> Callable[[Tap], Tap]:
    def register(tap: Tap) -> Tap:
        CHECKS[op], globals()[f"_tap_{op}"] = Check(tap, kernels), tap
        if row := registry.OPS.get(op):
            row.audit, row.kernels = f"{__name__}:_tap_{op}", tuple(kernels)
        return tap

    return register

"""A whole run: builds the parts from a config, resumes from any checkpoint, trains, and writes result.json."""

import copy
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfstep.data.images.value_range import describe_range
from halfstep.data.user.dataset import is_ready, item_of
from halfstep.engine.audit import Report
from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.checkpoints.checkpoint import Saver
from halfstep.engine.checkpoints.resume import (
    RunState,
    check_complete,
    check_resumable,
    earlier_work,
    has_other_validation_set,
    restore,
    run_state_of,
    set_best_aside,
)
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import describe_rate
from halfstep.engine.config.schedule import Schedule, image_size, rising_sizes
from halfstep.engine.config.settings import flatten
from halfstep.engine.job import SAME_COPY, begin_run, claim_run_folder, open_loaders, set_up_ops, start_job
from halfstep.engine.loading.balance import imbalance_warning
from halfstep.engine.loading.datasets import Dataset, describe_left_out, scratch_cache, with_value_range
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.callbacks import Callback, Run
from halfstep.engine.reporting.profiler import profiled
from halfstep.engine.reporting.records import Records
from halfstep.engine.reporting.reporter import MainReporter, Reporter
from halfstep.engine.reporting.summary import batch_advice, header
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.interrupts import TIME_LIMIT, Interrupts, describe
from halfstep.engine.runtime.pace import Stopwatch
from halfstep.engine.runtime.text import printable_lines
from halfstep.engine.train_step.convs import ConvPlan
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.step import TrainStep, load_weights
from halfstep.engine.training.inputs import checked_inputs
from halfstep.engine.training.monitor import Monitor
from halfstep.engine.training.own_parts import CUSTOM, SPLIT_ADVICE, check_outputs, dataset_of, follow_model
from halfstep.engine.training.rehearsal import begin_accumulate, fit_in_memory, recorded_accumulate, rehearse
from halfstep.engine.training.result import last_line, leave_average_in_model, result_of
from halfstep.engine.training.stopping import Stopping
from halfstep.engine.training.trainer import Profiled, Trainer
from halfstep.engine.weights import Weights
from halfstep.engine.weights.best import better_entry, served_by_best
from halfstep.engine.weights.pretrained import follow_initial_weights, load_for_training
from halfstep.engine.weights.seen import without_seen
from halfstep.ops.tiles import multiprocessors


def run(
    config: Config,
    given: Collection[str] = (),
    *,
    model: torch.nn.Module | None = None,
    train_set: Any = None,
    val_set: Any = None,
    callbacks: Sequence[Callback] = (),
    stop: Callable[[int], BaseException] = SystemExit,
) -> dict[str, Any] | None:
    """Trains as `config` says. Returns the contents of result.json, or None if the time limit came first.

    `given` has the keys that the user has set. After a signal it saves, and raises `stop` of the exit code.
    """
    if model is not None:
        needs_ours = {"cuda_graph": config.cuda_graph, "train.sync_batch_norm": config.train.sync_batch_norm}
        follow_model(model, config.model, config.ops, needs_ours)
        config.cuda_graph = False  # its forward pass may do what a graph would freeze

    limit = config.run.time_limit_minutes
    interrupts = Interrupts(deadline=None if limit is None else time.monotonic() + 60 * limit)
    with start_job(config) as (world, held):
        is_auto = begin_accumulate(config.train)
        open_data = partial(_open_data, config, world, train_set, val_set)
        loaders = open_data()
        folder = world.on_main(lambda: claim_run_folder(config, held))
        config.run.dir = str(folder)
        saved, result = world.on_main(lambda: earlier_work(folder))  # so the other nodes need not see rank 0's disk
        loaders, weights = _settle(config, given, loaders, open_data, saved)
        inputs = checked_inputs(loaders, config.model, model, saved, folder)
        is_rescored = bool(saved and has_other_validation_set(saved, loaders.data, inputs))
        classes, sampler = loaders.data.classes, loaders.sampler
        schedule = Schedule.of(config.train, config.optim, config.ema, sampler.steps_per_epoch)
        last_step = min(schedule.total_steps, config.train.max_steps or schedule.total_steps)
        steps = range(saved["step"] if saved else 0, last_step)
        stopping = Stopping(config.eval.every_epochs, config.train.target_top1, config.train.patience)
        result = None if is_rescored else result
        if saved and result and (ending := _ended_already(saved, result, stopping, steps, schedule.total_steps)):
            if model is not None:  # the caller takes it for trained
                load_weights(model.to(world.device), saved[better_entry(saved)])
            if world.is_main:
                print(f"The run in {folder} {ending}")
            return result

        if is_auto and saved:
            config.train.accumulate = recorded_accumulate(saved, world.size)
        attempt = partial(_check_start, config, loaders.data, world, model, steps.start, schedule.total_steps)
        loaders, convs, auditor, first_audit = fit_in_memory(config.train, world, attempt, is_auto=is_auto)
        train_step = TrainStep(config, len(classes), world, convs, model)
        train_step.ops.class_weights = loaders.class_weights
        if model is not None:
            check_outputs(train_step, loaders.data)
        origin = _load_initial_weights(train_step, weights, loaders.data) if weights else None
        state, notes = _resume(saved, train_step, loaders, folder) if saved else (RunState(config.train.epochs), [])
        state.inputs = inputs
        if is_rescored:
            notes.append(world.on_main(lambda: set_best_aside(folder, state.step)))
            state.forget_scores()
        curves = saved["curves"] if saved else {}
        del saved, weights  # these copies would stay in memory for the whole run

        world.on_main(lambda: begin_run(folder, config))
        reporter = Reporter()
        if world.is_main:
            records = Records(folder, flatten(config), curves, state)
            reporter = MainReporter(
                records, steps, config.train.epochs, sampler.steps_per_epoch, callbacks, interrupts.output_closed
            )
        reporter.run = Run(folder, flatten(config), train_step.model)
        held.callback(reporter.close)
        monitor, saver, profile = make_observers(config, loaders, reporter, folder)
        has_callbacks = any(world.highest(bool(callbacks)))  # a script may give them to rank 0 alone
        trainer = Trainer(
            loaders, train_step, schedule, auditor, monitor, saver, interrupts, profile, state, stopping, has_callbacks
        )
        reporter.say(introduction(config, trainer, folder, origin))
        for note in notes:
            reporter.say(f"note   {note}")
        if first_audit:
            reporter.audited(state.step, first_audit, is_first=True)
        return _train_with_callbacks(trainer, last_step, folder, stop)


def _open_data(config: Config, world: DistributedContext, train_set: Any = None, val_set: Any = None) -> DataLoaders:
    """Also checks that every rank has the same data."""
    is_users = train_set is not None or val_set is not None

    def open_here() -> DataLoaders:
        if not is_users:
            return open_loaders(config, world)
        if config.data.name != CUSTOM:
            raise UserError(f"data={config.data.name} names other images than train_set and val_set. Leave it out.")
        dataset = dataset_of(train_set, val_set, config.data, config.augment, config.train.balance != "none")
        if is_ready(item_of(train_set, 0)[0]):
            config.ops.input = "reference"
        return open_loaders(config, world, dataset)

    loaders = world.on_all(open_here)
    world.check_same("datasets", loaders.data.facts(), SPLIT_ADVICE if is_users else SAME_COPY)
    return loaders


def _settle(
    config: Config,
    given: Collection[str],
    loaders: DataLoaders,
    reopen: Callable[[], DataLoaders],
    saved: checkpoint.Checkpoint | None,
) -> tuple[DataLoaders, Weights | None]:
    """Completes `config` from the checkpoint, or from the initial weights and the images. Returns those weights too.

    The loaders that it returns leave out the validation images that the weights were trained on.
    """
    world, opened_with = loaders.world, copy.deepcopy((config.data, config.augment))
    has_range = bool(config.data.value_range)  # the user's or a pack's, before any weights bring theirs
    weights = follow_initial_weights(config, given, saved, world)
    if saved:
        check_resumable(config, loaders.data, saved)
    if (config.data, config.augment) != opened_with:  # to the weights' fit, or a lengthened run's first sizes
        loaders = reopen()
    data = loaders.data
    if not saved:
        data = world.on_all(partial(with_value_range, data, config.data, is_given=has_range))
    return open_loaders(config, world, without_seen(data, config.data, weights, saved, world)), weights


def _check_start(
    config: Config, data: Dataset, world: DistributedContext, model: torch.nn.Module | None, first: int, total: int
) -> tuple[DataLoaders, ConvPlan | None, Auditor, Report | None]:
    """All that depends on `train.accumulate`: the loaders, the kernels, their audit and the rehearsal."""
    if config.compile:
        torch.compiler.reset()  # earlier attempts and a sweep's earlier jobs count towards its limit on recompiling
    loaders = open_loaders(config, world, data)
    sizes = sorted({*rising_sizes(config.data), config.data.image_size})
    convs, auditor = set_up_ops(config, world, len(data.classes), loaders.sampler.micro_batch_size, sizes)
    first_audit = auditor.at_start(partial(loaders.batch_at, first), for_training=True)

    def build_scratch() -> TrainStep:
        train = replace(config.train, batch_size=config.train.batch_size // world.size, sync_batch_norm=False)
        alone = DistributedContext(world.device)
        # If a capture fails, the run itself will say why.
        return TrainStep(replace(config, train=train), len(data.classes), alone, convs, model, warn=lambda _: None)

    if world.device.type == "cuda":
        rehearse(build_scratch, loaders, total - 1)
    return loaders, convs, auditor, first_audit


def _load_initial_weights(train_step: TrainStep, weights: Weights, data: Dataset) -> str:
    """Says where they came from."""
    origin = train_step.world.on_main(lambda: load_for_training(train_step.model, weights, data.classes))
    train_step.start_from(train_step.world.on_main(lambda: train_step.state_dict()["model"]))
    return origin


def _resume(
    saved: checkpoint.Checkpoint, train_step: TrainStep, loaders: DataLoaders, folder: Path
) -> tuple[RunState, list[str]]:
    """Also returns what the user should know about it."""
    state, notes = restore(saved, train_step, loaders), []
    if "seconds" not in saved:
        notes.append(f"the checkpoint has no training time: {state.seconds:.0f} s is estimated from its speed")
    if state.best and saved["ema"] and "best_weights" not in saved:  # its `best` left the moving average out
        served = loaders.world.on_main(lambda: served_by_best(folder))
        state.best_weights, state.best = served or ("model", state.best)
    return state, notes


def _ended_already(
    saved: checkpoint.Checkpoint, result: dict[str, Any], stopping: Stopping, steps: range, total_steps: int
) -> str | None:
    limit = stopping.reason(run_state_of(saved)) or "max_steps" * (not steps)
    if not limit or result["steps"] != steps.start:
        return None
    how = "finished" if steps.start == total_steps else f"reached train.{limit}"
    averaged = f" ({result['ema_top1']:.2f}% with the moving average)" if better_entry(saved) == "ema" else ""
    return f"has {how} already, at step {steps.start} with top-1 {result['top1']:.2f}%{averaged}."


def make_observers(
    config: Config, loaders: DataLoaders, reporter: Reporter, folder: Path
) -> tuple[Monitor, Saver, Profiled]:
    """Builds the monitor, the checkpoint saver and the profiler wrapper."""
    limits = config.log.every_steps, config.precision.max_skips
    monitor = Monitor(loaders, reporter, Stopwatch(config.train.batch_size), *limits)
    saver = Saver(folder / "checkpoints", config.checkpoint, loaders.world)
    return monitor, saver, partial(profiled, config=config.profile, world=loaders.world, folder=folder)


def _train_with_callbacks(
    trainer: Trainer, last_step: int, folder: Path, stop: Callable[[int], BaseException]
) -> dict[str, Any] | None:
    reporter, result = trainer.reporter, None
    reporter.notify("on_start", trainer.state.step)
    try:
        result = _train_and_report(trainer, last_step, folder, stop)
    finally:
        reporter.notify("on_end", trainer.state.step, result)
    if reporter.failure:
        raise reporter.failure
    return result


def _train_and_report(
    trainer: Trainer, last_step: int, folder: Path, stop: Callable[[int], BaseException]
) -> dict[str, Any] | None:
    if reason := trainer.run(last_step):
        trainer.reporter.say(f"stopped by {describe(reason)} at step {trainer.state.step}, and saved in {folder}")
        if reason == TIME_LIMIT:
            return None  # exit cleanly, or torchrun --max-restarts would restart the job
        raise stop(128 + reason)
    result = result_of(trainer)
    trainer.world.on_main(lambda: write_text(folder / "result.json", to_json(result, indent=2)))
    if result["last_weights"] == "ema":
        leave_average_in_model(trainer.train_step)
    if outcome := trainer.stopping.describe(result):
        trainer.reporter.say(outcome)
    trainer.reporter.say(last_line(result, trainer.saver.best_by, folder))
    return result


def introduction(config: Config, trainer: Trainer, folder: Path, weights: str | None) -> str:
    """The run's opening lines. `weights` says where a new run's initial weights came from."""
    return describe_run(config, trainer.loaders, trainer.train_step.ops, f"{folder}", trainer.state.step, weights)


def describe_run(config: Config, loaders: DataLoaders, ops: OpSet, folder: str, step: int, weights: str | None) -> str:
    train, size, world, data = config.train, config.data.image_size, loaders.world, loaders.data
    images, advice = loaders.sampler.micro_batch_size, None
    if world.device.type == "cuda":
        advice = batch_advice(train, size, images, len(data.train), multiprocessors(world.device))
    sizes = ", then ".join(map(str, dict.fromkeys(image_size(config.data, epoch) for epoch in range(train.epochs))))
    validation = f", validated at {config.data.eval_size} px" * (config.data.eval_size != size)
    is_unbalanced = train.balance == "none"
    lines = {
        "data": f"{data.description}: {len(data.train):,} training and {len(data.val):,} validation images, "
        f"{len(data.classes):,} classes, {sizes} px{validation}",
        "batch": f"{train.batch_size} = {world.size} rank{'s' * (world.size > 1)} × {train.accumulate} accumulated × "
        f"{images} images, {loaders.sampler.steps_per_epoch:,} steps an epoch",
        "note": advice,
        "labels": imbalance_warning(data.labels, data.classes) if is_unbalanced else None,
        "copies": describe_left_out(data.left_out),
        "values": describe_range(config.data.value_range),
        "lr": describe_rate(config),
        "folder": folder + f", resuming from step {step}" * (step > 0),
    }
    return header(config.model.name, config.precision.name, ops, {"start": weights}, lines)


def dry_run(config: Config, given: Collection[str] = ()) -> None:
    """Prints the header that `run` would, after the same checks of the data and of a resume. It writes nothing."""
    with start_job(config) as (world, _held), scratch_cache():
        is_auto = begin_accumulate(config.train)
        open_data = partial(_open_data, config, world)
        loaders, saved = open_data(), None
        last = Path(config.run.dir or "", "checkpoints", "last.pt").expanduser()
        if config.run.dir and last.exists():
            saved = checkpoint.read(last)
            check_complete(saved, last.parents[1])
        loaders, _ = _settle(config, given, loaders, open_data, saved)
        if saved:
            checked_inputs(loaders, config.model, None, saved, last.parents[1])
        step = saved["step"] if saved else 0
        ops = OpSet(config.ops, config.precision, config.train, config.optim, world)
        folder, weights = config.run.dir or "a new one under runs/", None if step else config.model.weights
        if world.is_main:
            print(printable_lines(describe_run(config, loaders, ops, folder, step, weights)))
            if is_auto:
                print("train.accumulate=auto is settled by a rehearsal on the card, when the run starts.")
            print("Nothing was trained or written.")

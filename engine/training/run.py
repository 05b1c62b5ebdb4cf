"""A whole run: settles its config, claims its folder, trains, and writes result.json."""

import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from halfstep.engine.checkpoints.best import better_entry
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.checkpoints.resume import earlier_work, has_other_validation_set, read_to_resume
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.config import Config
from halfstep.engine.config.keys import updated
from halfstep.engine.config.schedule import last_step_of
from halfstep.engine.job import Job, open_loaders, start_job
from halfstep.engine.loading.datasets import scratch_cache
from halfstep.engine.reporting.callbacks import Callback
from halfstep.engine.runtime.ending import Ending
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.interrupts import TIME_LIMIT, Interrupts, describe
from halfstep.engine.runtime.text import printable_lines
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.step import load_weights
from halfstep.engine.training.inputs import checked_inputs
from halfstep.engine.training.introduction import introduction
from halfstep.engine.training.own_parts import OwnParts, follow_model
from halfstep.engine.training.rehearsal import rehearsed
from halfstep.engine.training.result import last_line, leave_average_in_model, result_of
from halfstep.engine.training.setup import open_data, settle_start
from halfstep.engine.training.stopping import describe_stop, stop_reason
from halfstep.engine.training.trainer import Trainer
from halfstep.engine.training.validation import plan_cache, wanted_cache_bytes
from halfstep.engine.weights.pretrained import with_architecture_of_weights
from halfstep.engine.weights.teacher import describe_teacher


def run(config: Config, given: Collection[str], parts: OwnParts, callbacks: Sequence[Callback]) -> Ending:
    """`given` has the keys that the user has set."""
    limit = config.run.time_limit_minutes
    interrupts = Interrupts(deadline=None if limit is None else time.monotonic() + 60 * limit)
    with start_job(follow_model(config, parts.model)) as job:
        prepared = _prepare(job, given, parts, callbacks, interrupts)
        return _train(prepared) if isinstance(prepared, Trainer) else prepared


def dry_run(config: Config, given: Collection[str] = ()) -> None:
    """Prints the header that `run` would, after the same checks of the data and of a resume. It writes nothing."""
    with start_job(config) as job, scratch_cache():
        world, folder = job.world, Path(config.run.dir or "").expanduser()
        opened, data = open_data(_with_first_accumulate(config), OwnParts(), world)
        saved = read_to_resume(folder) if config.run.dir else None
        start = settle_start(opened, given, data, saved, world)
        loaders = open_loaders(start.config, world, start.data)
        if saved:
            checked_inputs(loaders, start, None, folder)
        step = saved["step"] if saved else 0
        origin, cache = None if step else config.model.weights, plan_cache(start.config, loaders, fits_card=False)
        teacher = describe_teacher(start.teacher, start.config) if start.teacher else None
        sources = {"start": origin, "learns": teacher}
        lines = introduction(start.config, loaders, OpSet(start.config, world), step, sources, cache.summary)
        may_use_card = world.device.type == "cuda" and wanted_cache_bytes(start.config, loaders)
        if world.is_main:
            print(printable_lines(lines))
            if config.train.accumulate == "auto":
                print("train.accumulate=auto is settled by a rehearsal on the card, when the run starts.")
            if may_use_card:
                print("The validation crops are kept on the card instead, if the rehearsal finds room for them.")
            print("Nothing was trained or written.")


def _prepare(
    job: Job, given: Collection[str], parts: OwnParts, callbacks: Sequence[Callback], interrupts: Interrupts
) -> Trainer | Ending:
    """The trainer, or the ending of a run that has nothing left to do. The checkpoint is freed when this returns."""
    world, is_auto = job.world, job.config.train.accumulate == "auto"
    job.config, data = open_data(_with_first_accumulate(job.config), parts, world)
    if not job.config.run.dir:  # a new folder is named after the model
        job.config = with_architecture_of_weights(job.config, given, world)
    folder = job.claim_run_folder()
    saved, result = world.on_main(lambda: earlier_work(folder))  # so the other nodes need not see rank 0's disk
    start = settle_start(job.config, given, data, saved, world)
    job.config = start.config
    inputs = checked_inputs(open_loaders(start.config, world, start.data), start, parts.model, folder)
    is_rescored = saved is not None and has_other_validation_set(saved, start.data, inputs)

    if saved and result and not is_rescored and (how := _how_it_ended(start.config, len(data.train), saved, result)):
        if parts.model is not None:  # the caller takes it for trained
            load_weights(parts.model.to(world.device), saved[better_entry(saved)])
        if world.is_main:
            print(f"The run in {folder} {how}")
        return Ending(result, folder)

    job.config, kernels = rehearsed(start, world, parts.model, is_auto=is_auto)
    trainer = Trainer(job.config, start.data, world, kernels, parts.model, callbacks, interrupts)
    if saved:
        trainer.resume(saved, is_rescored=is_rescored)
    elif start.weights:
        trainer.start_from(start.weights)
    trainer.state.inputs = inputs
    return trainer


def _with_first_accumulate(config: Config) -> Config:
    """`auto` searches upwards from 1."""
    return updated(config, {"train.accumulate": 1}) if config.train.accumulate == "auto" else config


def _how_it_ended(config: Config, images: int, saved: Checkpoint, result: dict[str, Any]) -> str | None:
    """None if it has more to do."""
    step, steps_per_epoch = saved["step"], images // config.train.batch_size
    limit = stop_reason(config.train, RunState.of(saved))
    if not limit and step >= last_step_of(config.train, steps_per_epoch):
        limit = "max_steps"
    if not limit or result["steps"] != step:
        return None
    how = "finished" if step == config.train.epochs * steps_per_epoch else f"reached train.{limit}"
    averaged = f" ({result['ema_top1']:.2f}% with the moving average)" if better_entry(saved) == "ema" else ""
    return f"has {how} already, at step {step} with top-1 {result['top1']:.2f}%{averaged}."


def _train(trainer: Trainer) -> Ending:
    ending = Ending(None, trainer.folder)
    with trainer.reporting():
        trainer.reporters.notify("on_start")
        try:
            reason = trainer.train()
            ending = _stopped(trainer, reason) if reason else _finished(trainer)
        finally:
            trainer.reporters.notify("on_end", ending.result)
    if trainer.callback_failures and not ending.signal:
        raise trainer.callback_failures[0]
    return ending


def _stopped(trainer: Trainer, reason: int) -> Ending:
    trainer.reporters.say(f"stopped by {describe(reason)} at step {trainer.state.step}, and saved in {trainer.folder}")
    # The time limit is no failure, or torchrun --max-restarts would restart the job.
    return Ending(None, trainer.folder, signal=0 if reason == TIME_LIMIT else reason)


def _finished(trainer: Trainer) -> Ending:
    result, folder = result_of(trainer), trainer.folder
    trainer.world.on_main(lambda: write_text(folder / "result.json", to_json(result, indent=2)))
    if result["last_weights"] == "ema":
        leave_average_in_model(trainer.train_step)
    if outcome := describe_stop(trainer.config.train, result):
        trainer.reporters.say(outcome)
    trainer.reporters.say(last_line(result, trainer.config.checkpoint.best_by, folder))
    return Ending(result, folder)

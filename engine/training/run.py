"""A whole run: builds the parts from a config, goes on from any checkpoint, trains, and writes result.json."""

import json
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.autotune.choose import choose_convs
from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.checkpoints.resume import check_resumable
from halfstep.engine.checkpoints.run_dir import RunDir, begin_run
from halfstep.engine.checkpoints.run_state import RunState, restore
from halfstep.engine.config import Config
from halfstep.engine.config.schedule import Schedule, image_sizes
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.reporter import MainReporter, Reporter
from halfstep.engine.reporting.summary import introduction, result_of
from halfstep.engine.runtime import interrupts
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.tuning import tune_process
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.training.diagnosis import explained_failures
from halfstep.engine.training.trainer import Trainer
from halfstep.engine.weights.pretrained import load_for_training


def run(config: Config) -> dict[str, Any] | None:
    """Trains as `config` says. Returns the contents of result.json, or None if the time limit came first."""
    limit = config.run.time_limit_minutes
    stop = interrupts.Interrupts(deadline=None if limit is None else time.monotonic() + 60 * limit)
    world = join_world(config.device)
    tune_process(config, world.device)
    with world.left_cleanly(), explained_failures(config, world), closing(RunDir()) as run_dir:
        loaders = DataLoaders(config, world)
        folder = world.on_main(lambda: run_dir.claim(config))
        config.run.dir = str(folder)
        return _run_in(folder, config, world, loaders, stop)


def _run_in(
    folder: Path, config: Config, world: DistributedContext, loaders: DataLoaders, stop: interrupts.Interrupts
) -> dict[str, Any] | None:
    saved, result = world.on_main(lambda: _earlier_work(folder))  # so the other nodes need not see rank 0's disk
    if saved:
        rise_epochs = config.data.rise_epochs
        check_resumable(config, loaders.data, saved)
        if config.data.rise_epochs != rise_epochs:  # a lengthened run keeps the sizes that it began with
            loaders = DataLoaders(config, world)
    steps_per_epoch = loaders.sampler.steps_per_epoch
    schedule = Schedule.from_config(config, steps_per_epoch)
    last_step = min(schedule.total_steps, config.train.max_steps or schedule.total_steps)
    if saved and result and result["steps"] == saved["step"] >= last_step:
        if world.is_main:
            how = "finished" if saved["step"] == schedule.total_steps else "reached train.max_steps"
            print(f"The run in {folder} has {how} already, at step {saved['step']} with top-1 {result['top1']:.2f}%.")
        return result

    convs = choose_convs(config, world, loaders.sampler.micro_batch_size, image_sizes(config.data))
    auditor = Auditor(config, world, loaders, convs=convs)
    first_audit = auditor.before_training(saved["step"] if saved else 0)
    train_step = TrainStep(config, len(loaders.data.classes), world, convs)
    state = restore(saved, train_step, loaders) if saved else RunState(config.train.epochs)
    origin = _load_weights(train_step, loaders.data.classes) if config.model.weights and not saved else None
    curves = saved["curves"] if saved else {}
    del saved  # its copy of the weights would stay in memory for the whole run

    world.on_main(lambda: begin_run(folder, config))
    steps = range(state.step, last_step)
    with closing(
        MainReporter(folder, config, steps, steps_per_epoch, curves) if world.is_main else Reporter()
    ) as reporter:
        loop = Trainer(loaders, train_step, schedule, auditor, reporter, stop, folder, state)
        reporter.say(introduction(loop, origin))
        if first_audit:
            reporter.audited(state.step, first_audit, is_first=True)
        if reason := loop.run(last_step):
            reporter.say(
                f"stopped by {interrupts.describe(reason)} at step {state.step}, and saved. "
                f"To go on, repeat the command with run.dir={folder}"
            )
            if reason == interrupts.TIME_LIMIT:
                return None  # not a failure, which torchrun --max-restarts would answer by starting again
            raise SystemExit(128 + reason)
        result = result_of(loop)
        world.on_main(lambda: write_text(folder / "result.json", to_json(result, indent=2)))
        reporter.say(f"done: top-1 {result['top1']:.2f}%, {result['ips']:,.0f} images/s. Results are in {folder}")
    return result


def _load_weights(train_step: TrainStep, classes: list[str]) -> str:
    """Rank 0 alone reads or downloads them. Returns a line that says what they are."""
    origin = train_step.world.on_main(lambda: load_for_training(train_step.model, train_step.config, classes))
    train_step.start_from(train_step.world.on_main(lambda: train_step.state_dict()["model"]))
    return origin


def _earlier_work(folder: Path) -> tuple[checkpoint.Checkpoint | None, dict[str, Any] | None]:
    """The folder's latest checkpoint and its result, if it has them."""
    saved, path = checkpoint.read_latest(folder / "checkpoints"), folder / "result.json"
    if not path.exists():
        return saved, None
    if saved is None:
        raise UserError(f"{folder} holds a result but no checkpoint to go on from. Choose another run.dir.")
    try:
        return saved, json.loads(path.read_bytes())
    except ValueError:
        return saved, None  # it is written again from the checkpoint

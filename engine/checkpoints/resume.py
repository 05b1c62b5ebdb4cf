"""What a checkpoint holds of a run, how that is restored, and whether a command may resume from it."""

import dataclasses
import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfstep.data.images.summaries import changed_rows
from halfstep.engine.checkpoints.checkpoint import Checkpoint, read, read_latest
from halfstep.engine.checkpoints.own_model import response
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.checkpoints.upgrade import upgrade
from halfstep.engine.config import Config
from halfstep.engine.config.fields import Affects
from halfstep.engine.config.keys import SETTINGS, flatten, typed, updated
from halfstep.engine.config.recipe import stretched_schedule
from halfstep.engine.config.schedule import Schedule
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import atomic_write
from halfstep.engine.train_step.step import TrainStep

_OF_EVERY_RELEASE = (
    *("config", "classes", "step", "model", "optimizer", "scaler", "meter", "rank_statistics", "ema"),
    *("first_epochs", "val", "val_ema", "best", "ips", "data_fingerprint", "damaged", "curves"),
)


def earlier_work(folder: Path) -> tuple[Checkpoint | None, dict[str, Any] | None]:
    """The folder's latest checkpoint and its result, if it has them."""
    saved, path = read_latest(folder / "checkpoints"), folder / "result.json"
    if saved:
        saved = _resumable(saved, folder)
    if not path.exists():
        return saved, None
    if saved is None:
        raise UserError(f"{folder} holds a result but no checkpoint to resume from. Choose another run.dir.")
    try:
        return saved, json.loads(path.read_bytes())
    except ValueError:
        return saved, None  # it is written again from the checkpoint


def read_to_resume(folder: Path) -> Checkpoint | None:
    """The folder's last.pt, for a dry run. Unlike `earlier_work`, it sets no damaged file aside."""
    path = folder / "checkpoints" / "last.pt"
    return _resumable(read(path), folder) if path.exists() else None


def _resumable(saved: Checkpoint, folder: Path) -> Checkpoint:
    """People strip checkpoints to save space, by deleting keys or by emptying them."""
    lacking = [key for key in _OF_EVERY_RELEASE if key not in saved]
    lacking += [key for key in ("config", "model", "optimizer", "meter") if key in saved and not saved[key]]
    if lacking:
        raise UserError(
            f"the latest checkpoint in {folder} has no {', '.join(lacking)}, so the run cannot be resumed.\n"
            f"To start from its weights, set model.weights={folder / 'checkpoints' / 'last.pt'} and another run.dir."
        )
    return upgrade(saved, folder)


def has_other_validation_set(saved: Checkpoint, data: Dataset, inputs: dict[str, Any]) -> bool:
    if saved["val_fingerprint"] is None:
        return saved["val_images"] not in (None, len(data.val))
    if saved["val_fingerprint"] != data.val_fingerprint:
        return True
    before, now = (saved["inputs"] or inputs)["val"].numpy(), inputs["val"].numpy()
    return len(before) != len(now) or len(changed_rows(before, now)) > 0


def set_best_aside(folder: Path, step: int) -> str:
    """Copies best.pt, which the next evaluation will replace. Returns a line for the run's header."""
    best, kept = (folder / "checkpoints" / name for name in ("best.pt", f"best-until-step-{step}.pt"))
    if best.exists() and not kept.exists():  # it exists if an earlier attempt got this far
        with atomic_write(kept) as file:
            file.write(best.read_bytes())
    changed = "the validation images have changed, so the best score and train.patience start again"
    return f"{changed}. The best so far is kept as {kept}" if kept.exists() else changed


def without_newer_settings(config: Config, given: Collection[str], saved: Checkpoint) -> Config:
    """A recipe may have taken up settings since the run began. They stay off for that run."""
    before = flatten(typed(saved["config"]))
    return updated(config, {key: before[key] for key in saved["newer_settings"] if key not in given})


def resumed_config(config: Config, given: Collection[str], data: Dataset, saved: Checkpoint) -> Config:
    """`config` with the run's own schedule, value range and resizing. Refuses any change to what is trained."""
    before = typed(saved["config"])
    old, new = flatten(before), flatten(config)
    kept: dict[str, Any] = {"data.value_range": config.data.value_range or before.data.value_range}  # it is found once
    intervals = ("eval.every_epochs", "recipe.eval_every_epochs")
    if config.eval.every_epochs == config.recipe.eval_every_epochs and not any(key in given for key in intervals):
        kept |= dict.fromkeys(intervals, before.recipe.eval_every_epochs)  # the recipe may have changed since
    if config.data.resize_on == "auto":
        config = updated(config, {"data.resize_on": before.data.resize_on})
    # A changed epoch count rescales the schedule only for a new run, not for a resumed one.
    first, stretched = (
        stretched_schedule(config, saved["first_epochs"]),
        stretched_schedule(config, config.train.epochs),
    )
    kept |= {key: value for key, value in first.items() if new[key] == stretched[key] and old[key] == value}
    config, new = updated(config, kept), new | kept

    lengthened = config.train.epochs > before.train.epochs
    binding = {Affects.TRAINING} if lengthened else {Affects.TRAINING, Affects.SCHEDULE}
    fixed = [key for key in new if SETTINGS[key].affects in binding]
    changes = [f"{key} was {old[key]} and is now {new[key]}" for key in fixed if old[key] != new[key]]
    if saved["classes"] != data.classes:
        changes.append("the data has other classes")
    elif saved["data_fingerprint"] != data.fingerprint:
        changes.append("the training images or their labels have changed")
    if lengthened and not changes and not _same_rates_so_far(before, config, len(data.train), saved["step"]):
        changes.append(
            f"train.epochs was {before.train.epochs}, and {config.train.epochs} would change learning rates "
            "already used"
        )
    if changes:
        raise UserError(
            f"{config.run.dir} holds a run with other settings: {'; '.join(changes)}.\n"
            "Put them back to resume it, or choose another run.dir."
        )
    return config


def _same_rates_so_far(before: Config, now: Config, images: int, steps: int) -> bool:
    per_epoch = images // now.train.batch_size
    old, new = (Schedule.of(each.train, each.optim, each.ema, per_epoch) for each in (before, now))
    return all(old.lr(step) == new.lr(step) for step in range(steps))


def snapshot(state: RunState, train_step: TrainStep, loaders: DataLoaders, curves: dict[str, int]) -> Checkpoint:
    """All ranks call this together."""
    with train_step.statistics.averaged(train_step.world) as rank_statistics:
        weights = train_step.world.on_all(partial(_weights_of, train_step, state))
    meters = train_step.world.gather(weights["meter"])
    return {
        **weights,
        **dataclasses.asdict(state),
        "meter": {name: sum(meter[name] for meter in meters) for name in meters[0]},
        "rank_statistics": rank_statistics,
        "classes": loaders.data.classes,
        "config": dataclasses.asdict(train_step.config),
        "data_fingerprint": loaders.data.fingerprint,
        "val_fingerprint": loaders.data.val_fingerprint,
        "data_trace": loaders.data.trace,
        "damaged": {"train": dict(loaders.train_damage.known), "val": dict(loaders.val_damage.known)},
        "curves": curves,
    }


def _weights_of(train_step: TrainStep, state: RunState) -> dict[str, Any]:
    weights = train_step.state_dict()
    if own := state.inputs.get("model"):
        weights["response"] = response(train_step.model, weights["model"], own["image_shape"])
    return weights


def restore(saved: Checkpoint, train_step: TrainStep, loaders: DataLoaders) -> None:
    """There is no RNG state to restore: all randomness is derived from the seed and the step."""
    world = train_step.world
    # Only the ranks' sum is ever read, so one of them takes all of it.
    meter = (
        saved["meter"] if world.is_main else {name: torch.zeros_like(total) for name, total in saved["meter"].items()}
    )
    train_step.load_state_dict(saved | {"meter": meter})
    if len(saved["rank_statistics"]) == world.size:
        train_step.statistics.load(saved["rank_statistics"][world.rank])
    loaders.restore_damage(saved["damaged"])

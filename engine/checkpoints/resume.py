"""What a checkpoint holds of a run, how that is restored, and whether a command may resume from it."""

import dataclasses
import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.data.images.summaries import changed_rows
from halfstep.engine.checkpoints.checkpoint import Checkpoint, read_latest
from halfstep.engine.checkpoints.own_model import response
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import stretched_schedule
from halfstep.engine.config.schedule import Schedule
from halfstep.engine.config.settings import READING_KEYS, flatten, typed
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import atomic_write
from halfstep.engine.runtime.meter import Score
from halfstep.engine.runtime.pace import hardware_of
from halfstep.engine.train_step.step import TrainStep

# Keys that may change on resume: they affect how or where a run is computed, not what it trains.
MAY_CHANGE = (
    *("ops.", "device", "cuda_graph", "compile", "train.accumulate", "train.max_steps", "precision.max_skips"),
    *("data.root", "data.workers", "data.max_damaged", "log.", "audit.", "profile.", "checkpoint.", "run."),
    *("data.timeout_seconds", "train.target_top1", "train.patience", "eval.", "callbacks"),
    *READING_KEYS,  # the fingerprints tell whether they give the same images
)
_LENGTH = ("train.epochs", "optim.milestones", "optim.warmup_epochs")
_OF_EVERY_RELEASE = (
    *("config", "classes", "step", "model", "optimizer", "scaler", "meter", "rank_statistics", "ema"),
    *("first_epochs", "val", "val_ema", "best", "ips", "data_fingerprint", "damaged", "curves"),
)


def earlier_work(folder: Path) -> tuple[Checkpoint | None, dict[str, Any] | None]:
    """The folder's latest checkpoint and its result, if it has them."""
    saved, path = read_latest(folder / "checkpoints"), folder / "result.json"
    if saved:
        check_complete(saved, folder)
    if not path.exists():
        return saved, None
    if saved is None:
        raise UserError(f"{folder} holds a result but no checkpoint to resume from. Choose another run.dir.")
    try:
        return saved, json.loads(path.read_bytes())
    except ValueError:
        return saved, None  # it is written again from the checkpoint


def check_complete(saved: Checkpoint, folder: Path) -> None:
    """People strip checkpoints to save space, by deleting keys or by emptying them."""
    lacking = [key for key in _OF_EVERY_RELEASE if key not in saved]
    lacking += [key for key in ("config", "model", "optimizer", "meter") if key in saved and not saved[key]]
    if lacking:
        raise UserError(
            f"the latest checkpoint in {folder} has no {', '.join(lacking)}, so the run cannot be resumed.\n"
            f"To start from its weights, set model.weights={folder / 'checkpoints' / 'last.pt'} and another run.dir."
        )


def has_other_validation_set(saved: Checkpoint, data: Dataset, inputs: dict[str, Any]) -> bool:
    if "val_fingerprint" not in saved:
        return bool(saved["best"]) and saved["best"]["images"] != len(data.val)  # all that the first release recorded
    if saved["val_fingerprint"] != data.val_fingerprint:
        return True
    before, now = saved.get("inputs", inputs)["val"].numpy(), inputs["val"].numpy()
    return len(before) != len(now) or len(changed_rows(before, now)) > 0


def set_best_aside(folder: Path, step: int) -> str:
    """Copies best.pt, which the next evaluation will replace. Returns a line for the run's header."""
    best, kept = (folder / "checkpoints" / name for name in ("best.pt", f"best-until-step-{step}.pt"))
    if best.exists() and not kept.exists():  # it exists if an earlier attempt got this far
        with atomic_write(kept) as file:
            file.write(best.read_bytes())
    changed = "the validation images have changed, so the best score and train.patience start again"
    return changed + f". The best so far is kept as {kept}" * kept.exists()


def check_resumable(config: Config, data: Dataset, saved: Checkpoint) -> None:
    """Refuses any change to what is being trained. Gives `config` the schedule that the run began with."""
    before = typed(saved["config"])
    config.data.value_range = config.data.value_range or before.data.value_range  # a run finds it once
    # A changed epoch count rescales the schedule only for a new run, not for a resumed one.
    first, stretched = (stretched_schedule(config, epochs) for epochs in (saved["first_epochs"], config.train.epochs))
    for (section, key), value in first.items():
        now, then = getattr(config, section), getattr(before, section)
        if getattr(now, key) == stretched[section, key] and getattr(then, key) == value:
            setattr(now, key, value)

    old, new = flatten(before), flatten(config)
    lengthened = config.train.epochs > before.train.epochs
    free = MAY_CHANGE + _LENGTH * lengthened
    changes = [
        f"{key} was {old[key]} and is now {new[key]}"
        for key in new
        if old[key] != new[key] and not key.startswith(free)
    ]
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


def _same_rates_so_far(before: Config, now: Config, images: int, steps: int) -> bool:
    per_epoch = images // now.train.batch_size
    old, new = (Schedule.of(each.train, each.optim, each.ema, per_epoch) for each in (before, now))
    return all(old.lr(step) == new.lr(step) for step in range(steps))


@dataclass
class RunState:
    first_epochs: int  # train.epochs when the run began
    step: int = 0
    val: Score | None = None  # of the weights at `step`, once they have been evaluated
    val_ema: Score | None = None
    best: Score | None = None
    best_weights: str = "model"  # the entry of best.pt that scored `best`
    ips: float = 0.0
    setups: list[dict[str, Any]] = field(default_factory=list)  # how the steps were computed, each `from_step` on
    seconds: float = 0.0  # of training, evaluations included, summed over resumes
    scores: list[float] = field(default_factory=list)  # top1() at each scheduled evaluation
    hardware: str | None = None  # that `ips` was measured on
    timed: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the steps and seconds behind `ips`
    inputs: dict[str, Any] = field(default_factory=dict)  # see training/inputs.py

    def top1(self) -> float | None:
        """Of the weights at `step` or of their moving average, whichever is higher."""
        return max((score.top1 for score in (self.val, self.val_ema) if score and score.is_finite), default=None)

    def forget_scores(self) -> None:
        self.val, self.val_ema, self.best, self.scores = None, None, None, []

    def note_setup(self, train_step: TrainStep) -> None:
        """Records how steps are computed, since a resume may change that and config.yaml shows only the latest."""
        config, world = train_step.config, train_step.world
        setup = {
            "backends": train_step.ops.backends(),
            "device": world.device.type,
            "ranks": world.size,
            "train.accumulate": config.train.accumulate,
            "cuda_graph": config.cuda_graph,
            "compile": config.compile,
        }
        if not self.setups or self.setups[-1] | setup != self.setups[-1]:
            self.setups.append({"from_step": self.step, **setup})
        hardware = hardware_of(world.device, world.size)
        if hardware != self.hardware or self.setups[-1]["from_step"] == self.step:
            self.hardware, self.timed = hardware, [0.0, 0.0]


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


def restore(saved: Checkpoint, train_step: TrainStep, loaders: DataLoaders) -> RunState:
    """There is no RNG state to restore: all randomness is derived from the seed and the step."""
    world = train_step.world
    meter = {name: total * world.is_main for name, total in saved["meter"].items()}  # only the ranks' sum is ever read
    train_step.load_state_dict(saved | {"meter": meter})
    if len(saved["rank_statistics"]) == world.size:
        train_step.statistics.load(saved["rank_statistics"][world.rank])
    loaders.restore_damage(saved["damaged"])
    state = run_state_of(saved)
    # An op that is newer than the checkpoint ran as stock PyTorch.
    stock = dict.fromkeys(train_step.ops.choices, "reference")
    state.setups = [setup | {"backends": stock | setup["backends"]} for setup in state.setups]
    return state


def run_state_of(saved: Checkpoint) -> RunState:
    # The first release saved no training time, so it is worked out from the throughput.
    estimate = saved["ips"] and saved["step"] * saved["config"]["train"]["batch_size"] / saved["ips"]
    values = {each.name: saved[each.name] for each in dataclasses.fields(RunState) if each.name in saved}
    scores: dict[str, Any] = {name: saved[name] and Score(**saved[name]) for name in ("val", "val_ema", "best")}
    if scores["best"] and not scores["best"].is_finite:  # the first release let such a score be the best
        scores["best"] = None
    return RunState(**{"seconds": estimate, **values, **scores})

"""Whether a command may resume from a checkpoint."""

from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import stretched_schedule
from halfstep.engine.config.schedule import Schedule
from halfstep.engine.config.settings import flatten, typed
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.runtime.errors import UserError

# These change how or where a run is computed, and not what.
MAY_CHANGE = (
    *("ops.", "device", "cuda_graph", "compile", "train.accumulate", "train.max_steps", "precision.max_skips"),
    *("data.root", "data.workers", "data.max_damaged", "log.", "audit.", "profile.", "checkpoint.", "run."),
)
_LENGTH = ("train.epochs", "optim.milestones", "optim.warmup_epochs")


def check_resumable(config: Config, data: Dataset, saved: Checkpoint) -> None:
    """Refuses any change to what is being trained. Gives `config` the schedule that the run began with."""
    before = typed(saved["config"])
    # Another epoch count stretches only a new run's schedule.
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
    old, new = (
        Schedule.of(each.train, each.optim, each.ema, images // each.train.batch_size) for each in (before, now)
    )
    return all(old.lr(step) == new.lr(step) for step in range(steps))

"""The trainer: config, step, loop, ranks, checkpoints and reporting. docs/architecture.md has its layers."""

import shlex
from collections.abc import Sequence
from typing import Any

from halfstep.engine.reporting.callbacks import Callback, Run, checked_callbacks
from halfstep.engine.runtime.errors import Interrupted, UserError

__all__ = ["Callback", "Interrupted", "Run", "UserError", "train"]


def train(
    overrides: str | Sequence[str] = (),
    *,
    model: Any = None,
    train_set: Any = None,
    val_set: Any = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any] | None:
    """Does what `halfstep OVERRIDES` does, optionally with your nn.Module and Datasets. See docs/python.md.

    Returns the contents of result.json, or None after a dry run or at run.time_limit_minutes.
    """
    from halfstep.engine.config.overrides import Composed, composed

    if not isinstance(overrides, Composed):
        words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
        has_data = train_set is not None or val_set is not None
        overrides = composed(words, defaults=["data=custom"] * has_data)
    config, parts = overrides.config, {"model": model, "train_set": train_set, "val_set": val_set}
    brought = [name for name, part in parts.items() if part is not None] + ["callbacks"] * bool(callbacks)
    if brought and (config.mode == "eval" or config.run.dry):
        raise UserError(f"{brought[0]} is for training, and does not go with mode=eval or a dry run.")

    # Imported after the config is checked, so that a typo does not wait for torch to load.
    from halfstep.engine.runtime.global_state import restored_afterwards

    with restored_afterwards():  # around these too, since importing rich draws a random number
        from halfstep.engine.evaluation import evaluate
        from halfstep.engine.evaluation.settings import given_keys
        from halfstep.engine.training.run import dry_run, run

        given = given_keys(overrides)
        if config.run.dry:
            dry_run(config, given)
            return None
        if config.mode == "eval":
            return evaluate(config, overrides)
        return run(config, given, **parts, callbacks=checked_callbacks(callbacks, config.callbacks), stop=Interrupted)

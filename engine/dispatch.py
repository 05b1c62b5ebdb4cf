"""Starts the job that a config asks for. The command line, sweeps and `engine.train` all come through here."""

from collections.abc import Sequence
from typing import Any

from halfstep.engine.config import Config
from halfstep.engine.reporting.callbacks import Callback, checked_callbacks
from halfstep.engine.runtime.ending import Ending
from halfstep.engine.runtime.errors import UserError


def run_job(config: Config, overrides: Sequence[str], callbacks: Sequence[Callback] = (), **parts: Any) -> Ending:
    """`overrides` tell which settings are the user's own. `parts` are their `model`, `train_set` and `val_set`."""
    brought = [name for name, part in (parts | {"callbacks": callbacks or None}).items() if part is not None]
    if brought and (config.mode == "eval" or config.run.dry):
        raise UserError(f"{brought[0]} is for training, and does not go with mode=eval or a dry run.")

    # Imported after the config is checked, so that a typo does not wait for torch to load.
    from halfstep.engine.runtime.global_state import restored_afterwards

    with restored_afterwards():  # around these too, since importing rich draws a random number
        from halfstep.engine.evaluation import evaluate
        from halfstep.engine.evaluation.settings import given_keys
        from halfstep.engine.training.own_parts import OwnParts
        from halfstep.engine.training.run import dry_run, run

        if config.run.dry:
            dry_run(config, given_keys(overrides))
            return Ending()
        if config.mode == "eval":
            return Ending(evaluate(config, overrides))
        return run(config, given_keys(overrides), OwnParts(**parts), checked_callbacks(callbacks, config.callbacks))

"""The trainer: config, step, loop, ranks, checkpoints and reporting. docs/design/architecture.md has its layers."""

import shlex
from collections.abc import Sequence
from typing import Any

from halfstep.engine.reporting.callbacks import Callback, Run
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
    """Does what `halfstep OVERRIDES` does, optionally with your nn.Module and Datasets. See docs/reference/python.md.

    Returns the contents of result.json, or None after a dry run or at run.time_limit_minutes.
    """
    from halfstep.engine.config.overrides import composed
    from halfstep.engine.dispatch import run_job

    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    has_data = train_set is not None or val_set is not None
    config, words = composed(words, defaults=["data=custom"] if has_data else [])
    ending = run_job(config, words, callbacks, model=model, train_set=train_set, val_set=val_set)
    if ending.signal:
        raise Interrupted(128 + ending.signal)
    return ending.result

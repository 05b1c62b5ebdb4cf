"""What a run saves. docs/runs.md describes the format."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from engine.config import Config
from engine.files import atomic_write
from engine.meter import Score
from engine.step import Learner

FORMAT = 1


def snapshot(
    learner: Learner, config: Config, classes: list[str], step: int, val: Score, best: Score
) -> dict[str, Any]:
    return learner.state_dict() | {
        "format": FORMAT,
        "classes": classes,
        "config": dataclasses.asdict(config),
        "step": step,
        "val": dataclasses.asdict(val),
        "best": dataclasses.asdict(best),
    }


def save(state: dict[str, Any], paths: Sequence[Path]) -> None:
    # Through memory, since torch.save reports a full disk as an error of its own that does not say so.
    serialised = io.BytesIO()
    torch.save(state, serialised)
    for path in paths:
        with atomic_write(path) as file:
            file.write(serialised.getbuffer())

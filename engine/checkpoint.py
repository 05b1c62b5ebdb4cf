"""What a run saves. docs/runs.md describes the format."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from engine.config import Config
from engine.files import atomic_write
from engine.meter import Score
from engine.step import Learner

FORMAT = 1


def snapshot(
    learner: Learner, config: Config, classes: list[str], step: int, val: Score, best: Score
) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "classes": classes,
        "config": dataclasses.asdict(config),
        "step": step,
        "model": dict(learner.model.state_dict()),
        "optimizer": learner.updater.optimizer.state_dict(),
        "scaler": learner.updater.scaler_state(),
        "val": dataclasses.asdict(val),
        "best": dataclasses.asdict(best),
    }
    # Plain contiguous CPU tensors open anywhere, and convert to any other format.
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True), state
    )


def save(state: dict[str, Any], paths: Sequence[Path]) -> None:
    # Through memory, since torch.save reports a full disk as an error of its own that does not say so.
    serialised = io.BytesIO()
    torch.save(state, serialised)
    for path in paths:
        with atomic_write(path) as file:
            file.write(serialised.getbuffer())

"""How far a run has come, and how all its parts go into a checkpoint and come back."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.meter import Score
from halfstep.engine.train_step.step import TrainStep


@dataclass
class RunState:
    first_epochs: int  # train.epochs when the run began
    step: int = 0
    val: Score | None = None  # of the weights at `step`, once they have been evaluated
    val_ema: Score | None = None
    best: Score | None = None
    ips: float = 0.0
    setups: list[dict[str, Any]] = field(default_factory=list)  # how the steps were computed, each `from_step` on

    def note_setup(self, train_step: TrainStep) -> None:
        """A resume may change all of these, and config.yaml shows only the latest."""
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


def snapshot(state: RunState, train_step: TrainStep, loaders: DataLoaders, curves: dict[str, int]) -> Checkpoint:
    """All ranks call this together."""
    with train_step.statistics.averaged(train_step.world) as rank_statistics:
        weights = train_step.state_dict()
    meters = train_step.world.gather(weights["meter"])
    return {
        **weights,
        **dataclasses.asdict(state),
        "meter": {name: sum(meter[name] for meter in meters) for name in meters[0]},
        "rank_statistics": rank_statistics,
        "classes": loaders.data.classes,
        "config": dataclasses.asdict(train_step.config),
        "data_fingerprint": loaders.data.fingerprint,
        "damaged": {"train": dict(loaders.train_damage.known), "val": dict(loaders.val_damage.known)},
        "curves": curves,
    }


def restore(saved: Checkpoint, train_step: TrainStep, loaders: DataLoaders) -> RunState:
    """There is no random state to restore: every draw follows from the seed and the step."""
    world = train_step.world
    meter = {name: total * world.is_main for name, total in saved["meter"].items()}  # only the ranks' sum is ever read
    train_step.load_state_dict(saved | {"meter": meter})
    if len(saved["rank_statistics"]) == world.size:
        train_step.statistics.load(saved["rank_statistics"][world.rank])
    loaders.train_damage.record(saved["damaged"]["train"])
    loaders.val_damage.record(saved["damaged"]["val"])
    val, val_ema, best = (saved[name] and Score(**saved[name]) for name in ("val", "val_ema", "best"))
    # An op that is newer than the checkpoint ran as stock PyTorch.
    stock = dict.fromkeys(train_step.ops.choices, "reference")
    setups = [setup | {"backends": stock | setup["backends"]} for setup in saved["setups"]]
    return RunState(saved["first_epochs"], saved["step"], val, val_ema, best, saved["ips"], setups)

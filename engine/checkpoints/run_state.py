"""How far a run has come, and how all its parts go into a checkpoint and come back."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.loading.loaders import Feed
from halfstep.engine.train_step.meter import Score
from halfstep.engine.train_step.step import Learner


@dataclass
class RunState:
    first_epochs: int  # train.epochs when the run began
    step: int = 0
    val: Score | None = None  # of the weights at `step`, once they have been evaluated
    val_ema: Score | None = None
    best: Score | None = None
    ips: float = 0.0
    setups: list[dict[str, Any]] = field(default_factory=list)  # how the steps were computed, each `from_step` on

    def note_setup(self, learner: Learner) -> None:
        """A resume may change all of these, and config.yaml shows only the latest."""
        config, world = learner.config, learner.world
        setup = {
            "backends": learner.ops.backends(),
            "device": world.device.type,
            "ranks": world.size,
            "train.accumulate": config.train.accumulate,
            "cuda_graph": config.cuda_graph,
            "compile": config.compile,
        }
        if not self.setups or self.setups[-1] | setup != self.setups[-1]:
            self.setups.append({"from_step": self.step, **setup})


def snapshot(state: RunState, learner: Learner, feed: Feed, curves: dict[str, int]) -> Checkpoint:
    """All ranks call this together."""
    with learner.statistics.averaged(learner.world) as rank_statistics:
        weights = learner.state_dict()
    meters = learner.world.gather(weights["meter"])
    return {
        **weights,
        **dataclasses.asdict(state),
        "meter": {name: sum(meter[name] for meter in meters) for name in meters[0]},
        "rank_statistics": rank_statistics,
        "classes": feed.data.classes,
        "config": dataclasses.asdict(learner.config),
        "data_fingerprint": feed.data.fingerprint,
        "damaged": {"train": dict(feed.train_damage.known), "val": dict(feed.val_damage.known)},
        "curves": curves,
    }


def restore(saved: Checkpoint, learner: Learner, feed: Feed) -> RunState:
    """There is no random state to restore: every draw follows from the seed and the step."""
    world = learner.world
    meter = {name: total * world.is_main for name, total in saved["meter"].items()}  # only the ranks' sum is ever read
    learner.load_state_dict(saved | {"meter": meter})
    if len(saved["rank_statistics"]) == world.size:
        learner.statistics.load(saved["rank_statistics"][world.rank])
    feed.train_damage.record(saved["damaged"]["train"])
    feed.val_damage.record(saved["damaged"]["val"])
    val, val_ema, best = (saved[name] and Score(**saved[name]) for name in ("val", "val_ema", "best"))
    # An op that is newer than the checkpoint ran as stock PyTorch.
    stock = dict.fromkeys(learner.ops.choices, "reference")
    setups = [setup | {"backends": stock | setup["backends"]} for setup in saved["setups"]]
    return RunState(saved["first_epochs"], saved["step"], val, val_ema, best, saved["ips"], setups)

"""Ranks a run's weights against their moving average, and one evaluation against another."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.meter import Score


@dataclass(frozen=True)
class Ranking:
    best_by: str = "top1"
    target_top1: float | None = None

    def better_of(self, val: Score, val_ema: Score | None) -> tuple[str, Score]:
        """The entry of a checkpoint that scored better, `model` or `ema`, and its score. A tie goes to `model`."""
        if val_ema and self._merit(val_ema) > self._merit(val):
            return "ema", val_ema
        return "model", val

    def beats_best(self, state: RunState) -> bool:
        """Whether the latest evaluation is the run's best."""
        assert state.val
        _, score = self.better_of(state.val, state.val_ema)
        return state.best is None or self._merit(score) > self._merit(state.best)

    def _merit(self, score: Score) -> tuple[bool, bool, float]:
        """The target comes first, so that a run that stops there leaves weights that reach it, whatever `best_by`."""
        reaches_target = self.target_top1 is not None and score.is_finite and score.top1 >= self.target_top1
        accuracy = -1 if score.has_exploded else getattr(score, self.best_by) or 0
        return reaches_target, score.is_finite, accuracy


def better_entry(saved: Checkpoint) -> str:
    """`ema` if a checkpoint holds a moving average that scored better than its `model` entry, otherwise `model`."""
    if not all(saved.get(key) for key in ("ema", "val", "val_ema")):
        return "model"
    settings = saved.get("config", {})
    best_by = settings.get("checkpoint", {}).get("best_by", "top1")
    ranking = Ranking(best_by, settings.get("train", {}).get("target_top1"))
    entry, _ = ranking.better_of(Score(**saved["val"]), Score(**saved["val_ema"]))
    return entry


def served_by_best(folder: Path) -> tuple[str, Score] | None:
    """The entry that a run's best.pt is served by, and its score. None if the file is lost."""
    try:
        saved = checkpoint.read(folder / "checkpoints" / "best.pt")
    except UserError:
        return None
    entry = better_entry(saved)
    score = saved.get("val_ema" if entry == "ema" else "val")
    return (entry, Score(**score)) if score else None

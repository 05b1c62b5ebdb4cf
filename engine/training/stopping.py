"""When a run's scores end it before its schedule does."""

from typing import Any

from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.config import TrainConfig


def stop_reason(train: TrainConfig, state: RunState) -> str | None:
    """The setting that ends the run here. It follows from the saved state, so every rank and resume agrees."""
    top1, scores = state.top1(), state.scores
    if top1 is None:
        return None
    if train.target_top1 and top1 >= train.target_top1:
        return "target_top1"
    if train.patience and scores and len(scores) - 1 - scores.index(max(scores)) >= train.patience:
        return "patience"
    return None


def describe_stop(train: TrainConfig, result: dict[str, Any]) -> str:
    """Empty for a run that had no target, and went to its end."""
    if target := result["target"]:
        whose = " with the moving average" if target["weights"] == "ema" else ""
        return (
            f"reached {target['top1']:g}% top-1{whose} in {target['minutes']:.2f} minutes: "
            f"{target['epochs']:.3g} epochs, {target['images']:,} images"
        )
    parts = []
    if result["stopped_by"] == "patience":
        parts.append(f"stopped early: no gain in {train.patience} evaluations")
    if result["stopped_by"] == "callback":
        parts.append("stopped early: a callback asked for it")
    if train.target_top1:
        parts.append(f"did not reach train.target_top1={train.target_top1}")
    return "; ".join(parts)

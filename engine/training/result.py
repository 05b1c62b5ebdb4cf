"""What a run ends with: its result.json, its last line, and the weights in its model."""

from pathlib import Path
from typing import Any

from halfstep.engine.reporting.summary import what_ran
from halfstep.engine.train_step.step import TrainStep, load_weights
from halfstep.engine.training.trainer import Trainer


def result_of(trainer: Trainer) -> dict[str, Any]:
    state, loaders = trainer.state, trainer.loaders
    assert state.val
    assert state.best
    ema = state.val_ema if state.val_ema and state.val_ema.is_finite else None
    last_weights, _ = trainer.ranking.better_of(state.val, state.val_ema)
    return {
        **state.val.fields(),
        "ema_top1": ema and ema.top1,
        "ema_top5": ema and ema.top5,
        "last_weights": last_weights,
        "best_weights": state.best_weights,
        "best_top1": state.best.top1,
        "best_balanced_top1": state.best.balanced_top1,
        "train_images": len(loaders.data.train),
        "damaged_train_images": len(loaders.train_damage.known),
        "damaged_val_images": len(loaders.val_damage.known),
        "copied_val_images": loaders.data.left_out,
        "num_classes": len(loaders.data.classes),
        "steps": state.step,
        "skipped_steps": trainer.train_step.updater.scaler_state().get("skipped_steps", 0),
        "ips": state.ips,
        "train_seconds": state.seconds,
        "stopped_by": trainer.stopped_by(),
        "target": _target(trainer, last_weights),
        "hardware": state.hardware,
        "cuda_graph": trainer.stepper.replays_cuda_graph,
        "setups": state.setups,
        **what_ran(trainer.train_step.ops, trainer.world.size, trainer.kernels.auditor.passed),
    }


def last_line(result: dict[str, Any], best_by: str, folder: Path) -> str:
    merit = "top-1" if best_by == "top1" else "balanced top-1"
    skipped = result["skipped_steps"]
    skips = f", {skipped:,} of {result['steps']:,} steps skipped" if skipped else ""
    averaged = f" ({result['ema_top1']:.2f}% with the moving average)" if result["last_weights"] == "ema" else ""
    whose = " with the moving average" if result["best_weights"] == "ema" else ""
    return (
        f"done: top-1 {result['top1']:.2f}%{averaged}, {result['ips']:,.0f} images/s{skips}. "
        f"The best {merit} is {result[f'best_{best_by}']:.2f}%{whose}, in {folder / 'checkpoints' / 'best.pt'}"
    )


def leave_average_in_model(train_step: TrainStep) -> None:
    """For a caller who keeps the model. All ranks call this together, after the last save."""
    with train_step.statistics.averaged(train_step.world):
        average = train_step.state_dict()["ema"]
    load_weights(train_step.model, average)


def _target(trainer: Trainer, weights: str) -> dict[str, Any] | None:
    """What it took to reach train.target_top1, if the run did."""
    state, sampler, target = trainer.state, trainer.loaders.sampler, trainer.config.train.target_top1
    if trainer.stopped_by() != "target_top1":
        return None
    return {
        "top1": target,
        "weights": weights,
        "minutes": state.seconds / 60,
        "epochs": state.step / sampler.steps_per_epoch,
        "images": state.step * sampler.batch_size,
    }

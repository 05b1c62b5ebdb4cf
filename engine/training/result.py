"""The contents of a run's result.json."""

from typing import Any

from halfstep.engine.reporting.summary import what_ran
from halfstep.engine.training.trainer import Trainer


def result_of(trainer: Trainer) -> dict[str, Any]:
    state, loaders = trainer.state, trainer.loaders
    assert state.val
    assert state.best
    return {
        **state.val.fields(),
        "ema_top1": state.val_ema and state.val_ema.top1,
        "ema_top5": state.val_ema and state.val_ema.top5,
        "best_top1": state.best.top1,
        "train_images": len(loaders.data.train),
        "damaged_train_images": len(loaders.train_damage.known),
        "damaged_val_images": len(loaders.val_damage.known),
        "num_classes": len(loaders.data.classes),
        "steps": state.step,
        "skipped_steps": trainer.train_step.updater.scaler_state().get("skipped_steps", 0),
        "ips": state.ips,
        "cuda_graph": trainer.stepper.replays_cuda_graph,
        "setups": state.setups,
        **what_ran(trainer.train_step.ops, trainer.world.size, trainer.auditor.passed),
    }

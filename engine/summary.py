"""What a run says of itself: its opening lines, and result.json."""

from typing import Any

import torch

from engine.loop import Loop
from engine.precision import is_emulated


def introduction(loop: Loop) -> str:
    config, world, data = loop.config, loop.world, loop.feed.data
    emulated = " (emulated)" if is_emulated(world.device, loop.learner.dtype) else ""
    scaled = config.optim.lr != config.recipe.lr
    lines = {
        "model": f"{config.model.name} in {config.precision.name}{emulated} on {device_name(world.device)}",
        "ops": ", ".join(f"{op}: {backend}" for op, backend in loop.learner.ops.backends().items()),
        "data": f"{data.description}: {len(data.train):,} training and {len(data.val):,} validation images, "
        f"{len(data.classes):,} classes, {config.data.image_size} px",
        "batch": f"{config.train.batch_size} = {world.size} rank{'s' * (world.size > 1)} × "
        f"{config.train.accumulate} accumulated × {loop.feed.sampler.micro_batch_size} images",
        "lr": f"{config.optim.lr:g}, {config.optim.schedule} schedule over {config.train.epochs} epochs"
        + f" (recipe={config.recipe.name} has {config.recipe.lr:g} at batch {config.recipe.batch_size})" * scaled,
        "folder": f"{loop.folder}" + f", going on from step {loop.state.step}" * (loop.state.step > 0),
    }
    return "\n".join(f"{label:<7}{text}" for label, text in lines.items())


def result_of(loop: Loop) -> dict[str, Any]:
    state, feed = loop.state, loop.feed
    assert state.val
    assert state.best
    return {
        "top1": state.val.top1,
        "top5": state.val.top5,
        "loss": state.val.loss,
        "correct1": state.val.correct1,
        "correct5": state.val.correct5,
        "best_top1": state.best.top1,
        "train_images": len(feed.data.train),
        "val_images": state.val.images,
        "damaged_train_images": len(feed.train_damage.known),
        "damaged_val_images": len(feed.val_damage.known),
        "num_classes": len(feed.data.classes),
        "steps": state.step,
        "skipped_steps": loop.learner.updater.scaler_state().get("skipped_steps", 0),
        "ips": state.ips,
        "backends": loop.learner.ops.backends(),
        "cuda_graph": loop.stepper.replays_cuda_graph,
        "audit": "passed" if loop.auditor.passed else None,
        "ranks": loop.world.size,
        "device": device_name(loop.world.device),
        "torch": str(torch.__version__),
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

"""What a run says of itself: its opening lines, and result.json."""

import math
from typing import Any

import torch

from halfstep.engine.config import Config
from halfstep.engine.config.recipe import needs_warmup, scaled_lr
from halfstep.engine.runtime.precision import is_emulated
from halfstep.engine.training.trainer import Trainer
from halfstep.ops.tiles import multiprocessors

# For each multiprocessor: about one image. With far fewer, the late stages have too few tiles to go round.
FILLING_PIXELS = 0.9 * 224 * 224


def introduction(loop: Trainer, weights: str | None) -> str:
    """`weights` says where a new run's came from."""
    config, world, data = loop.config, loop.world, loop.loaders.data
    emulated = " (emulated)" if is_emulated(world.device, loop.train_step.dtype) else ""
    if config.recipe.name == "finetune" and not config.model.weights:
        weights = "random, although recipe=finetune is meant to start from model.weights"
    lines = {
        "model": f"{config.model.name} in {config.precision.name}{emulated} on {device_name(world.device)}",
        "start": weights,
        "ops": ", ".join(f"{op}: {backend}" for op, backend in loop.train_step.ops.backends().items()),
        "conv": convs.summary if (convs := loop.train_step.ops.convs) else None,
        "data": f"{data.description}: {len(data.train):,} training and {len(data.val):,} validation images, "
        f"{len(data.classes):,} classes, {config.data.image_size} px",
        "batch": f"{config.train.batch_size} = {world.size} rank{'s' * (world.size > 1)} × "
        f"{config.train.accumulate} accumulated × {loop.loaders.sampler.micro_batch_size} images",
        "note": _small_batch_note(loop),
        "lr": _describe_rate(config),
        "folder": f"{loop.folder}" + f", going on from step {loop.state.step}" * (loop.state.step > 0),
    }
    return "\n".join(f"{label:<7}{text}" for label, text in lines.items() if text)


def _small_batch_note(loop: Trainer) -> str | None:
    device, config = loop.world.device, loop.config
    if device.type != "cuda":
        return None
    return batch_advice(
        config, loop.loaders.sampler.micro_batch_size, len(loop.loaders.data.train), multiprocessors(device)
    )


def batch_advice(config: Config, images: int, train_images: int, units: int) -> str | None:
    """For a GPU of so many multiprocessors that gets `images` at a time. A rule of thumb, and no measurement."""
    times = 2 ** math.ceil(math.log2(FILLING_PIXELS * units / (images * config.data.image_size**2)))
    if times <= 2 or config.train.batch_size * times > train_images // 100:  # a small dataset needs its steps more
        return None
    if config.train.accumulate > 1:
        fix = "lower train.accumulate"
    else:
        fix = f"train.batch_size={config.train.batch_size * times} would, and the recipe's rate follows it"
    return f"{images} images at a time are likely too few to fill this GPU. If memory allows, {fix}"


def _describe_rate(config: Config) -> str:
    optim, recipe = config.optim, config.recipe
    text = f"{optim.lr:g} with {optim.name}, {optim.schedule} schedule over {config.train.epochs} epochs"
    if optim.lr == scaled_lr(config) != recipe.lr:
        text += f", rescaled from recipe={recipe.name}'s {recipe.lr:g} at batch {recipe.batch_size}"
    if optim.warmup_epochs:
        text += f", warm-up for {optim.warmup_epochs:.3g} epochs" + " because of the larger batch" * needs_warmup(
            config
        )
    return text


def result_of(loop: Trainer) -> dict[str, Any]:
    state, loaders = loop.state, loop.loaders
    assert state.val
    assert state.best
    return {
        "top1": state.val.top1,
        "top5": state.val.top5,
        "loss": state.val.loss,
        "correct1": state.val.correct1,
        "correct5": state.val.correct5,
        "ema_top1": state.val_ema and state.val_ema.top1,
        "ema_top5": state.val_ema and state.val_ema.top5,
        "best_top1": state.best.top1,
        "train_images": len(loaders.data.train),
        "val_images": state.val.images,
        "damaged_train_images": len(loaders.train_damage.known),
        "damaged_val_images": len(loaders.val_damage.known),
        "num_classes": len(loaders.data.classes),
        "steps": state.step,
        "skipped_steps": loop.train_step.updater.scaler_state().get("skipped_steps", 0),
        "ips": state.ips,
        "backends": loop.train_step.ops.backends(),
        "conv_choices": convs.table if (convs := loop.train_step.ops.convs) else None,
        "cuda_graph": loop.stepper.replays_cuda_graph,
        "audit": "passed" if loop.auditor.passed else None,
        "ranks": loop.world.size,
        "device": device_name(loop.world.device),
        "setups": state.setups,
        "torch": str(torch.__version__),
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

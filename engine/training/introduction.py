"""A run's opening lines."""

from halfstep.data.batches import BatchSource, TrainImages
from halfstep.data.images.value_range import describe_range
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import describe_rate
from halfstep.engine.config.schedule import image_size
from halfstep.engine.loading.balance import imbalance_warning
from halfstep.engine.loading.datasets import describe_left_out
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.loading.resizing import describe_resizing
from halfstep.engine.reporting.summary import batch_advice, header
from halfstep.engine.runtime.text import counted
from halfstep.engine.train_step.opset import OpSet
from halfstep.ops.tiles import multiprocessors

FAR_SMALLER = 3  # times, along a side


def introduction(
    config: Config, loaders: DataLoaders, ops: OpSet, step: int, sources: dict[str, str | None], val: str
) -> str:
    """`sources` has the lines on the initial weights and the teacher, and `val` that on the validation crops."""
    train, world, data = config.train, loaders.world, loaders.data
    images, advice = loaders.sampler.micro_batch_size, None
    if world.device.type == "cuda":
        advice = batch_advice(train, config.data.image_size, images, len(data.train), multiprocessors(world.device))
    each_size = dict.fromkeys(image_size(config.data, epoch) for epoch in range(train.epochs))
    sizes = ", then ".join(map(str, each_size)) + " px"
    if config.data.eval_size != config.data.image_size:
        sizes += f", validated at {config.data.eval_size} px"
    folder = config.run.dir or "a new one under runs/"
    lines = {
        "data": f"{data.description}: {len(data.train):,} training and {len(data.val):,} validation images, "
        f"{len(data.classes):,} classes, {sizes}",
        "size": _enlargement_advice(data.train, config),
        "resize": describe_resizing(data.train, config, world.device),
        "val": val,
        "batch": f"{train.batch_size} = {counted(world.size, 'rank')} × {train.accumulate} accumulated × "
        f"{images} images, {counted(loaders.sampler.steps_per_epoch, 'step')} an epoch",
        "note": advice,
        "labels": imbalance_warning(data.labels, data.classes) if train.balance == "none" else None,
        "copies": describe_left_out(data.left_out),
        "values": describe_range(config.data.value_range),
        "lr": describe_rate(config),
        "folder": f"{folder}, resuming from step {step}" if step else folder,
    }
    return header(config.model.architecture, config.precision.name, ops, sources, lines)


def _enlargement_advice(images: BatchSource, config: Config) -> str | None:
    side = images.typical_side() if isinstance(images, TrainImages) else None
    if side is None or FAR_SMALLER * side > config.data.image_size:
        return None
    return (
        f"the images are about {side} px, far smaller than the {config.data.image_size} px crop. "
        "To train from scratch on small images, use recipe=cifar model=resnet20"
    )

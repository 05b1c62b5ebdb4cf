"""What a run is given that its settings only name: the pixels, the initial weights, the teacher and the user's model.

A checkpoint records them, so that its folder never answers for another experiment.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from halfstep.data.batches import BatchSource, TrainImages
from halfstep.data.images.summaries import changed_rows, compared_samples, has_checksums, summarise
from halfstep.data.sampler import Request, TrainSampler
from halfstep.data.user.dataset import UserImages
from halfstep.engine.checkpoints import own_model
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.checkpoints.resume import has_other_validation_set
from halfstep.engine.config import ModelConfig
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.modes import start_training
from halfstep.engine.training.setup import Start
from halfstep.engine.weights import Weights, open_weights
from halfstep.engine.weights.teacher import teacher_digest

Inputs = dict[str, Any]


def checked_inputs(loaders: DataLoaders, start: Start, model: nn.Module | None, folder: Path) -> Inputs:
    """Refuses others than a resumed run was trained from, and gives the user's `model` its weights. For all ranks."""
    saved = start.saved
    inputs = loaders.world.on_main(lambda: _checked_images(loaders, saved, folder))
    inputs |= loaders.world.on_main(lambda: _checked_weights(start.config.model, saved, folder))
    inputs["left_to_weights"] = (saved["inputs"] if saved else {}).get("left_to_weights", list(start.left_to_weights))
    inputs["teacher"] = loaders.world.on_main(lambda: _checked_teacher(start.teacher, saved, folder))
    if model is not None:
        inputs["model"] = loaders.world.on_all(lambda: _checked_model(model, loaders, saved, folder))
    return inputs


def _checked_images(loaders: DataLoaders, saved: Checkpoint | None, folder: Path) -> Inputs:
    data = loaders.data
    if not saved:
        loaders.check_classes()
    train = summarise(data.train)
    inputs: Inputs = {"train": torch.from_numpy(train), "val": torch.from_numpy(summarise(data.val))}
    sides = _smaller_sides(data.train)
    if saved and (before := saved["inputs"].get("smaller_sides", [])) != sides:
        raise UserError(
            f"{folder} holds a run that reads {_describe_sides(before)}, and with this data it would read "
            f"{_describe_sides(sides)}.\nResume it on a pack with the same --max-short-side, or choose another run.dir."
        )
    inputs["smaller_sides"] = sides
    if not saved or not saved["inputs"]:
        return inputs
    if changed := _changed_training_image(loaders, saved, train):
        raise UserError(
            f"{folder} holds a run on other training images: {changed} has changed.\n"
            "Put them back to resume it, or choose another run.dir."
        )
    is_unknown = isinstance(data.train, UserImages) and not has_checksums(train)
    if is_unknown and has_other_validation_set(saved, data, inputs):
        raise UserError(
            f"{folder} holds a run with another val_set, and train_set gives other pixels at every call, so this may "
            "be another fold.\nPut val_set back to resume it, or choose another run.dir."
        )
    return inputs


def _smaller_sides(source: BatchSource) -> list[int]:
    """Which of a pack's smaller sizes the run reads. A summary covers only the largest."""
    if not isinstance(source, TrainImages):
        return []
    sides = (source.split.smaller_side_for(size) for size in (*source.sizes, source.size))
    return sorted({side for side in sides if side})


def _describe_sides(sides: list[int]) -> str:
    return f"smaller copies of {' and '.join(map(str, sides))} px" if sides else "no smaller copies of its images"


def _changed_training_image(loaders: DataLoaders, saved: Checkpoint, summary: np.ndarray) -> str | None:
    """A file that has been damaged or repaired is no change. The rows of damaged ones are cleared in `summary`."""
    source, damaged = loaders.data.train, saved["damaged"]["train"]
    samples = compared_samples(len(source))
    rows = changed_rows(saved["inputs"]["train"].numpy(), summary).tolist()
    if not isinstance(source, TrainImages):
        return f"item {samples[rows[0]]} of train_set" if rows else None
    rows = [row for row in rows if samples[row] not in damaged]
    if rows and damaged:  # the user may have repaired those that the run has yet to meet too
        was_drawn = _drawn(loaders.sampler, saved["step"])
        rows = [row for row in rows if was_drawn[samples[row]]]
    for row in rows:
        if source.first_readable([samples[row]]) is not None:
            return source.split.name(samples[row])
        summary[row] = np.nan
    return None


def _drawn(sampler: TrainSampler, steps: int) -> np.ndarray:
    was_drawn = np.zeros(sampler.images, bool)
    for request in dataclasses.replace(sampler, rank=0, ranks=1, accumulate=1).requests(range(steps)):
        was_drawn[request.samples] = True
    return was_drawn


def _checked_weights(chosen: ModelConfig, saved: Checkpoint | None, folder: Path) -> Inputs:
    """The digest and the classes of the weights that the run began with, if they came from a file.

    A resume does not need that file.
    """
    before = {key: saved["inputs"].get(key) if saved else None for key in ("weights", "classes_of_weights")}
    if not _is_there(chosen.weights) or (saved and not before["weights"]):
        return before
    assert chosen.weights
    options: dict[str, Any] = {"ema": chosen.use_ema, "prefix": chosen.weights_prefix}
    has_lost_classes = bool(chosen.classes) and not _is_there(chosen.classes)
    options["classes_file"] = None if has_lost_classes else chosen.classes
    weights = open_weights(chosen.weights, architecture=chosen.architecture, **options)
    classes = before["classes_of_weights"] if has_lost_classes else weights.classes or []
    now = {"weights": weights.digest(), "classes_of_weights": classes}
    for key, what in (("weights", "other weights"), ("classes_of_weights", "other class names")):
        if before[key] not in (None, now[key]):
            raise UserError(
                f"{folder} holds a run that began with {what} than model.weights={chosen.weights} has now.\n"
                f"Choose another run.dir. To resume that run all the same, move {chosen.weights} away."
            )
    return now


def _is_there(path: str | None) -> bool:
    return bool(path) and Path(str(path)).expanduser().exists()


def _checked_teacher(teacher: Weights | None, saved: Checkpoint | None, folder: Path) -> str | None:
    digest = teacher_digest(teacher) if teacher else None
    if saved and saved["inputs"].get("teacher") != digest:
        before = saved["config"].get("distill", {}).get("teacher")
        had = f"the teacher that {before} held then" if before else "no teacher"
        now = f"{teacher.source} is another" if teacher else "this command names none"
        raise UserError(
            f"{folder} holds a run with {had}, and {now}.\n"
            "Put distill.teacher back as it was to resume it, or choose another run.dir."
        )
    return digest


def _checked_model(model: nn.Module, loaders: DataLoaders, saved: Checkpoint | None, folder: Path) -> dict[str, Any]:
    start_training(model.to(loaders.world.device))  # the mode that its checkpoints are in
    _, height, width, channels = loaders.data.train.load(Request([0], [0])).batch.pixels.shape
    description = own_model.describe(model, (channels, height, width))
    if not saved:
        return description
    if difference := own_model.load_if_same(model, description, saved):
        raise UserError(
            f"{folder}'s checkpoint is of another model: {difference}.\n"
            "Build the model as before to resume it, or choose another run.dir."
        )
    return saved["inputs"].get("model", description)

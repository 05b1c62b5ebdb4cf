"""Fits a run's settings to a model or datasets that the user has brought, and refuses those that need ours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from halfstep.data.index import Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.trace import Trace
from halfstep.data.sampler import Request
from halfstep.data.user.dataset import UserImages, fingerprint_of, is_ready, item_of, stated_classes, stated_labels
from halfstep.data.user.files import copies_among, files_behind, refuse_blank_files
from halfstep.engine.config import OWN_MODEL, AugmentConfig, Config, DataConfig
from halfstep.engine.config.keys import flatten, updated
from halfstep.engine.loading.datasets import Dataset, as_saved, cache_folder, images_of, unseen_samples
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.outputs import logits_of
from halfstep.engine.train_step.step import TrainStep

CUSTOM = "custom"
SPLIT_ADVICE = "To split one, use random_split with generator=torch.Generator().manual_seed(0)."
_ONLY_FOR_OURS = ("model.weights", "model.freeze_backbone", "model.drop_path", "cuda_graph", "train.sync_batch_norm")


@dataclass(frozen=True)
class OwnParts:
    model: Any = None
    train_set: Any = None
    val_set: Any = None

    @property
    def has_data(self) -> bool:
        return self.train_set is not None or self.val_set is not None


def follow_model(config: Config, model: Any) -> Config:
    if model is None:
        return config
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    settings = flatten(config)
    for key in _ONLY_FOR_OURS:
        if settings[key]:
            raise UserError(f"{key} works only with halfstep's own models. Leave it unset with a model of yours.")
    return updated(
        config,
        {
            "model.name": OWN_MODEL + type(model).__name__,
            **dict.fromkeys(("ops.norm", "ops.conv", "ops.input"), "reference"),
            "cuda_graph": False,  # its forward pass may do what a graph would freeze
        },
    )


def follow_datasets(config: Config, parts: OwnParts) -> Config:
    """Items that are float tensors are used as they are, so they set the sizes."""
    if config.data.name != CUSTOM:
        raise UserError(f"data={config.data.name} names other images than train_set and val_set. Leave it out.")
    if parts.train_set is None or parts.val_set is None:
        raise UserError(f"train_set and val_set go together. {SPLIT_ADVICE}")
    (image, _), (val_image, _) = item_of(parts.train_set, 0), item_of(parts.val_set, 0)
    values: dict[str, Any] = {}
    if is_ready(image):
        height, width = image.shape[-2:]
        if height != width and config.augment.cutmix:
            raise UserError(f"augment.cutmix needs square images, and the dataset's are {width}×{height}.")
        if config.distill.teacher:
            raise UserError("distill.teacher normalises the images in its own way, so train_set must not give floats.")
        side = max(height, width)
        values |= {"data.image_size": side, "data.start_size": side, "ops.input": "reference"}
    if is_ready(val_image):
        side = max(val_image.shape[-2:])
        values |= {"data.eval_size": side, "data.eval_resize": side}
    return updated(config, values)


def dataset_of(parts: OwnParts, data: DataConfig, augment: AugmentConfig, *, needs_labels: bool) -> Dataset:
    train_set, val_set = parts.train_set, parts.val_set
    classes, labels = stated_classes(train_set), stated_labels(train_set)
    if classes and stated_classes(val_set) not in (None, classes):
        raise UserError("train_set and val_set have different `classes`, so their labels would not agree.")
    if labels is None and (needs_labels or not classes):
        labels = [item_of(train_set, sample)[1] for sample in range(len(train_set))]
    known = None if labels is None else np.asarray(labels, dtype=np.int64)
    if known is not None and known.min() < 0:
        raise UserError(f"train_set has the label {known.min()}. Labels count from 0.")
    classes = classes or [str(label) for label in range(int(np.max(known)) + 1)]  # type: ignore[arg-type]
    refuse_blank_files(train_set, cache_folder())
    seen = copies_among(val_set, train_set, cache_folder())
    trace = _trace_of(train_set, val_set, known, seen)
    if seen.any():
        val_set = Subset(val_set, unseen_samples(seen, "item 0 of val_set").tolist())
    augmented, cropped = images_of(None, None, data, augment)
    train, val = UserImages(train_set, augmented, len(classes)), UserImages(val_set, cropped, len(classes))
    kind = "used as they are" if is_ready(item_of(train_set, 0)[0]) else "augmented by halfstep"
    train_print, val_print = fingerprint_of(train_set), fingerprint_of(val_set)
    description = f"your {type(train_set).__name__}, {kind}"
    return Dataset(description, classes, train, val, train_print, val_print, known, trace, int(seen.sum()))


def _trace_of(
    train_set: Any, val_set: Any, labels: np.ndarray | None, is_copy: np.ndarray
) -> dict[str, torch.Tensor] | None:
    """Only files can be recognised in another dataset."""
    train, val = files_behind(train_set), files_behind(val_set)
    if not (train and val):
        return None
    if labels is not None:
        train = Split.of(train.root, train.names, labels, train.places, train.archives)
    copies = Contents(val, cache_folder()).records(np.flatnonzero(is_copy))
    return as_saved(Trace.of(train, None, cache_folder()).knowing(copies))


@torch.no_grad()
def check_outputs(train_step: TrainStep, data: Dataset) -> None:
    """A model with too few outputs would otherwise give a NaN loss, and one with too many a wrong confusion matrix."""
    pixels = data.train.load(Request([0, 0], [0, 1])).batch.pixels.to(train_step.world.device)
    with train_step.in_evaluation_mode():
        shape = tuple(logits_of(train_step.model(train_step.normalize(pixels))).shape)
    if shape != (2, len(data.classes)):
        raise UserError(
            f"for 2 images and {len(data.classes)} classes the model must give that many logits, not {shape}."
        )

"""The images to evaluate, labelled with the classifier's own indices."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from halfstep.data.augment.crops import mean_colour
from halfstep.data.batches import BatchSource, EvalImages, SyntheticImages
from halfstep.data.errors import DataError
from halfstep.data.images.value_range import check_range, sample_extents
from halfstep.data.readers.settings import KEYS, Reading
from halfstep.engine.config import Config, DataConfig
from halfstep.engine.evaluation.labels import open_labelled, relabel
from halfstep.engine.evaluation.unseen import has_own_split, held_out, holdout_of_run, is_root_of_run, unseen
from halfstep.engine.loading.datasets import Files, cache_folder, files_of
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Preprocessing, Weights


@dataclass(frozen=True)
class ValidationSet:
    description: str
    classes: list[str]  # one for each output of the classifier, whether or not it has images here
    images: BatchSource
    names: list[str]
    labels: np.ndarray | None  # None for synthetic data, whose labels come with its batches
    left_out: int = 0  # images that the weights were trained on
    outputs: list[int] | None = None  # if the classifier was cut down, each class's index in the whole one

    @property
    def present(self) -> list[int]:
        """The classes that have images."""
        return list(range(len(self.classes))) if self.labels is None else np.unique(self.labels).tolist()

    def names_digest(self) -> str:
        """Without the labels, whose numbers go by the weights' order."""
        return hashlib.sha256(json.dumps(sorted(self.names)).encode()).hexdigest()

    def facts(self) -> dict[str, object]:
        """For the ranks to compare."""
        digest = self.images.split.fingerprint if isinstance(self.images, EvalImages) else None
        return {"the number of images": len(self.images), "the digest of the images' names and labels": digest}


def open_validation_set(
    config: Config, weights: Weights, preprocessing: Preprocessing, given: Collection[str]
) -> tuple[Config, ValidationSet]:
    """Also returns `config` with the settings that the weights' run read its data by, and with its holdout."""
    if config.data.name == "synthetic":
        count = config.data.synthetic.val_images
        noise = SyntheticImages(count, weights.num_classes, preprocessing.size)
        names = list(map(str, range(count)))
        return config, ValidationSet("synthetic (generated)", weights.class_names(), noise, names, None)
    files = _files_to_read(config.data, weights, given)
    data = replace(config.data, **vars(files.reading))
    if data.dataset:
        data = replace(data, name="torchvision")
    if "data.holdout" not in given and not data.val_split:
        data = replace(data, holdout=_default_holdout(weights, files, given))
    labelled = open_labelled(files, "train" if data.holdout else "val", weights)
    whole, part = held_out(labelled.split, data.holdout, weights, files) if data.holdout else (labelled.split, "")
    val = unseen(whole, weights, data, files)
    is_range_given = "data.value_range" in given and data.value_range
    if not (is_range_given or is_root_of_run(weights, files.root)):  # a run is scored as it was trained
        check_range(sample_extents(val, cache_folder()), preprocessing.value_range)
    images = EvalImages(
        val,
        preprocessing.size,
        preprocessing.resize,
        orient=data.exif_orientation,
        interpolation=preprocessing.interpolation,
        fit=preprocessing.fit,
        round_down=preprocessing.round_down,
        fill=mean_colour(preprocessing.mean),
        value_range=preprocessing.value_range,
    )
    description = f"{data.root or data.name} ({'; '.join(filter(None, (labelled.layout, part, labelled.remark)))})"
    left_out = len(whole) - len(val)
    opened = ValidationSet(description, labelled.classes, images, list(val.names), val.labels, left_out)
    return replace(config, data=data), opened


def _default_holdout(weights: Weights, files: Files, given: Collection[str]) -> float | None:
    """With no data named, the run's own validation is repeated. Data that is named is scored on its own split first."""
    share = holdout_of_run(weights, files)
    is_named = any(key in given for key in ("data", "data.root", "data.dataset"))
    if share and is_named and has_own_split(weights, files, share):
        return None
    return share


def _files_to_read(data: DataConfig, weights: Weights, given: Collection[str]) -> Files:
    """Another root takes the run's settings only if they read it: it may be a copy, or data of another form."""
    files = files_of(data)
    if not weights.run or data.name in ("demo", "imagenette"):
        return files
    run = Reading.of(weights.run["config"]["data"])
    theirs = replace(files.reading, **{key: getattr(run, key) for key in KEYS if f"data.{key}" not in given})
    if data.holdout:
        theirs = replace(theirs, val_split=None)
    if theirs != files.reading:
        candidates = [Files(files.root, each) for each in (theirs, replace(theirs, val_split=files.reading.val_split))]
        is_theirs = is_root_of_run(weights, files.root)
        files = next((each for each in candidates if is_theirs or _can_be_read(each, weights)), files)
    return files


def _can_be_read(files: Files, weights: Weights) -> bool:
    assert weights.run
    for split in ("val", "train") if weights.run["config"]["data"].get("holdout") else ("val",):
        with suppress(DataError):
            files.open(need={split}, classes=weights.classes)
            return True
    return False


def only_present(data: ValidationSet, weights: Weights) -> tuple[ValidationSet, Weights]:
    """Cuts the classifier down to the classes that have images, so that every score and table is over those."""
    if len(present := data.present) == 1:
        raise UserError(
            f"{data.description} has one class, so eval.classes=present would score 100% with any weights. "
            "Use eval.classes=all."
        )
    if not isinstance(data.images, EvalImages):
        return data, weights
    split = relabel(data.images.split, np.searchsorted(present, range(len(data.classes))))
    classes, images = [data.classes[output] for output in present], replace(data.images, split=split)
    return (
        replace(data, classes=classes, images=images, labels=split.labels, outputs=present),
        replace(weights.with_outputs(present), classes=classes),
    )

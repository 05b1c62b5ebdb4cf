"""Opens the dataset that a config names."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.batches import BatchSource, EvalImages, SyntheticImages, TrainImages
from halfstep.data.demo import demo_folder
from halfstep.data.imagenette import imagenette_folder
from halfstep.data.layouts import open_index
from halfstep.data.policies import Policy
from halfstep.engine.config import Config
from halfstep.engine.config.schedule import image_size


@dataclass(frozen=True)
class Dataset:
    description: str
    classes: list[str]
    train: BatchSource
    val: BatchSource
    fingerprint: str  # changes with the training samples, their labels and their order


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "halfstep"
    return Path(os.environ.get("HALFSTEP_CACHE") or default).expanduser()


def open_dataset(config: Config, *, pinned: bool) -> Dataset:
    data = config.data
    assert data.eval_size
    assert data.eval_resize
    rising = [image_size(data, epoch) for epoch in range(math.ceil(max(data.rise_epochs or [0])))]
    if data.name == "synthetic":
        sizes = data.synthetic
        return Dataset(
            "synthetic (generated)",
            [f"class_{label}" for label in range(sizes.num_classes)],
            SyntheticImages(sizes.train_images, sizes.num_classes, data.image_size, pinned, rising),
            SyntheticImages(sizes.val_images, sizes.num_classes, data.eval_size, pinned),
            "synthetic",
        )
    cache = cache_folder()
    root = (
        Path(data.root).expanduser()
        if data.root
        else {"demo": demo_folder, "imagenette": imagenette_folder}[data.name](cache)
    )
    index = open_index(root, cache=cache, holdout=data.holdout)
    assert index.train
    assert index.val
    augment = config.augment
    policy = Policy(augment.policy, augment.erasing)
    return Dataset(
        "demo (generated)" if data.name == "demo" else f"{data.root or data.name} ({index.layout})",
        index.classes,
        TrainImages(index.train, data.image_size, rising, augment.min_area, policy, orient=data.exif_orientation),
        EvalImages(index.val, data.eval_size, data.eval_resize, orient=data.exif_orientation),
        index.train.fingerprint,
    )

"""Opens the dataset that a config names."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from halfstep.data.augment.crops import MEAN, mean_colour
from halfstep.data.augment.policies import Policy
from halfstep.data.batches import BatchSource, EvalImages, SyntheticImages, TrainImages
from halfstep.data.demo import demo_folder
from halfstep.data.errors import DataError
from halfstep.data.imagenette import imagenette_folder
from halfstep.data.images.deep import as_range
from halfstep.data.images.value_range import check_pack, find_range
from halfstep.data.index import Index, Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.indexing.trace import Trace
from halfstep.data.readers import open_index
from halfstep.data.readers.packed import follow_range
from halfstep.data.readers.settings import Reading
from halfstep.data.readers.torchvision_sets import download_folder
from halfstep.data.user.dataset import UserImages, fingerprint_of
from halfstep.data.user.files import files_behind
from halfstep.engine.config import AugmentConfig, DataConfig
from halfstep.engine.config.schedule import rising_sizes
from halfstep.engine.runtime.errors import UserError
from halfstep.ops.conv.autotune.choose import default_cache

_BENCHMARKS = ("imagenet", "imagenette", "torchvision")

_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


@dataclass(frozen=True)
class Dataset:
    description: str
    classes: list[str]
    train: BatchSource
    val: BatchSource
    fingerprint: str  # changes with the training samples, their labels and their order
    val_fingerprint: str = "synthetic"
    labels: np.ndarray | None = None  # of the training samples, if they are known beforehand
    trace: dict[str, torch.Tensor] | None = None  # a Trace, as a checkpoint holds it
    left_out: int = 0  # validation images that are trained on, and so are not in `val`
    value_range: list[float] | None = None  # the one that was given, or else its pack's

    def facts(self) -> dict[str, object]:
        """For the ranks to compare, the most telling first."""
        return {
            "the number of classes": len(self.classes),
            "the number of training images": len(self.train),
            "the number of validation images": len(self.val),
            **{f"class {label}": name for label, name in enumerate(self.classes)},
            "the digest of the training images' names and labels": self.fingerprint,
            "the digest of the validation images' names and labels": self.val_fingerprint,
        }


def cache_folder() -> Path:
    return _scratch.get() or default_cache()


@contextmanager
def scratch_cache() -> Iterator[None]:
    """Inside, what the cache holds is read, and anything new goes to a temporary folder."""
    real = cache_folder().absolute()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "index").mkdir()
        for entry in [*real.glob("index/*.npz"), *(each for each in real.glob("*/") if each.name != "index")]:
            Path(folder, entry.relative_to(real)).symlink_to(entry)
        token = _scratch.set(Path(folder))
        try:
            yield
        finally:
            _scratch.reset(token)


class Files(NamedTuple):
    """Where a dataset is, and how to read it."""

    root: Path
    reading: Reading

    def open(self, **options: Any) -> Index:
        return open_index(self.root, self.reading, cache=cache_folder(), **options)


def files_of(data: DataConfig) -> Files:
    """Generates or downloads a built-in dataset on first use."""
    if data.name == "custom":
        raise UserError("data=custom stands for datasets that are given to engine.train. Name another with data=.")
    if data.name == "torchvision" and not data.dataset:
        raise UserError("data=torchvision needs the name of a set. Add one such as data.dataset=CIFAR10.")
    built_in = {"demo": demo_folder, "imagenette": imagenette_folder, "torchvision": download_folder}
    root = Path(os.path.expanduser(data.root)) if data.root else built_in[data.name](cache_folder())
    return Files(root, Reading.of(vars(data)))


def open_dataset(data: DataConfig, augment: AugmentConfig, *, pinned: bool) -> Dataset:
    if data.name == "synthetic":
        classes = [f"class_{label}" for label in range(data.synthetic.num_classes)]
        return Dataset(
            "synthetic (generated)", classes, *_noise(data, pinned), "synthetic", value_range=data.value_range
        )
    index = files_of(data).open(holdout=data.holdout)
    assert index.train
    data = replace(data, value_range=follow_range(index.train, data.value_range))
    assert index.val
    trace = Trace.of(index.train, index.val if data.holdout else None, cache_folder())
    if not has_protocol(data):
        val = Contents(index.val, cache_folder())
        copies = np.flatnonzero(originals_of(val, Contents(index.train, cache_folder())) >= 0)
        trace = trace.knowing(val.records(copies))
    dataset = Dataset(
        "demo (generated)" if data.name == "demo" else f"{data.root or data.name} ({index.layout})",
        index.classes,
        *images_of(index.train, index.val, data, augment),
        index.train.fingerprint,
        index.val.fingerprint,
        index.train.labels,
        value_range=data.value_range,
    )
    return without_known(dataset, trace, data)


def _noise(data: DataConfig, pinned: bool) -> tuple[SyntheticImages, SyntheticImages]:
    assert data.eval_size
    sizes = data.synthetic
    train = SyntheticImages(sizes.train_images, sizes.num_classes, data.image_size, pinned, rising_sizes(data))
    return train, SyntheticImages(sizes.val_images, sizes.num_classes, data.eval_size, pinned)


def with_transforms(dataset: Dataset, data: DataConfig, augment: AugmentConfig) -> Dataset:
    """The same images, under settings that a checkpoint or initial weights have had their say in."""
    train, val = dataset.train, dataset.val
    if isinstance(train, TrainImages) and isinstance(val, EvalImages):
        train, val = images_of(train.split, val.split, data, augment)
    elif isinstance(train, UserImages) and isinstance(val, UserImages):
        augmented, cropped = images_of(None, None, data, augment)
        train, val = replace(train, transform=augmented), replace(val, transform=cropped)
    elif isinstance(train, SyntheticImages):
        train, val = _noise(data, train.pinned)
    return replace(dataset, train=train, val=val)


def value_range_of(dataset: Dataset, preferred: list[float] | None, *, is_given: bool) -> list[float] | None:
    """A new run's `data.value_range`. One that initial weights have brought stays, if it shows the images."""
    train, val = dataset.train, dataset.val
    if not (isinstance(train, TrainImages) and isinstance(val, EvalImages)):
        return preferred
    check_pack(train.split, val.split, as_range(preferred) if is_given else None, cache_folder())
    if is_given:
        return preferred
    ends = find_range(train.split, val.split, cache_folder(), preferred=as_range(preferred))
    return list(ends) if ends else None


def has_protocol(data: DataConfig) -> bool:
    """A published benchmark is scored on all of its validation images, or no figure could be compared with it."""
    return data.name in _BENCHMARKS and not data.holdout


def val_files(dataset: Dataset) -> Split:
    """Of a dataset that has a trace."""
    val = dataset.val
    files = files_behind(val.dataset) if isinstance(val, UserImages) else getattr(val, "split", None)
    assert files
    return files


def without_known(dataset: Dataset, trace: Trace, data: DataConfig) -> Dataset:
    """Gives the dataset that trace, and leaves out the validation images that are in it."""
    dataset, files = replace(dataset, trace=as_saved(trace)), val_files(dataset)
    if has_protocol(data):
        return dataset
    seen = Contents(files, cache_folder()).positions_in(trace.exact) >= 0
    if not seen.any():
        return dataset
    kept, val = unseen_samples(seen, files.name(0)), dataset.val
    if isinstance(val, UserImages):
        val = replace(val, dataset=Subset(val.dataset, kept.tolist()))
        fingerprint = fingerprint_of(val.dataset)
    else:
        assert isinstance(val, EvalImages)
        val = replace(val, split=files.take(kept))
        fingerprint = val.split.fingerprint
    return replace(dataset, val=val, val_fingerprint=fingerprint, left_out=dataset.left_out + int(seen.sum()))


def leave_out(val: Split, seen: np.ndarray) -> Split:
    return val.take(unseen_samples(seen, val.name(0))) if seen.any() else val


def unseen_samples(seen: np.ndarray, first: str) -> np.ndarray:
    if seen.all():
        raise DataError(
            f"all {len(seen):,} validation images, such as {first}, are copies of training images, so none is left to "
            "score.\nValidate on other images, or on a part that is held out of training, as with data.holdout=0.1."
        )
    return np.flatnonzero(~seen)


def describe_left_out(count: int) -> str | None:
    if count == 1:
        return "1 validation image is a copy of a training image, and is left out"
    return f"{count:,} validation images are copies of training images, and are left out" if count else None


def as_saved(trace: Trace) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(values) for name, values in vars(trace).items()}


def trace_from(saved: dict[str, torch.Tensor]) -> Trace:
    return Trace(**{name: values.numpy() for name, values in saved.items()})


def images_of(train: Any, val: Any, data: DataConfig, augment: AugmentConfig) -> tuple[TrainImages, EvalImages]:
    """Two splits, each with its transforms."""
    assert data.eval_size
    assert data.eval_resize
    fill = mean_colour(data.mean or MEAN)
    shared: dict[str, Any] = {"orient": data.exif_orientation, "fit": data.fit, "fill": fill}
    shared["value_range"] = as_range(data.value_range)
    augmented = TrainImages(
        train,
        data.image_size,
        rising_sizes(data),
        augment.min_area,
        Policy(augment.policy, augment.erasing, color_jitter=augment.color_jitter, hue=augment.hue, fill=fill),
        interpolation=augment.interpolation,
        aspect=tuple(augment.aspect),
        padding=augment.padding,
        hflip=augment.hflip,
        vflip=augment.vflip,
        **shared,
    )
    return augmented, EvalImages(val, data.eval_size, data.eval_resize, data.interpolation, **shared)

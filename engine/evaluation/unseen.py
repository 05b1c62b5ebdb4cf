"""Keeps the images that weights were trained on out of their evaluation."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.indexing.holdout import hold_out
from halfstep.data.indexing.trace import keys_of
from halfstep.data.waiting import watched
from halfstep.engine.config import DataConfig
from halfstep.engine.evaluation.labels import open_labelled
from halfstep.engine.loading.datasets import Files, cache_folder, has_protocol, leave_out
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Weights
from halfstep.engine.weights.seen import trace_of, trained_on, training_images


def holdout_of_run(weights: Weights, files: Files) -> float | None:
    """The run's holdout, if these are its dataset or a copy that keeps the names."""
    if not (share := _share_of(weights)):
        return None
    if is_root_of_run(weights, files.root):
        return share
    with suppress(DataError, UserError):
        images, trace = open_labelled(files, "train", weights).split, trace_of(weights.run)
        is_copy = trace and trace.is_copy(Contents(images, cache_folder()))
        if is_copy or _trained_on_exactly(weights, hold_out(images, share)[0]):
            return share
    return None


def has_own_split(weights: Weights, files: Files, share: float) -> bool:
    """Whether the dataset from which the run held out `share` has a validation split to score in place of that."""
    advice = f"To score the images that the run held out, add data.holdout={share:g}."
    try:
        index = files.open(need=())
    except DataError as error:
        raise DataError(f"{error}\n{advice}") from error
    if not (index.train and index.val):
        return False
    if _may_have_lost_images(index.train, share, weights, files):
        raise UserError(
            f"the training images in {files.root} have changed since {weights.source} was trained, and it records "
            f"too little to tell whether some are now in the validation split.\n{advice}"
        )
    return True


def held_out(images: Split, share: float, weights: Weights, files: Files) -> tuple[Split, str]:
    """The part of a training split to evaluate, and a description of it."""
    train, val = hold_out(images, share)
    which, trace = f"{share * 100:g}% of the training images held out", trace_of(weights.run)
    if _trained_on_exactly(weights, train):
        return val, which
    if trace:
        # Each file that is added or removed can move another across the split, so the run's own list decides.
        listed = np.flatnonzero(np.isin(keys_of(images), trace.held_out))
        if share == _share_of(weights) and 2 * len(listed) > len(trace.held_out):
            return images.take(listed), f"{len(listed):,} images that the run held out, found by name"
    elif _has_changed(files, weights):
        raise UserError(
            f"the images in {images.root} have changed since {weights.source} was trained there, and it does not "
            "record which it was trained on.\nPut them back as they were, or validate on new images."
        )
    return val, which


def unseen(val: Split, weights: Weights, data: DataConfig, files: Files) -> Split:
    """Weights that record nothing of their training are taken to have been trained on this dataset's training split."""
    contents = Contents(val, cache_folder())
    if has_protocol(data) and not _share_of(weights) and not _is_training_set(contents, weights):
        return val
    seen = trained_on(weights, contents, files)
    if not trace_of(weights.run):
        with suppress(DataError):  # there may be no such split
            train = files.open(holdout=data.holdout).train
            assert train
            seen |= originals_of(contents, Contents(train, cache_folder())) >= 0
    return leave_out(val, seen)


def is_root_of_run(weights: Weights, root: Path) -> bool:
    trained_at = weights.run and weights.run["config"]["data"]["root"]
    return bool(trained_at) and watched(Path(os.path.expanduser(str(trained_at))).resolve)() == watched(root.resolve)()


def _may_have_lost_images(train: Split, share: float, weights: Weights, files: Files) -> bool:
    """Without a whole record, a trained image is recognised only while it is still in the training split."""
    if trace := trace_of(weights.run):
        return not trace.is_whole and len(train) < trace.counts.sum()
    return not _trained_on_exactly(weights, hold_out(train, share)[0]) and _has_changed(files, weights)


def _has_changed(files: Files, weights: Weights) -> bool:
    can_tell = weights.run is not None and "data_fingerprint" in weights.run  # a slimmed checkpoint may lack it
    return can_tell and is_root_of_run(weights, files.root) and not training_images(weights, files)


def _is_training_set(images: Contents, weights: Weights) -> bool:
    """A benchmark's protocol is for its validation images, and `data.root` may point at a copy of the others."""
    trace = trace_of(weights.run)
    if not (weights.run and trace) or images.split.fingerprint == weights.run.get("val_fingerprint"):
        return False
    found = images.positions_in(trace.probes)
    return 2 * len(np.unique(found[found >= 0])) > len(trace.digests)


def _share_of(weights: Weights) -> float | None:
    return weights.run["config"]["data"].get("holdout") if weights.run else None


def _trained_on_exactly(weights: Weights, train: Split) -> bool:
    return weights.run is not None and train.fingerprint == weights.run.get("data_fingerprint")

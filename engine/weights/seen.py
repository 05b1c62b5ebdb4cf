"""Finds the validation images that weights were trained on."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.indexing.trace import Trace
from halfstep.data.readers.settings import Reading
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import DataConfig
from halfstep.engine.loading.datasets import (
    Dataset,
    Files,
    cache_folder,
    files_of,
    has_protocol,
    trace_from,
    val_files,
    without_known,
)
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.sources import Weights


def trace_of(run: Checkpoint | None) -> Trace | None:
    """None for weights that are not a checkpoint's, and for the first release's."""
    return trace_from(run["data_trace"]) if run and run.get("data_trace") else None


def trained_on(weights: Weights, val: Contents, files: Files | None) -> np.ndarray:
    """Whether each image's bytes were trained on. Raises if the checkpoint shows that some were, but not which."""
    trace = trace_of(weights.run)
    seen = val.positions_in(trace.exact) >= 0 if trace else np.zeros(len(val.split), bool)
    if not (trace and trace.is_whole) and (train := training_images(weights, files)):
        seen |= originals_of(val, Contents(train, val.cache)) >= 0
    if trace:
        _refuse_unexplained(weights.source, trace, val, seen)
    return seen


def _refuse_unexplained(source: str, trace: Trace, val: Contents, seen: np.ndarray) -> None:
    if (unexplained := np.flatnonzero((val.positions_in(trace.sampled) >= 0) & ~seen)).size:
        raise UserError(
            f"{source} was trained on some of the validation images, such as "
            f"{printable(val.split.name(unexplained[0]))}, and records too few of its images to tell which others.\n"
            "Validate on the run's own data or on new images, or put its training data back at its data.root."
        )


def training_images(weights: Weights, other: Files | None) -> Split | None:
    """A checkpoint's training split, if it is still where it was or among `other`. Images may have been added."""
    if not weights.run:
        return None
    data, trace = weights.run["config"]["data"], trace_of(weights.run)
    places = [Path(os.path.expanduser(data["root"]))] if data["root"] else []
    readings = [Reading.of(data)]
    if other:
        places.append(other.root)
        readings.append(other.reading)
    for files in dict.fromkeys(Files(root, reading) for root in places for reading in readings):
        with suppress(DataError):
            train = files.open(holdout=data.get("holdout"), need=("train",)).train
            assert train
            is_same = train.fingerprint == weights.run.get("data_fingerprint")
            if is_same or (trace and trace.is_copy(Contents(train, cache_folder()))):
                return train
    return None


def without_seen(
    data: Dataset, config: DataConfig, sources: Sequence[Weights], saved: Checkpoint | None, world: DistributedContext
) -> Dataset:
    """Leaves out the validation images that a run's initial weights or its teacher were trained on.

    They join the run's trace, so a resume needs neither the initial weights nor any source's data. All ranks call this
    together.
    """
    if not data.trace:
        return data
    trace = trace_from(data.trace)
    if earlier := trace_of(saved):
        trace = trace.after(earlier)
        data = world.on_all(partial(without_known, data, trace, config))
    is_known = saved and saved["val_fingerprint"] == data.val_fingerprint  # so the sources' data need not be opened
    for weights in [] if is_known else sources:
        if earlier := trace_of(weights.run):
            trace = trace.after(earlier)
        if weights.run and not has_protocol(config):
            val = Contents(val_files(data), cache_folder())
            files = None if config.name == "custom" else files_of(config)
            seen = world.on_main(partial(trained_on, weights, val, files))
            trace = trace.knowing(world.on_main(partial(val.records, np.flatnonzero(seen))))
    data = world.on_all(partial(without_known, data, trace, config))
    if saved and not has_protocol(config):  # images may have been added, and the initial weights are not at hand
        val = Contents(val_files(data), cache_folder())
        none = np.zeros(len(val.split), bool)
        world.on_main(partial(_refuse_unexplained, "the run, or the one that it started from,", trace, val, none))
    return data

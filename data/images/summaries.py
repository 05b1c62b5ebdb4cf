"""A few numbers for each of a split's images, to tell later whether its names still stand for the same pictures.

A summary has a row for each of `compared_samples`, and two columns: something that is cheap to find, and a checksum,
which only some rows of a large split get. NaN stands for unknown.
"""

import math
import os
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from halfstep.data.batches import BatchSource, EvalImages, TrainImages
from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.user.dataset import UserImages, item_of, seed_host_generators, stated_labels
from halfstep.data.waiting import note_reading, raise_if_cancelled, watched

# These bound what every start of a run pays, whatever the size of the dataset.
MAX_ROWS = 2**16
MAX_FILES, MAX_BYTES = 4096, 2**28
MAX_ITEMS, MAX_VALUES = 1024, 2**26

_TOLERANCE = 1e-6  # a float transform's last bits differ between processors


def compared_samples(images: int) -> range:
    return range(0, images, math.ceil(images / MAX_ROWS))


def summarise(source: BatchSource) -> np.ndarray:
    if isinstance(source, TrainImages | EvalImages):
        return _of_files(source.split)
    if isinstance(source, UserImages):
        return _of_items(source.dataset)
    return np.empty((0, 2))


def changed_rows(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.abs(now - before) > _TOLERANCE * np.abs(before)).any(1))


def has_checksums(summary: np.ndarray) -> bool:
    return not np.isnan(summary[:, 1]).all()


@watched
def _of_files(split: Split) -> np.ndarray:
    """Sizes, and checksums of the bytes."""
    samples = compared_samples(len(split))
    summary = np.full((len(samples), 2), np.nan)
    for row, sample in enumerate(samples):
        raise_if_cancelled()
        archive, _, length, *_ = split.places[sample].item()
        with suppress(OSError):  # the loader reports it as damaged
            if archive < 0:
                path = os.path.join(split.root, split.names[sample])
                note_reading(path)
                length = os.path.getsize(path)
            summary[row, 0] = length or np.nan
    stride = _stride(len(samples) / MAX_FILES, np.nansum(summary[:, 0]) / MAX_BYTES)
    for row in range(0, len(samples), stride):
        raise_if_cancelled()
        if summary[row, 0] > 0:  # a pipe has no size, and a read would wait for it
            with suppress(OSError):
                summary[row, 1] = zlib.crc32(split.read(samples[row]))
    return summary


def _of_items(dataset: Any) -> np.ndarray:
    """Labels, and weighted sums of the pixels."""
    samples, labels = compared_samples(len(dataset)), stated_labels(dataset)
    summary = np.full((len(samples), 2), np.nan)
    if labels is not None:
        summary[:, 0] = [int(labels[sample]) for sample in samples]
    values = math.prod(np.shape(item_of(dataset, 0)[0]))
    stride = _stride(len(samples) / MAX_ITEMS, len(samples) * values / MAX_VALUES)
    first, again = (np.array([_of_item(dataset, sample) for sample in samples[::stride]]) for _ in range(2))
    for column in range(2):
        # Transforms that draw from a generator of their own give other pixels every time.
        if not len(changed_rows(first[:, [column]], again[:, [column]])):
            summary[::stride, column] = first[:, column]
    return summary


def _of_item(dataset: Any, sample: int) -> tuple[float, float]:
    seed_host_generators(sample)
    try:
        image, label = item_of(dataset, sample)
        pixels = np.asarray(image.detach().cpu().double() if isinstance(image, Tensor) else image, np.float64).ravel()
    except (DataError, TypeError, ValueError):  # the loader says what is wrong with it
        return math.nan, math.nan
    weights = np.random.default_rng(0).random((2, len(pixels)))
    # No term is negative, so that rounding errors stay small beside the sum.
    return label, float((np.abs(pixels) * np.where(pixels < 0, *weights)).sum())


def _stride(*excesses: float) -> int:
    """A power of two, so that two summaries share rows even if their strides differ."""
    return 2 ** math.ceil(math.log2(max(1, *excesses)))

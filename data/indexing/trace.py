"""What a checkpoint keeps of its images, to recognise them in a copy that has other names or another layout."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from halfstep.data.index import Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.holdout import name_hashes

PROBES = 256
# A larger training set is known only by its probes, since recording it would mean reading all of it before step 1.
MOST_IMAGES, MOST_BYTES = 100_000, 2**30


def _no_records() -> np.ndarray:
    return np.empty((0, 2), np.int64)


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays of int64. The first three have a value for each probe: a training image, at even steps through them."""

    keys: np.ndarray
    sizes: np.ndarray
    digests: np.ndarray
    held_out: np.ndarray  # the keys of the images that a holdout kept from training
    counts: np.ndarray  # each class's images before the holdout
    # These two have a row of size and digest for each image.
    known: np.ndarray = field(default_factory=_no_records)  # trained on, by this run or by one that it started from
    earlier_probes: np.ndarray = field(default_factory=_no_records)  # of the runs that it started from

    @classmethod
    def of(cls, train: Split, held_out: Split | None, cache: Path) -> Self:
        probes = train.take(np.linspace(0, len(train) - 1, min(PROBES, len(train))).round().astype(np.int64))
        sizes, digests = Contents(probes, cache).records(np.arange(len(probes))).T
        known = _no_records()
        if len(train) <= MOST_IMAGES and sizes.mean() * len(train) <= MOST_BYTES:
            known = Contents(train, cache).records(np.arange(len(train)))
        held, labels = np.empty(0, np.int64), train.labels
        if held_out:  # a name that a class has on both sides, in two subfolders, does not identify an image
            held, labels = np.setdiff1d(keys_of(held_out), keys_of(train)), np.append(labels, held_out.labels)
        read = (sizes > 0) & (digests != 0)
        return cls(keys_of(probes)[read], sizes[read], digests[read], held, np.bincount(labels), known)

    @property
    def probes(self) -> np.ndarray:
        return np.stack([self.sizes, self.digests], axis=1)

    @property
    def is_whole(self) -> bool:
        """Whether `known` has every training image of its own run."""
        return bool(np.isin(self.digests, self.known[:, 1]).all())

    @property
    def exact(self) -> np.ndarray:
        """The images that can simply be left out of a score."""
        are_all_probes = len(self.digests) >= self.counts.sum() - len(self.held_out)
        return np.concatenate([self.known, self.probes]) if are_all_probes else self.known

    @property
    def sampled(self) -> np.ndarray:
        """The images that stand for others, which were trained on too and may not be recorded."""
        return np.concatenate([self.probes, self.earlier_probes])

    def knowing(self, records: np.ndarray) -> Self:
        return replace(self, known=np.unique(np.concatenate([self.known, records]), axis=0))

    def after(self, earlier: "Trace") -> Self:
        """For a run that goes on from weights with that trace."""
        probes = np.unique(np.concatenate([self.earlier_probes, earlier.sampled]), axis=0)
        return replace(self.knowing(earlier.exact), earlier_probes=probes)

    def is_copy(self, images: Contents) -> bool:
        """Whether they have the probes' names and the same class sizes, or most of the probes under their names."""
        keys = keys_of(images.split)
        if np.isin(self.keys, keys).all() and np.array_equal(np.bincount(images.split.labels), self.counts):
            return True
        named = np.flatnonzero(np.isin(keys, self.keys))  # with other class sizes, names such as 1.jpg prove nothing
        probes = replace(images, split=images.split.take(named)).positions_in(self.probes)
        is_same = (probes >= 0) & (self.keys[probes] == keys[named])
        return 2 * len(np.unique(probes[is_same])) > len(np.unique(self.digests))


def keys_of(split: Split) -> np.ndarray:
    """A number for each image's label and name, without its folders or suffix."""
    return name_hashes(split).view(np.int64) ^ split.labels

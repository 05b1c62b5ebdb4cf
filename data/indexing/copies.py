"""Finds the validation images that have a training image's bytes."""

from functools import partial

import numpy as np

from halfstep.data.images.decode import BadImage
from halfstep.data.indexing.contents import Contents, digest_of, positions
from halfstep.data.pack.shrink import shrink, uncompress
from halfstep.data.readers.packed import conversion_of

_RECORD = np.dtype([("size", np.int64), ("digest", np.int64)])


def originals_of(val: Contents, train: Contents) -> np.ndarray:
    """For each validation image, a training sample with the same bytes, or -1. Sizes are compared first."""
    if _is_converted_unlike(train, val):
        records = _as_packed(val, train)
        candidates = train.of_size(records["size"])
        found = positions(records["digest"], train.digests(candidates))
    else:
        candidates = train.of_size(val.sizes)
        found = val.positions_in(train.records(candidates))
    return np.append(candidates, -1)[found]


def _is_converted_unlike(train: Contents, val: Contents) -> bool:
    """In a pack that does not record its sources, shrinking has changed only the training split's bytes."""
    if train.split.has_sources or train.split.root != val.split.root or not conversion_of(train.split):
        return False
    return train.split.archives[0] != val.split.archives[0]


def _as_packed(val: Contents, train: Contents) -> np.ndarray:
    """The size and digest that each validation image would have among the training images."""
    conversion = conversion_of(train.split)
    assert conversion
    convert = uncompress if conversion["raw"] else partial(shrink, tiled=False)  # such a pack is older than tiles

    def record_as_packed(encoded: bytes) -> tuple[int, int]:
        try:
            converted = convert(encoded, conversion["max_short_side"])
        except BadImage:
            return 0, 0
        return len(converted), digest_of(converted)

    return val.measure(np.arange(len(val.split)), record_as_packed, _RECORD)

"""Finds black and white for a dataset's deep images, and refuses a range under which they would be nearly blank."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, decode, open_deep
from halfstep.data.images.deep import ValueRange
from halfstep.data.index import Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.names import quoted
from halfstep.data.readers.packed import conversion_of, converted_range
from halfstep.data.readers.parquet import in_parquet, read_images
from halfstep.data.waiting import note_reading, watched

SETTING, OPTION = "data.value_range=[{0},{1}]", "--value-range {0} {1}"  # how a run and a command take the range

_FEWEST_IMAGES, _MOST_IMAGES, _MOST_BYTES = 256, 10_000, 2**28  # of a split's sample
_OUTLIERS = 0.001  # the share of pixels at each end that may be hot or dead
_LEAST_USED, _OVERSHOOT = 1 / 4, 0.05  # of the range: 14 bits in 16 use a quarter, and resampled floats overshoot
DARK_LEVELS = 16  # of 256: what 12 bits give when they are read as 16
_MOST_BLANK = 1 / 4  # the share of images that may simply be dark


class Extent(NamedTuple):
    """The values of one deep image."""

    low: float  # without outliers
    median: float
    high: float
    black: float  # and white, as the file states them, or else as its type does
    white: float
    is_integer: bool
    is_stated: bool
    is_stretched: bool  # the range that it states is that of its own pixels


Extents = Mapping[str, Extent]  # by the image's name

_NOT_DEEP = Extent(0, 0, 0, 0, 0, False, False, False)
_EXTENT = np.dtype(list(Extent.__annotations__.items()))


def find_range(
    train: Split | None, val: Split | None, cache: Path, *, preferred: ValueRange | None = None, how: str = SETTING
) -> ValueRange | None:
    """One range for all the deep images: `preferred` if it shows them. None if each is best read by its own."""
    samples = [extents for split in (train, val) if split and (extents := sample_extents(split, cache))]
    if not samples or (preferred and not any(_blank_images(extents, preferred) for extents in samples)):
        return preferred
    value_range = _fit(samples[0], how)
    for extents in samples:
        if blank := _blank_images(extents, value_range):
            raise DataError(
                f"no one range suits the deep images: {_describe(blank)}, and others reach "
                f"{max(_span(each.values())[1] for each in samples):.6g}, so some would be nearly blank.\n"
                f"Save them all on one scale. If they are on one, set it with {how.format('BLACK', 'WHITE')}."
            )
    return value_range


def check_range(
    extents: Extents, value_range: ValueRange | None, how: str = SETTING, *, dark_levels: int = DARK_LEVELS
) -> None:
    """For images that trained weights are given. Another range than theirs is the user's to choose."""
    blank = _blank_images(extents, value_range, dark_levels) if value_range else _unsuited_to_type(extents)
    if not blank:
        return
    first = next(iter(blank.values()))
    ends = value_range or (first.black, first.white)
    low, high = _enclosing(blank.values())
    raise DataError(
        f"{_describe(blank)}, and would be nearly blank between {ends[0]:g} for black and {ends[1]:g} for white, "
        f"which is the range of {'the weights' if value_range else 'their type'}.\n"
        f"Set theirs, as with {_spelled(how, (low, high)) if low < high else how.format('BLACK', 'WHITE')}, "
        f"or keep that one with {_spelled(how, ends)}."
    )


@watched
def check_files(paths: Sequence[Path], value_range: ValueRange | None, how: str) -> None:
    """For loose files. They may well all be dark, so under a range they count as blank only if they show nothing."""
    candidates, extents = [path for path in paths if _may_be_deep(path.name)], []
    for path in (candidates[at] for at in _spread(len(candidates), _FEWEST_IMAGES)):
        note_reading(path)
        with suppress(OSError):
            if path.is_file():  # a pipe can be read only once
                extents.append((quoted(str(path)), extent_of(path.read_bytes())))
    check_range(_deep_among(extents), value_range, how, dark_levels=1)


def check_pack(train: Split, val: Split | None, value_range: ValueRange | None, cache: Path) -> None:
    """A pack that was shrunk or made raw under no range holds 8 bits of whatever each image stated or its type held."""
    if not conversion_of(train) or converted_range(train):
        return
    extents = sample_extents(val, cache) if val else {}
    is_read_otherwise = value_range and any((each.black, each.white) != value_range for each in extents.values())
    # A pack that records its sources was made after the range had been checked.
    is_blank = not train.has_sources and (_unsuited_to_type(extents) or _looks_blank(train, cache))
    if is_read_otherwise or is_blank:
        raise DataError(
            f"the training images in {train.root} were packed to 8 bits under another range than they need. "
            "Pack the original images again, with --value-range BLACK WHITE if they need a certain one."
        )


def describe_range(value_range: Iterable[float] | None) -> str | None:
    return "deep images run from {:g} for black to {:g} for white".format(*value_range) if value_range else None


def extent_of(encoded: bytes) -> Extent:
    with suppress(BadImage):
        image = open_deep(encoded)
        if image and (values := image.values[np.isfinite(image.values)]).size:
            shares = [0, _OUTLIERS, 0.5, 1 - _OUTLIERS, 1]
            least, low, median, high, most = np.quantile(values, shares, method="nearest").tolist()
            black, white = image.stated or image.usual
            is_integer, is_stretched = values.dtype.kind != "f", image.stated == (least, most)
            return Extent(low, median, high, black, white, is_integer, bool(image.stated), is_stretched)
    return _NOT_DEEP


def _deep_among(extents: Iterable[tuple[str, Extent]]) -> Extents:
    return {name: extent for name, extent in extents if extent != _NOT_DEEP}


def _may_be_deep(name: str) -> bool:
    return not name.lower().endswith((".jpg", ".jpeg"))


def sample_extents(split: Split, cache: Path) -> Extents:
    """Evenly spread. What cannot be read is left for the job itself to report."""
    if in_parquet(split):
        return _parquet_extents(_sample(split, _FEWEST_IMAGES))
    sample = Contents(_sample(split, _MOST_IMAGES), cache)
    count = max(_FEWEST_IMAGES, _MOST_BYTES * len(sample.split) // max(1, int(sample.sizes.sum())))
    chosen = _spread(len(sample.split), count)
    rows = sample.measure(chosen, extent_of, _EXTENT).tolist()
    return _deep_among((sample.split.name(at), Extent(*row)) for at, row in zip(chosen.tolist(), rows, strict=True))


def _sample(split: Split, count: int) -> Split:
    candidates = np.flatnonzero(np.fromiter(map(_may_be_deep, split.names), bool, len(split)))
    return split.take(candidates[_spread(len(candidates), count)])


def _spread(total: int, count: int) -> np.ndarray:
    return np.linspace(0, total - 1, min(total, count)).round().astype(np.int64)


@watched
def _parquet_extents(sample: Split) -> Extents:
    extents = []
    for archive in np.unique(sample.places["archive"]).tolist():
        wanted = {row: at for at, (file, row, _) in enumerate(sample.places.tolist()) if file == archive}
        images = read_images(sample, min(wanted.values()))
        extents += [(sample.name(wanted[row]), extent_of(image)) for row, image in enumerate(images) if row in wanted]
    return _deep_among(extents)


def _fit(extents: Extents, how: str) -> ValueRange | None:
    ranges = {(extent.black, extent.white) for extent in extents.values()}
    stretched = {(extent.black, extent.white) for extent in extents.values() if extent.is_stretched}
    if len(stretched) < 2 and not _unsuited_to_type(extents):  # stretched, one value would give different greys
        is_stated = any(extent.is_stated for extent in extents.values())
        return None if is_stated or len(ranges) > 1 else ranges.pop()
    low, high = _enclosing(extents.values())
    if low == high:
        raise DataError(f"{_describe(extents)}, which shows no range. Set it with {how.format('BLACK', 'WHITE')}.")
    return low, high


def _enclosing(extents: Iterable[Extent]) -> ValueRange:
    """Whole bits for integers that reach down towards 0, and otherwise the values themselves."""
    extents = list(extents)
    low, high = _span(extents)
    if 0 <= low <= high / 2 and all(extent.is_integer for extent in extents):
        return 0.0, float(2 ** int(high).bit_length() - 1)
    return float(f"{low:.7g}"), float(f"{high:.7g}")


def _unsuited_to_type(extents: Extents) -> Extents:
    """Images that state no range, and together use little of their type's or overflow it. Some alone may be dark."""
    for (black, white), group in _by_own_range(extents).items():
        unstated = {name: extent for name, extent in group.items() if not extent.is_stated}
        if unstated:
            low, high = _span(unstated.values())
            is_clipped = max(black - low, high - white) > _OVERSHOOT * (white - black)
            if is_clipped or high - low <= _LEAST_USED * (white - black):
                return unstated
    return {}


def _blank_images(extents: Extents, value_range: ValueRange | None, dark_levels: int = DARK_LEVELS) -> Extents:
    """Those that the range leaves nearly black or mostly clipped, if they are many among the images of their type."""

    def is_blank(extent: Extent) -> bool:
        if extent.low == extent.high or (extent.is_stated and not value_range):
            return False
        black, white = value_range or (extent.black, extent.white)
        margin = _OVERSHOOT * (white - black)
        is_clipped = not black - margin <= extent.median <= white + margin
        return is_clipped or max(-extent.low, extent.high) <= max(-black, white) * dark_levels / 256

    for group in _by_own_range(extents).values():
        blank = {name: extent for name, extent in group.items() if is_blank(extent)}
        if len(blank) > _MOST_BLANK * len(group):
            return blank
    return {}


def _by_own_range(extents: Extents) -> dict[ValueRange, dict[str, Extent]]:
    groups = defaultdict[ValueRange, dict[str, Extent]](dict)
    for name, extent in extents.items():
        groups[(-math.inf, math.inf) if extent.is_stretched else (extent.black, extent.white)][name] = extent
    return groups


def _looks_blank(train: Split, cache: Path) -> bool:
    """Whether most of a sample of 8-bit images are nearly black all over."""
    sample = Contents(_sample(train, _FEWEST_IMAGES), cache)
    blank = sample.measure(np.arange(len(sample.split)), _is_nearly_black, np.dtype(bool))
    return 2 * int(blank.sum()) > len(blank)


def _is_nearly_black(encoded: bytes) -> bool:
    with suppress(BadImage):
        return bool(decode(encoded).max() <= DARK_LEVELS + 4)  # resizing overshoots
    return False


def _span(extents: Iterable[Extent]) -> ValueRange:
    lows, highs = zip(*((extent.low, extent.high) for extent in extents), strict=True)
    return min(lows), max(highs)


def _describe(extents: Extents) -> str:
    return "deep images such as {} hold values from about {:.6g} to {:.6g}".format(
        next(iter(extents)), *_span(extents.values())
    )


def _spelled(how: str, ends: ValueRange) -> str:
    return how.format(*(np.format_float_positional(end, 7, fractional=False, trim="-") for end in ends))

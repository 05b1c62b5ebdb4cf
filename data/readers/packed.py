"""What `halfstep pack` writes: WebDataset shards, with their index. docs/reference/files.md#packs gives the format.

Every later release must open these files. A change that an earlier one would misread must increase FORMAT.
"""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.images.deep import ValueRange, as_range
from halfstep.data.index import PLACE, RAW_FIELDS, SOURCE_FIELDS, Split
from halfstep.data.indexing.listing import UNSTATED, Listing, Source
from halfstep.data.indexing.names import canonical
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.strings import Strings
from halfstep.data.waiting import note_reading, watched

FORMAT = 2  # which adds raw shards. A pack without them is written as format 1, for earlier releases to read
MANIFEST = "halfstep.json"
UNFINISHED = ".packing"  # a scratch folder, removed once the manifest is written


@dataclass(frozen=True)
class Packed(Source):
    index: Path
    shards: tuple[tuple[str, int], ...]  # name and size
    classes: tuple[str, ...]
    max_short_side: int | None
    raw: bool = False
    smaller: tuple["Packed", ...] = ()  # the same images at smaller sizes, each with shards and an index of its own

    worth_caching = False

    @property
    def layout(self) -> str:
        kind = "raw shards" if self.raw else "packed shards"
        sides = " and ".join(str(each.max_short_side) for each in (*self.smaller, self))
        return kind + (f" shrunk to {sides} px" if self.max_short_side else "")

    @property
    def all_shards(self) -> list[tuple[str, int]]:
        return [shard for each in (self, *self.smaller) for shard in each.shards]

    def check_whole(self) -> None:
        for name, size in self.all_shards:
            path = self.index.with_name(name)
            note_reading(path)
            if not path.exists():
                raise DataError(f"{path} is missing. Copy it again, or pack into a new folder.")
            if (found := path.stat().st_size) != size:
                raise DataError(f"{path} has {found:,} bytes and should have {size:,}. Copy it again.")

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        self.check_whole()
        with _arrays_of(self.index) as arrays:
            names, labels = Strings(arrays["names"], arrays["name_bounds"]), arrays["labels"]
            fields = (SOURCE_FIELDS if "source_digests" in arrays else {}) | (RAW_FIELDS if self.raw else {})
            copies = [(str(each.max_short_side), PLACE) for each in self.smaller]
            places = np.empty(len(labels), [*PLACE.descr, *copies, *fields.items()])
            _fill_places(places, arrays, first_shard=0)
            for name in fields:
                places[name] = arrays[f"{name}s"]
            used = np.bincount(labels) > 0
            classes = [canonical(self.classes[label]) for label in np.flatnonzero(used)]
        first_shard = len(self.shards)
        for each in self.smaller:
            with _arrays_of(each.index) as arrays:
                _fill_places(places[str(each.max_short_side)], arrays, first_shard)
            first_shard += len(each.shards)
        archives, codes = Strings.of(name for name, _ in self.all_shards), (used.cumsum() - 1)[labels]
        return {UNSTATED: Listing(names, places, archives, codes, classes, stated_names=list(self.classes))}


@contextmanager
def _arrays_of(index: Path) -> Iterator[Mapping[str, np.ndarray]]:
    note_reading(index)
    try:
        with index.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (EOFError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise DataError(f"{index} is damaged. Copy it again.") from error


def _fill_places(places: np.ndarray, arrays: Mapping[str, np.ndarray], first_shard: int) -> None:
    places["archive"] = first_shard + arrays["shards"]
    places["offset"], places["length"] = arrays["offsets"], arrays["lengths"]


def is_pack(folder: Path) -> bool:
    """Used to skip a pack that was written inside its source."""
    return os.path.exists(folder / MANIFEST) or os.path.exists(folder / UNFINISHED)


@watched
def read_manifest(root: Path) -> dict[str, Any] | None:
    path = root / MANIFEST
    note_reading(path)
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged. Copy it again.") from error
    if newer:
        raise DataError(
            f"{root} was packed in format {manifest['format']}, and this halfstep reads up to {FORMAT}. Upgrade it."
        )
    return manifest


def converted_range(split: Split) -> ValueRange | None:
    """The range with which `pack` made this split's deep images 8-bit, if it did."""
    return as_range((read_manifest(split.path(0).parent) or {}).get("packed_with", {}).get("value_range"))


@watched
def conversion_of(train: Split) -> dict[str, Any] | None:
    """`raw` and `max_short_side`, if `pack` has decoded these training images and stored them anew."""
    entry = (read_manifest(train.path(0).parent) or {}).get("splits", {}).get("train", {})
    conversion = {key: entry.get(key) for key in ("raw", "max_short_side")}
    return conversion if any(conversion.values()) else None


def follow_range(split: Split, wanted: Sequence[float] | None) -> list[float] | None:
    """`wanted`, or else the range of the split's pack, which can no longer change."""
    converted = converted_range(split)
    if converted and wanted and converted != as_range(wanted):
        raise DataError(
            f"{split.root} was packed with --value-range {converted[0]:g} {converted[1]:g}, and holds 8 bits of that. "
            "Leave the range unset, or pack the original images again."
        )
    return list(as_range(wanted) or converted or ()) or None


@watched
def find_packs(root: Path) -> dict[str, Packed]:
    manifest = read_manifest(root)
    if manifest is None:
        if (root / UNFINISHED).exists():
            raise DataError(f"{root} is only partly packed. Run the same `halfstep pack` again to finish it.")
        return {}
    try:
        return {name: _packed(root, entry, tuple(manifest["classes"])) for name, entry in manifest["splits"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{root / MANIFEST} is damaged. Copy it again.") from error


def _packed(root: Path, entry: dict[str, Any], classes: tuple[str, ...]) -> Packed:
    return Packed(
        root / entry["index"],
        tuple((shard["name"], shard["bytes"]) for shard in entry["shards"]),
        classes,
        entry["max_short_side"],
        entry.get("raw", False),
        tuple(_packed(root, smaller, classes) for smaller in entry.get("smaller", ())),
    )

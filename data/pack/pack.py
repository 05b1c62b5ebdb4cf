"""Divides a dataset into shards, writes those that are not there yet, and adds the index."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.images.deep import as_range
from halfstep.data.index import RAW_FIELDS, SOURCE_FIELDS, Index, Split
from halfstep.data.pack.destination import check_same, claim, locked, remove_scratch
from halfstep.data.pack.missing import missing_files
from halfstep.data.pack.shard import Receipt, Shard, replacing, stored_size
from halfstep.data.pack.space import check_space
from halfstep.data.pack.workers import write_shards
from halfstep.data.readers.packed import FORMAT, MANIFEST, UNFINISHED, find_packs, follow_range, read_manifest
from halfstep.data.readers.parquet import in_parquet
from halfstep.data.waiting import Timeout

# ImageNet comes to 128 shards of about 1 GB, which a loader worker can all keep open.
_USUAL_SHARDS, _FEWEST_IMAGES, _MOST_IMAGES = 128, 1000, 10_240


@dataclass(frozen=True)
class Outcome:
    shards: int
    written: int  # by this call
    size: int
    damaged: list[str]


def pack(
    index: Index,
    destination: Path,
    *,
    max_short_side: int | Sequence[int] | None = None,
    raw: bool = False,
    value_range: Sequence[float] | None = None,
    shard_images: int | None = None,
    workers: int = 1,
    timeout: Timeout | None = None,
    report: Callable[[int, int], None] = lambda done, total: None,
    announce: Callable[[str], None] = lambda message: None,
) -> Outcome | None:
    """Resumes where an earlier call stopped. None if the same pack is there already.

    Several values of `max_short_side` store the training images once at each.
    With `raw`, training images are stored uncompressed. The disk space is checked first, and told to `announce`.
    With `value_range`, the deep images of both splits are stored with 8 bits.
    """
    splits = {name: split for name, split in (("train", index.train), ("val", index.val)) if split}
    *smaller, largest = _sides(max_short_side)
    if raw and smaller:
        raise DataError("--raw takes one --max-short-side. Several are for JPEG shards, which fit in memory.")
    raw = index.train is not None and (raw or (index.train.raw and not max_short_side))  # a copy of raw shards is raw
    value_range = follow_range(next(iter(splits.values())), value_range)
    missing = {name: missing_files(split, index.classes) for name, split in splits.items()}
    # A part is a split at one size. The largest keeps the split's name, and is all that other readers see.
    parts = {name: (name, largest if name == "train" else None) for name in splits}
    parts |= {f"train{side}": ("train", side) for side in smaller if index.train}
    shards = {
        part: [
            Shard(
                destination / f"{part}-{number:05d}.tar",
                group,
                side,
                raw and name == "train",
                as_range(value_range),
                missing[name],
                timeout,
            )
            for number, group in enumerate(_groups(name, splits[name], shard_images))
        ]
        for part, (name, side) in parts.items()
    }
    contents: list[Any] = [index.classes, {name: split.fingerprint for name, split in splits.items()}]
    # These two count too, so that a release without them refuses to resume such a pack.
    if raw:
        contents.append("raw")
    contents += value_range or []
    job: dict[str, Any] = {
        "raw": raw or None,  # as earlier releases' records read
        "value_range": value_range,
        "source": hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16],
        "max_short_side": [*smaller, largest] if smaller else largest,
        "shard_images": shard_images,
    }
    try:
        if manifest := read_manifest(destination):
            source_size = sum(map(stored_size, splits.values()))
            check_same(manifest.get("packed_with", {}), job | {"source_size": source_size}, destination)
            for source in find_packs(destination).values():
                source.check_whole()
            remove_scratch(destination)
            return None
        if raw:
            check_space({splits[name]: shards[name] for name in splits}, destination, announce)
        with locked(destination, job, sum(map(len, missing.values()))):
            planned = {shard: splits[name] for part, (name, _) in parts.items() for shard in shards[part]}
            receipts = {shard: receipt for shard, split in planned.items() if (receipt := shard.receipt(split))}
            # The sizes of one shard are written together, so that its source is read from the disk once.
            in_order = sorted(
                planned, key=lambda shard: (planned[shard] is index.val, shard.path.stem.partition("-")[2])
            )
            pending = {shard: planned[shard] for shard in in_order if shard not in receipts}
            total = sum(len(shard.samples) for shard in planned)
            report(sum(len(shard.samples) for shard in receipts), total)
            for shard, receipt in write_shards(pending, workers):
                receipts[shard] = receipt
                report(sum(len(shard.samples) for shard in receipts), total)
            entries = {
                part: _write_index(destination, part, splits[name], {shard: receipts[shard] for shard in shards[part]})
                for part, (name, _) in parts.items()
            }
            if copies := [entries.pop(part) for part in parts if part not in splits]:
                entries["train"]["smaller"] = copies
            _write_text(destination / "classes.txt", "".join(f"{n} {name}\n" for n, name in enumerate(index.classes)))
            job["source_size"] = sum(receipts[shard].source_size for name in splits for shard in shards[name])
            manifest = {"format": FORMAT if raw else 1, "packed_with": job, "classes": index.classes, "splits": entries}
            _write_text(destination / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        remove_scratch(destination)
    except OSError as error:
        raise DataError(
            f"cannot write to {destination}: {error.strerror}. Put that right, and run the same command again."
        ) from error
    damaged = sorted({fault for receipt in receipts.values() for fault in receipt.damaged})
    return Outcome(len(receipts), len(pending), sum(receipt.size for receipt in receipts.values()), damaged)


def _sides(max_short_side: int | Sequence[int] | None) -> Sequence[int | None]:
    """From the smallest to the largest."""
    return sorted(set(max_short_side)) if isinstance(max_short_side, Sequence) else [max_short_side]


def _groups(name: str, split: Split, shard_images: int | None) -> list[np.ndarray]:
    """The samples of each shard."""
    order = np.arange(len(split))
    if in_parquet(split):  # it can be read only in order, so each file becomes a shard
        return np.split(order, np.flatnonzero(np.diff(split.places["archive"])) + 1)
    if name == "train":
        # For readers that stream; the index keeps the source's order. RandomState's output never changes.
        order = np.random.RandomState(0).permutation(order)
    size = shard_images or min(max(math.ceil(len(split) / _USUAL_SHARDS), _FEWEST_IMAGES), _MOST_IMAGES)
    return np.array_split(order, math.ceil(len(split) / size))


def _write_index(destination: Path, name: str, split: Split, receipts: dict[Shard, Receipt]) -> dict[str, Any]:
    """Returns the split's entry in the manifest."""
    shards, offsets, lengths = (np.empty(len(split), dtype) for dtype in ("<i4", "<i8", "<i8"))
    first, headers = next(iter(receipts)), np.empty((len(split), len(RAW_FIELDS)), "<i4")
    sources = np.empty((len(split), len(SOURCE_FIELDS)), "<i8")
    for number, (shard, receipt) in enumerate(receipts.items()):
        sources[shard.samples] = receipt.sources
        shards[shard.samples], offsets[shard.samples], lengths[shard.samples] = number, receipt.offsets, receipt.lengths
        if shard.raw:
            headers[shard.samples] = receipt.headers
    columns: dict[str, Any] = {f"{field}s": headers[:, at] for at, field in enumerate(RAW_FIELDS) if first.raw}
    columns |= {f"{field}s": sources[:, at] for at, field in enumerate(SOURCE_FIELDS)}
    path = destination / f"{name}-index.npz"
    claim(path)
    with replacing(path, destination / UNFINISHED) as file:
        np.savez(
            file,
            names=split.names.text,
            name_bounds=split.names.bounds,
            labels=split.labels,
            shards=shards,
            offsets=offsets,
            lengths=lengths,
            **columns,
        )
    return {
        "images": len(split),
        "max_short_side": first.max_short_side,
        "raw": first.raw,
        "index": path.name,
        "shards": [
            {"name": shard.path.name, "images": len(shard.samples), "bytes": receipt.size}
            for shard, receipt in receipts.items()
        ],
    }


def _write_text(path: Path, text: str) -> None:
    claim(path)
    with replacing(path, path.parent / UNFINISHED) as file:
        file.write(text.encode())

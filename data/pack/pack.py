"""Divides a dataset into shards, writes those that are not there yet, and adds the index."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
    max_short_side: int | None = None,
    raw: bool = False,
    value_range: Sequence[float] | None = None,
    shard_images: int | None = None,
    workers: int = 1,
    timeout: Timeout | None = None,
    report: Callable[[int, int], None] = lambda done, total: None,
    announce: Callable[[str], None] = lambda message: None,
) -> Outcome | None:
    """Resumes where an earlier call stopped. None if the same pack is there already.

    With `raw`, training images are stored uncompressed. The disk space is checked first, and told to `announce`.
    With `value_range`, the deep images of both splits are stored with 8 bits.
    """
    splits = {name: split for name, split in (("train", index.train), ("val", index.val)) if split}
    raw = index.train is not None and (raw or (index.train.raw and not max_short_side))  # a copy of raw shards is raw
    value_range = follow_range(next(iter(splits.values())), value_range)
    missing = {name: missing_files(split, index.classes) for name, split in splits.items()}
    shards = {
        name: [
            replace(shard, value_range=as_range(value_range), missing=missing[name], timeout=timeout)
            for shard in _plan(name, split, destination, max_short_side, raw, shard_images)
        ]
        for name, split in splits.items()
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
        "max_short_side": max_short_side,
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
            planned = {shard: splits[name] for name in shards for shard in shards[name]}
            receipts = {shard: receipt for shard, split in planned.items() if (receipt := shard.receipt(split))}
            pending = {shard: split for shard, split in planned.items() if shard not in receipts}
            total = sum(map(len, splits.values()))
            report(sum(len(shard.samples) for shard in receipts), total)
            for shard, receipt in write_shards(pending, workers):
                receipts[shard] = receipt
                report(sum(len(shard.samples) for shard in receipts), total)
            entries = {
                name: _write_index(destination, name, splits[name], {shard: receipts[shard] for shard in shards[name]})
                for name in splits
            }
            _write_text(destination / "classes.txt", "".join(f"{n} {name}\n" for n, name in enumerate(index.classes)))
            job["source_size"] = sum(receipt.source_size for receipt in receipts.values())
            manifest = {"format": FORMAT if raw else 1, "packed_with": job, "classes": index.classes, "splits": entries}
            _write_text(destination / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        remove_scratch(destination)
    except OSError as error:
        raise DataError(
            f"cannot write to {destination}: {error.strerror}. Put that right, and run the same command again."
        ) from error
    damaged = sorted(fault for receipt in receipts.values() for fault in receipt.damaged)
    return Outcome(len(receipts), len(pending), sum(receipt.size for receipt in receipts.values()), damaged)


def _plan(
    name: str, split: Split, folder: Path, max_short_side: int | None, raw: bool, shard_images: int | None
) -> list[Shard]:
    order = np.arange(len(split))
    if in_parquet(split):  # it can be read only in order, so each file becomes a shard
        groups = np.split(order, np.flatnonzero(np.diff(split.places["archive"])) + 1)
    else:
        if name == "train":
            # For readers that stream; the index keeps the source's order. RandomState's output never changes.
            order = np.random.RandomState(0).permutation(order)
        size = shard_images or min(max(math.ceil(len(split) / _USUAL_SHARDS), _FEWEST_IMAGES), _MOST_IMAGES)
        groups = np.array_split(order, math.ceil(len(split) / size))
    form = (max_short_side, raw) if name == "train" else (None, False)
    return [Shard(folder / f"{name}-{number:05d}.tar", group, *form) for number, group in enumerate(groups)]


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

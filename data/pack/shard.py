"""Writes one shard."""

import io
import json
import os
import tarfile
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.files import atomic_write
from halfstep.data.images import ppm
from halfstep.data.images.decode import BadImage
from halfstep.data.images.deep import ValueRange
from halfstep.data.index import Split
from halfstep.data.indexing.contents import digest_of
from halfstep.data.pack.destination import claim
from halfstep.data.pack.shrink import shrink, to_8_bits, uncompress
from halfstep.data.readers.packed import UNFINISHED
from halfstep.data.readers.parquet import in_parquet, read_images
from halfstep.data.waiting import Timeout, note_reading, watched

_READ_AT_ONCE = 16  # watching a read costs about as much as decoding a small image


@dataclass
class Receipt:
    """What a finished shard holds. It is written after the shard, so a shard that has one is whole."""

    source_size: int
    size: int = 0
    offsets: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    headers: list[tuple[int, int, int]] = field(default_factory=list)  # in a raw shard, each image's RAW_FIELDS
    sources: list[tuple[int, int]] = field(default_factory=list)  # each image's SOURCE_FIELDS


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    samples: np.ndarray  # positions in the split, which are also the keys
    max_short_side: int | None
    raw: bool = False
    value_range: ValueRange | None = None
    missing: frozenset[str] = frozenset()  # the files that were not there when the pack began
    timeout: Timeout | None = None

    def receipt(self, split: Split) -> Receipt | None:
        """None unless the shard is whole, and its images have not been replaced since."""
        try:
            receipt = Receipt(**json.loads(self._receipt_path.read_bytes()))
            whole = self.path.stat().st_size == receipt.size and len(receipt.sources) == len(self.samples)
        except FileNotFoundError:
            return None
        return receipt if whole and receipt.source_size == stored_size(split.take(self.samples)) else None

    def write(self, content: Split) -> Receipt:
        """`content` is this shard's samples, in its order."""
        receipt = Receipt(stored_size(content))
        claim(self.path)
        with replacing(self.path, self._receipt_path.parent) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for sample, encoded in enumerate(read_all(content, self.missing)):
                header = (0, 0, 0)
                receipt.sources.append(_source_of(content, sample, encoded))
                try:
                    if not encoded:
                        raise BadImage("the file is missing or empty")
                    if self.value_range:
                        encoded = to_8_bits(encoded, self.value_range)
                    if self.raw:
                        encoded = uncompress(encoded, self.max_short_side)
                        header = ppm.describe(encoded)
                    elif self.max_short_side:
                        encoded = shrink(encoded, self.max_short_side)
                except BadImage as error:  # kept as it is, so that runs count it as they would in the source
                    receipt.damaged.append(f"{content.name(sample)}: {error}")
                key = f"{self.samples[sample]:08d}"
                receipt.offsets.append(_add(tar, f"{key}.ppm" if self.raw else f"{key}.jpg", encoded))
                receipt.lengths.append(len(encoded))
                if self.raw:
                    receipt.headers.append(header)
                _add(tar, f"{key}.cls", b"%d" % content.labels[sample])
        receipt.size = self.path.stat().st_size
        with replacing(self._receipt_path, self._receipt_path.parent) as file:
            file.write(json.dumps(asdict(receipt)).encode())
        return receipt

    @property
    def _receipt_path(self) -> Path:
        return self.path.parent / UNFINISHED / f"{self.path.stem}.json"


@watched
def stored_size(split: Split) -> int:
    """Detects an image that was replaced under its old name. Timestamps cannot: copying the source changes them."""
    archives = split.places["archive"]
    size = 0 if in_parquet(split) else int(split.places["length"].sum())
    files = np.unique(archives, return_index=True)[1] if in_parquet(split) else np.flatnonzero(archives < 0)
    for sample in files.tolist():
        path = split.path(sample)
        note_reading(path)
        with suppress(OSError):  # reading it will say what is wrong
            size += os.path.getsize(path)
    return size


def replacing(path: Path, scratch: Path) -> AbstractContextManager[BinaryIO]:
    """An atomic write. Every release gives the draft this name, so resuming a pack overwrites any that was left."""
    return atomic_write(path, draft=scratch / f"{path.name}.partial")


def read_all(content: Split, missing: Container[str] = ()) -> Iterator[bytes]:
    """Only the files named in `missing` may be absent, and they read as empty."""
    images = read_images(content, 0) if in_parquet(content) else _read_files(content, missing)
    while some := watched(lambda: [*islice(images, _READ_AT_ONCE)])():
        yield from some


def _read_files(content: Split, missing: Container[str]) -> Iterator[bytes]:
    for sample in range(len(content)):
        try:
            yield content.read(sample)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and content.names[sample] in missing:
                yield b""
                continue
            # Any other failure may be temporary, so it must not be stored in a shard.
            cause = "it has gone since the pack began" if isinstance(error, FileNotFoundError) else error.strerror
            raise DataError(
                f"cannot read {content.name(sample)}: {cause}. Put that right, and run the same command again."
            ) from error


def _source_of(content: Split, sample: int, encoded: bytes) -> tuple[int, int]:
    """Shrinking changes a training image's bytes, and would hide its copies among the validation images."""
    if content.has_sources:
        return content.places["source_size"].item(sample), content.places["source_digest"].item(sample)
    return len(encoded), digest_of(encoded)


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Returns the content's offset. No time or owner is recorded, so the same input gives the same bytes."""
    info = tarfile.TarInfo(name)
    info.size = len(content)
    offset = tar.offset + tarfile.BLOCKSIZE  # with a short name, the header is one block
    tar.addfile(info, io.BytesIO(content))
    return offset

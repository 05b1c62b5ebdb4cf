"""Whether a pack of uncompressed pixels fits on its disk."""

import itertools
import math
import shutil
import statistics
import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, Picture
from halfstep.data.index import Split
from halfstep.data.pack.shard import Shard, read_all
from halfstep.data.pack.shrink import shrunk_size
from halfstep.data.readers.packed import UNFINISHED

_SAMPLE = 1000  # images of a split that are measured: opening all of ImageNet's would take many minutes
_BESIDE_IMAGE = 3.5 * tarfile.BLOCKSIZE  # two headers, the label, and on average half a block of padding


def check_space(plans: dict[Split, list[Shard]], destination: Path, announce: Callable[[str], None]) -> None:
    """Counts only the shards that are not there yet. Writes nothing."""
    missing = {split: [shard for shard in shards if not shard.path.exists()] for split, shards in plans.items()}
    needed = sum(_estimate(split, shards) for split, shards in missing.items() if shards)
    disk = next(folder for folder in (destination, *destination.absolute().parents) if folder.exists())
    drafts = sum(draft.stat().st_size for draft in (destination / UNFINISHED).glob("*.partial"))  # to be overwritten
    free = shutil.disk_usage(disk).free + drafts
    which = "shards" if missing == plans else "remaining shards"
    verdict = f"the {which} take about {decimal(needed)}, and {disk} has {decimal(free)} free."
    if needed > free:
        raise DataError(f"{verdict} Make room, or pack to another disk, or with a smaller --max-short-side.")
    announce(verdict)


def _estimate(split: Split, shards: list[Shard]) -> int:
    samples = np.concatenate([shard.samples for shard in shards])
    chosen = split.take(samples[:: math.ceil(len(samples) / _SAMPLE)])
    images = itertools.islice(read_all(chosen, shards[0].missing), _SAMPLE)
    return round(len(samples) * (statistics.fmean(_size(image, shards[0]) for image in images) + _BESIDE_IMAGE))


def _size(encoded: bytes, shard: Shard) -> int:
    if shard.raw:
        with suppress(BadImage):
            return 3 * math.prod(shrunk_size(Picture(encoded), shard.max_short_side))
    return len(encoded)

"""Opens the source, packs it, and says what was written."""

import argparse

from rich.filesize import decimal

from halfstep.data.images.value_range import OPTION, check_pack, describe_range, find_range
from halfstep.data.pack.pack import pack
from halfstep.data.progress import progress_bar
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import Reading
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.text import counted, printable


def run_pack(options: argparse.Namespace) -> int:
    source, destination = options.source, options.destination
    index = open_index(source, Reading.of(vars(options)), cache=cache_folder(), need=(), allow_parquet=True)
    counts = f"{len(index.train or ()):,} training and {len(index.val or ()):,} validation images"
    print(f"{index.layout}: {counts} in {len(index.classes):,} classes", flush=True)
    value_range = options.value_range
    if index.train:
        check_pack(index.train, index.val, value_range, cache_folder())
    if not value_range and (options.raw or options.max_short_side):  # which store 8 bits
        value_range = find_range(index.train, index.val, cache_folder(), how=OPTION)
    if value_range:
        print(describe_range(value_range), flush=True)

    with progress_bar() as progress:
        task = progress.add_task("Packing", total=None)
        outcome = pack(
            index,
            destination,
            max_short_side=options.max_short_side,
            raw=options.raw,
            value_range=value_range,
            shard_images=options.shard_images,
            workers=options.workers,
            timeout=options.timeout,
            report=lambda done, total: progress.update(task, completed=done, total=total),
            announce=lambda message: print(message, flush=True),
        )
    if outcome is None:
        print(f"{destination} is packed already.")
        return 0
    for fault in outcome.damaged:
        print(f"damaged, and packed as it is: {printable(fault)}")
    kept = outcome.shards - outcome.written
    shards = counted(outcome.shards, "shard") + (f" ({kept:,} from before)" if kept else "")
    print(f"{destination}: {shards}, {decimal(outcome.size)}")
    return 0

"""`halfstep pack SRC DST`: writes a dataset as WebDataset shards."""

import argparse

from joblib import cpu_count
from rich.filesize import decimal

from halfstep.data.images.value_range import OPTION, check_pack, describe_range, find_range
from halfstep.data.pack.pack import pack
from halfstep.data.progress import progress_bar
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import Reading
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.text import counted, printable
from halfstep.scripts.data_options import add_range_option, add_reading_options, add_timeout_option, naming_options
from halfstep.scripts.options import at_least, dataset_folder, several


def main(argv: list[str]) -> int:
    options = _parse(argv)
    with options.timeout.applied(), naming_options():
        return _pack(options)


def _pack(options: argparse.Namespace) -> int:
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


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep pack",
        description="Writes a dataset as WebDataset shards with their index. If stopped, the same command resumes.",
    )
    add = parser.add_argument
    add("source", type=dataset_folder, metavar="SRC", help="any layout that data.root takes, or parquet files")
    add("destination", type=dataset_folder, metavar="DST", help="a new folder")
    add(
        "--max-short-side",
        type=several(at_least(1)),
        metavar="PIXELS[,PIXELS]",
        help="shrink larger training images to this, such as 384, or store them at each of several sizes, such as "
        "160,256 (default: keep every byte)",
    )
    add(
        "--raw",
        action="store_true",
        help="store training images uncompressed: nine times the size, and the quickest to load from memory",
    )
    add_range_option(parser, "They are then stored with 8 bits. Default with --raw or shrinking: the dataset's own")
    add("--shard-images", type=at_least(1), metavar="N", help="images a shard at most (default: 1,000 to 10,240)")
    add(
        "--workers",
        type=at_least(1),
        metavar="N",
        default=cpu_count(),
        help="processes (default: one for each core)",
    )
    add_timeout_option(parser)
    add_reading_options(parser)
    return parser.parse_args(argv)

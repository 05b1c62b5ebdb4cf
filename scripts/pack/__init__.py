"""`halfstep pack SRC DST`: writes a dataset as WebDataset shards."""

import argparse

from joblib import cpu_count

from halfstep.scripts.data_options import add_range_option, add_reading_options, add_timeout_option, naming_options
from halfstep.scripts.options import at_least, dataset_folder, several


def main(argv: list[str]) -> int:
    options = _parse(argv)

    from halfstep.scripts.pack.command import run_pack  # after parsing, so that --help does not wait for torch

    with options.timeout.applied(), naming_options():
        return run_pack(options)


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

"""`halfstep check-data ROOT`: shows what was understood of a dataset, decodes every image, and names each odd file."""

import argparse

from joblib import cpu_count

from halfstep.scripts.data_options import add_range_option, add_reading_options, add_timeout_option, naming_options
from halfstep.scripts.options import at_least, dataset_folder


def main(argv: list[str]) -> int:
    options = _parse(argv)

    from halfstep.scripts.check_data.command import run_check  # after parsing, so that --help does not wait for torch

    with options.timeout.applied(), naming_options():
        return run_check(options)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep check-data",
        description="Decodes every image. Names the damaged ones, those of almost one value, and validation images "
        "that are copies of training images. Exits with 3 if any is damaged.",
    )
    parser.add_argument("root", type=dataset_folder, help="the dataset, in any layout that data.root takes")
    parser.add_argument(
        "--workers", type=at_least(1), default=cpu_count(), help="processes (default: one for each core)"
    )
    add_range_option(parser, "Default: the dataset's own, as a run finds it")
    add_timeout_option(parser)
    add_reading_options(parser)
    return parser.parse_args(argv)

"""`halfstep predict CHECKPOINT IMAGES...`: names what is in each image."""

import argparse
import os
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.data_options import add_range_option, add_timeout_option
from halfstep.scripts.options import at_least, output_file
from halfstep.scripts.weights_options import add_weights_options


def main(argv: list[str]) -> int:
    options = _parse(argv)
    if options.csv:
        _check_csv(options.csv, force=options.force)

    from halfstep.scripts.predict.command import run_predict  # after parsing, so that --help does not wait for torch

    with options.timeout.applied():
        return run_predict(options)


def _check_csv(path: Path, *, force: bool) -> None:
    """Before the work, so that it is not lost for want of a place to go."""
    if path.exists():
        # Even with --force: if its FILE is left out, --csv takes the image or the weights that follow it.
        if path.suffix.lower() != ".csv":
            raise UserError(f"{path} exists, and --csv replaces only files that end in .csv. Give it another.")
        if not force:
            raise UserError(f"{path} exists. Choose another --csv, or replace it with --force.")
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: its folder is read-only. Choose another --csv.")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep predict",
        description="Prints each image's likeliest classes. The exit status is 1 if an image could not be read.",
    )
    add_weights_options(parser)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="an image, or a folder of them")
    parser.add_argument("--top", type=at_least(1), default=5, metavar="K", help="classes an image (default: 5)")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each image")
    parser.add_argument("--csv", type=output_file, metavar="FILE", help="write a row for each image, and print none")
    parser.add_argument("--force", action="store_true", help="let --csv replace a .csv file")
    add_range_option(parser, "Default: the weights' own, or else what each file states")
    add_timeout_option(parser)
    parser.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    return parser.parse_intermixed_args(argv)

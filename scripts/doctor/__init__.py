"""`halfstep doctor`: reports the environment, and runs every GPU check and benchmark. See docs/design/checks.md."""

import argparse
from pathlib import Path

from halfstep.scripts.doctor.plan import MINUTES, NAMES
from halfstep.scripts.options import at_least


def main(argv: list[str]) -> int:
    options = _parse(argv)

    from halfstep.scripts.doctor.command import run_doctor  # after parsing, so that --help does not wait for torch

    return run_doctor(options)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep doctor",
        description="Reports the environment. On a GPU it also runs every check and benchmark, into one report.",
    )
    add = parser.add_argument
    add("--device", choices=("auto", "cuda", "cpu"), default="auto", help="cpu runs the same tasks at small sizes")
    add("--only", nargs="+", choices=NAMES, default=NAMES, metavar="TASK", help=f"any of {', '.join(NAMES)}")
    overrun = "which the checks and the main benchmarks may overrun"
    add("--minutes", type=at_least(0.1), metavar="M", help=f"a strict time limit (default: {MINUTES}, {overrun})")
    add("--out", type=Path, metavar="FOLDER", help="where the report goes (default: runs/doctor-DATE-TIME)")
    return parser.parse_args(argv)

"""`halfstep parity`: trains two variants in pairs over several seeds, and tests whether their top-1 is the same."""

import argparse
import os
import shlex
from pathlib import Path

from halfstep.engine.config.overrides import key_of, with_files_read
from halfstep.engine.runtime.errors import UserError

# 1 is any error and 2 is argparse's, so that a script never takes a crash for a verdict.
EXIT_CODES = {"equivalent": 0, "different": 3, "inconclusive": 4}


def main(argv: list[str]) -> int:
    options = _parse(argv)

    from halfstep.scripts.parity.command import run_parity  # after parsing, so that --help does not wait for torch

    return EXIT_CODES[run_parity(options, shlex.join(["halfstep", "parity", *argv]))]


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep parity",
        description="Trains two variants in pairs over several seeds, and tests whether their top-1 is the same.",
        epilog=f"Exit codes: {', '.join(f'{code} {verdict}' for verdict, code in EXIT_CODES.items())}; any other is an "
        "error. The same command resumes a study. See docs/reference/commands.md#parity.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="or a .yaml file: both arms' settings; seed= is the first")
    add("--baseline", default="ops=reference", metavar="OVERRIDES", help="one arm's settings (default: %(default)s)")
    add("--candidate", default="ops=fused", metavar="OVERRIDES", help="the other's (default: %(default)s)")
    add("--margin", type=float, default=0.3, metavar="POINTS", help="the top-1 gap that matters (default: %(default)s)")
    add("--seeds", type=int, metavar="N", help="pairs of runs (default: 5)")
    add("--ranks", type=int, metavar="N", help="processes for each run, on this node (default: 1)")
    add("--dir", metavar="DIR", help="the study's folder (default: one under runs/, named after the study)")
    add("--skip-audit", action="store_true", help="train without auditing the fused ops first")
    add("--keep-checkpoints", action="store_true", help="keep all of a finished run's, not just its last weights")
    add("--runs", nargs="+", action="extend", metavar="DIR", help="train nothing: judge the runs in or below these")
    options = parser.parse_intermixed_args(argv)

    if options.runs:
        # --runs takes every word that follows it, overrides too.
        overrides = [word for word in options.runs if "=" in word and not os.path.exists(word)]
        options.overrides += overrides
        options.runs = [Path(os.path.expanduser(word)) for word in options.runs if word not in overrides]
        if not options.runs:
            raise UserError(f"there is no run in {overrides[0]}. --runs needs at least one folder.")
        if options.seeds is not None or options.ranks is not None or options.skip_audit:
            raise UserError("--runs trains nothing, so --seeds, --ranks and --skip-audit do not go with it.")
    options.seeds = 5 if options.seeds is None else options.seeds
    options.ranks = 1 if options.ranks is None else options.ranks
    compared = [key_of(word) for word in f"{options.baseline} {options.candidate}".split()]
    options.overrides = with_files_read(options.overrides, [*compared, "audit.at_start"])
    _check(options)
    return options


def _check(options: argparse.Namespace) -> None:
    if not 0 < options.margin < 100:
        raise UserError(f"--margin {options.margin:g} is not allowed: it must be between 0 and 100 points.")
    for name in ("seeds", "ranks"):
        if getattr(options, name) < 1:
            raise UserError(f"--{name} {getattr(options, name)} is not allowed: it must be 1 or more.")
    if stray := [word for word in options.overrides if "=" not in word and not word.startswith("~")]:
        raise UserError(f"'{stray[0]}' is not KEY=VALUE. To judge finished runs, put --runs before their folders.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("halfstep parity starts torchrun itself. Run it as one process, with --ranks N.")

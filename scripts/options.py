"""Argument types that the benchmarks share."""

import argparse
from collections.abc import Callable
from pathlib import Path

MODELS = ("resnet50", "resnext101_32x4d")


def at_least(least: float) -> Callable[[str], float]:
    """An argparse type for finite numbers of the same type as `least`."""

    def number(text: str) -> float:
        value = type(least)(text)
        if not least <= value < float("inf"):
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return value

    return number


def json_file(text: str) -> Path:
    """Checked up front, so that a typo does not cost the results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, not {path}")
    return path

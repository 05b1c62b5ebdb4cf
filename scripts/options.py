"""The arguments that the commands share, and a helper that walks folder arguments."""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from halfstep.data.indexing import scanner
from halfstep.data.location import refuse_url
from halfstep.engine.runtime.errors import file_errors


def at_least(least: float, highest: float | None = None) -> Callable[[str], float]:
    """An argparse type for finite numbers of the same type as `least`."""

    def number(text: str) -> float:
        value = type(least)(text)
        if not least <= value < float("inf") or (highest is not None and value > highest):
            bounds = f"from {least} to {highest}" if highest else f"{least} or more"
            raise argparse.ArgumentTypeError(f"must be {bounds}")
        return value

    return number


def several(one: Callable[[str], float]) -> Callable[[str], list[float]]:
    """An argparse type for values with commas between them."""

    def numbers(text: str) -> list[float]:
        return [one(each) for each in text.split(",")]

    return numbers


def dataset_folder(text: str) -> Path:
    """An argparse type for the folder of a dataset, to read or to write."""
    refuse_url(text)
    return Path(os.path.expanduser(text))


def output_file(text: str) -> Path:
    """An argparse type for an output path. It is checked up front, so that a typo does not lose the results."""
    path = Path(os.path.expanduser(text))  # a shell leaves the ~ of --csv=~/a.csv alone
    if text == "-" or not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, not {path}")
    return path.resolve() if path.is_symlink() else path  # the output is renamed onto it, which would replace the link


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files. Symlinks are followed, except those to an ancestor."""
    with file_errors("read", top):
        yield from scanner.walk(top, once=True)

"""The arguments that the commands share, and a helper that walks folder arguments."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from halfstep.data.indexing import scanner
from halfstep.engine.config.settings import options_of
from halfstep.engine.runtime.errors import file_errors

MODELS = ("resnet50", "resnext101_32x4d")


def at_least(least: float, highest: float | None = None) -> Callable[[str], float]:
    """An argparse type for finite numbers of the same type as `least`."""

    def number(text: str) -> float:
        value = type(least)(text)
        if not least <= value < float("inf") or value > (highest or value):
            bounds = f"from {least} to {highest}" if highest else f"{least} or more"
            raise argparse.ArgumentTypeError(f"must be {bounds}")
        return value

    return number


def json_file(text: str) -> Path:
    """An argparse type for an output path. It is checked up front, so that a typo does not lose the results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, not {path}")
    return path


def bench_parser(name: str, description: str | None, *shared: str) -> argparse.ArgumentParser:
    """With `--json`, and those of `--models`, `--image-size` and `--device` that are named."""
    parser = argparse.ArgumentParser(prog=f"halfstep bench {name}", description=description)
    options: dict[str, dict[str, Any]] = {
        "--models": {"nargs": "+", "choices": options_of("model"), "default": MODELS, "metavar": "M"},
        "--image-size": {"type": at_least(24), "default": 224, "metavar": "PX"},
        "--device": {"choices": ("auto", "cuda", "cpu"), "default": "auto"},
    }
    for option in shared:
        parser.add_argument(option, **options[option], help="default: %(default)s")
    parser.add_argument("--json", type=json_file, metavar="PATH", help="also write the results to this file")
    return parser


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files. Symlinks are followed, except those to an ancestor."""
    with file_errors("read", top):
        yield from scanner.walk(top, once=True)

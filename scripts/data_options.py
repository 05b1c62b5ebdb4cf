"""A run's data settings, as options of `check-data`, `pack` and `predict`."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from halfstep.data.errors import DataError
from halfstep.data.images.deep import as_range
from halfstep.data.readers.settings import KEYS
from halfstep.data.waiting import Timeout
from halfstep.engine.config import DataConfig
from halfstep.scripts.options import at_least

_READING_HELP = {
    "labels": ("FILE", "the table to read, from the dataset's folder; or `folders`, for class folders"),
    "image_column": ("NAME", "the table's column of images"),
    "label_column": ("NAME", "its column of labels"),
    "split_column": ("NAME", "its column of splits, or `none`"),
    "encoding": ("NAME", "of label files that are not UTF-8, such as cp1252"),
    "val_split": ("NAME", "the split to validate on, such as test"),
    "dataset": ("NAME", "the set of torchvision.datasets that the folder holds, such as CIFAR10"),
}


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the files do not say", "Each is the data setting of the same name.")
    for key in KEYS:
        metavar, text = _READING_HELP[key]
        group.add_argument(_option_for(key), metavar=metavar, help=text)


@contextmanager
def naming_options() -> Iterator[None]:
    """The readers' messages name a run's settings. This adds what the command calls them."""
    try:
        yield
    except DataError as error:
        keys = dict.fromkeys(re.findall(rf"\bdata\.({'|'.join(KEYS)})\b", str(error)))
        if not keys:
            raise
        options = ", and ".join(f"data.{key} is {_option_for(key)}" for key in keys)
        raise DataError(f"{error}\nIn this command, {options}.") from error


def _option_for(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_range_option(parser: argparse.ArgumentParser, remark: str) -> None:
    text = f"the values of black and white in deep images, as data.value_range. {remark}"
    parser.add_argument("--value-range", type=float, nargs=2, action=_Range, metavar=("BLACK", "WHITE"), help=text)


def add_timeout_option(parser: argparse.ArgumentParser) -> None:
    option, default = "--timeout-seconds", DataConfig.timeout_seconds

    def number(text: str) -> Timeout:
        return Timeout(at_least(0.5)(text), option)

    text = f"the longest wait for one file (default: {default:g})"
    parser.add_argument(option, type=number, default=str(default), dest="timeout", metavar="S", help=text)


class _Range(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            namespace.value_range = as_range(values)
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from error

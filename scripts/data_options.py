"""A run's data settings, as options of `check-data`, `pack` and `predict`."""

import argparse
from typing import Any

from halfstep.data.deep import as_range
from halfstep.data.waiting import Patience
from halfstep.engine.config import DataConfig
from halfstep.scripts.options import at_least


def add_range_option(parser: argparse.ArgumentParser, remark: str) -> None:
    text = f"the values of black and white in deep images, as data.value_range. {remark}"
    parser.add_argument("--value-range", type=float, nargs=2, action=_Range, metavar=("BLACK", "WHITE"), help=text)


def add_timeout_option(parser: argparse.ArgumentParser) -> None:
    option, default = "--timeout-seconds", DataConfig.timeout_seconds

    def number(text: str) -> Patience:
        return Patience(at_least(0.5)(text), option)

    text = f"the longest wait for one file (default: {default:g})"
    parser.add_argument(option, type=number, default=str(default), dest="patience", metavar="S", help=text)


class _Range(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            namespace.value_range = as_range(values)
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from error

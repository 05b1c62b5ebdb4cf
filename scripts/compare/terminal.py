"""Lays a table out for a terminal. One that is too wide goes on below, so that nothing is cut."""

import io
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_GAP = 2
_NARROWEST = 24


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    justify: Literal["left", "right"] = "right"

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.heading, *self.cells]))


def terminal_width() -> int:
    """A pipe or a file has no limit, unless COLUMNS sets one, so that a row stays one line for grep."""
    return max(_NARROWEST, shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns)


def fitted(columns: Sequence[Column], width: int) -> list[str]:
    """Lines of at most `width`. Each block of columns starts with the rows' names, or numbers if those are long."""
    if _width_of(columns) <= width:
        return _lines(columns, width)
    key, *rest = columns
    if key.width > width // 3:
        numbers = [str(number) for number in range(1, len(key.cells) + 1)]
        key, rest = Column("#", numbers), list(columns)
    blocks = [[key, rest[0]]]
    for column in rest[1:]:
        if _width_of([*blocks[-1], column]) <= width:
            blocks[-1].append(column)
        else:
            blocks.append([key, column])
    lines = [line for block in blocks for line in ["", *_lines(block, width)]]
    return lines[1:]


def _width_of(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns) + _GAP * (len(columns) - 1)


def _lines(columns: Sequence[Column], width: int) -> list[str]:
    """A cell that is too wide even for a block of its own is folded."""
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False)
    for column in columns:
        table.add_column(Text(column.heading), justify=column.justify, overflow="fold", no_wrap=column is columns[0])
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*map(Text, row))  # a plain string would be read as markup
    text = io.StringIO()
    Console(file=text, width=min(width, _width_of(columns)), force_terminal=False, force_jupyter=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]

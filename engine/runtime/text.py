"""Class and file names are untrusted. These functions escape them for terminals, spreadsheets and Markdown."""

import io
import math
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROLS = ("Cc", "Cs", "Zl", "Zp")  # control codes, surrogates, line and paragraph separators
_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def printable(name: str) -> str:
    """`name` on one line and as valid UTF-8: control codes and undecodable bytes are escaped, as in \\x1b."""
    return name if name.isprintable() else "".join(map(_spelled, name))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_any_name() -> None:
    """Makes stdout escape characters that its encoding lacks, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def discard(stream: TextIO) -> None:
    """Sends what is written from now on nowhere, and with it what Python would flush at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Unfailing:
    """A stream on which a failed write raises nothing: the run has yet to save."""

    def __init__(self, stream: TextIO, on_closed: Callable[[], object] = bool) -> None:
        self._stream, self._on_closed = stream, on_closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(self._stream)
            self._on_closed()
        return len(text)


def spreadsheet_cell(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def markdown_block(lines: list[str]) -> str:
    """An indented code block, which nothing inside it can close, and where neither Markdown nor HTML applies."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def markdown_code(text: str) -> str:
    """Wraps untrusted text in a Markdown code span that nothing inside it can close."""
    text, fence = printable(" ".join(text.split())), _fence(text, shortest=1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else "none"


def markdown_fenced(text: str) -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}\n{printable_lines(text)}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # how Python holds a byte of a name that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    if unicodedata.category(character) in _CONTROLS or unicodedata.bidirectional(character) in _REORDERING:
        return character.encode("unicode_escape").decode()
    return character


def in_binary_units(nbytes: float) -> str:
    """Rounded up, so that it can stand as a limit."""
    unit, size = ("GiB", 2**30) if nbytes >= 2**30 else ("MiB", 2**20)
    return f"{math.ceil(10 * nbytes / size) / 10:,.1f} {unit}"


def shows_top5(num_classes: int) -> bool:
    """With five classes or fewer every label is in the top five, so the console leaves it out."""
    return num_classes > 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

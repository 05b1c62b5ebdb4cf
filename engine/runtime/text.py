"""Class and file names are untrusted. These functions escape them for terminals, spreadsheets and Markdown."""

import io
import sys
import unicodedata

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


def spreadsheet_cell(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def markdown_block(lines: list[str]) -> str:
    """An indented code block, which nothing inside it can close, and where neither Markdown nor HTML applies."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # how Python holds a byte of a name that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    if unicodedata.category(character) in _CONTROLS or unicodedata.bidirectional(character) in _REORDERING:
        return character.encode("unicode_escape").decode()
    return character

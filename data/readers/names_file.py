"""Reads a file of class names, such as classes.txt: a name a line, or numbered throughout."""

import re
from collections.abc import Collection, Set
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import SYNSET, canonical
from halfstep.data.readers.tree import Tree
from halfstep.data.text import decode
from halfstep.data.waiting import watched

NAME_FILES = re.compile(
    r"^(classes|class_?names|synsets|synset_words|LOC_synset_mapping|label_list|labels)\.txt$", re.IGNORECASE
)

Names = dict[int, str]

_NUMBER_FIRST = re.compile(r'"?(?P<number>\d+)"?[\s,;:|=]+(?P<name>.+)')
_NUMBER_LAST = re.compile(r"(?P<name>.+?)[\s,;:|=]+(?P<number>\d+)")
_COMMENT = re.compile(r"(^|\s+)(#|//)\s+(?!\d+$).+")
_EMPTY = re.compile(r"[\s,;]*")  # a spreadsheet's empty row keeps its separators


@watched
def name_files(root: Path) -> list[Path]:
    return Tree(root).files_like(NAME_FILES)


@watched
def read_lines(path: Path, encoding: str | None) -> list[str]:
    lines = [_COMMENT.sub("", line.strip()) for line in decode(path.read_bytes(), encoding, path).splitlines()]
    lines = [canonical(line) for line in lines if not _EMPTY.fullmatch(line)]
    has_empty_column = all(line.endswith((",", ";")) for line in lines)
    return [line.rstrip(",; ") for line in lines] if has_empty_column else lines


def read_names(path: Path, numbers: Set[int], known: Collection[str], encoding: str | None) -> Names:
    """The name of each number. `known` are names that are certain to be classes, and so are no title."""
    lines = read_lines(path, encoding)
    names = _numbered(lines, _NUMBER_FIRST, numbers)
    if not names:
        names = _numbered(lines, _NUMBER_LAST, numbers)
        if not numbers <= names.keys() or len(set(names.values())) == 1:  # `Boeing 737` and `grade 1` are names
            names = _counted(lines, numbers, known, path)
    for separator in "\t,;|":
        if all(separator in name and not (SYNSET.match(name) or name.startswith('"')) for name in names.values()):
            raise DataError(f"{path} has other columns, as in {lines[-1]!r:.80}. Leave only numbers and names.")
    return {number: _class_name(name) for number, name in names.items()}


def _numbered(lines: list[str], pattern: re.Pattern[str], numbers: Set[int]) -> Names:
    """Empty unless every line has a number of its own. Titles may come first, if the rest names every label."""
    matches = [pattern.fullmatch(line) for line in lines]
    titles = next((count for count, match in enumerate(matches) if match), 0)
    names = {int(match["number"]): match["name"] for match in matches if match}
    is_whole = len(names) == len(lines) - titles
    return names if is_whole and (titles == 0 or (len(names) > 1 and numbers <= names.keys())) else {}


def _counted(lines: list[str], numbers: Set[int], known: Collection[str], path: Path) -> Names:
    """Lines count from 0 or from 1. With any to spare, the first may be a title, and then they fit in two ways."""
    is_partly_numbered = numbers <= {int(match["number"]) for match in map(_NUMBER_FIRST.fullmatch, lines) if match}
    if lines and not is_partly_numbered:
        has_no_title = SYNSET.match(lines[0]) or _class_name(lines[0]) in known
        if 0 in numbers and (max(numbers) == len(lines) - 1 or (has_no_title and max(numbers) < len(lines))):
            return dict(enumerate(lines))
        if 0 not in numbers and max(numbers) == len(lines):
            return dict(enumerate(lines, 1))
    raise DataError(
        f"{path} has {len(lines):,} lines, which do not fit labels from {min(numbers)} to {max(numbers)} in exactly "
        f"one way. Start each name's line with its number, as in `{min(numbers)} NAME`, and remove the other lines."
    )


def _class_name(text: str) -> str:
    text = text.strip('"')
    synset = SYNSET.match(text)
    return synset[0] if synset else text

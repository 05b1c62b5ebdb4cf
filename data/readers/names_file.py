"""Reads a file of class names, such as classes.txt. The labels in use help to tell its names from its other lines."""

import re
from collections.abc import Sequence, Set
from pathlib import Path
from statistics import mode

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import SYNSET, canonical, column_called, encoding_warning
from halfstep.data.indexing.tables import cells_of
from halfstep.data.text import read_lines
from halfstep.data.waiting import watched

NAME_FILES = (
    "classes.txt",
    "classnames.txt",
    "class_names.txt",
    "synsets.txt",
    "synset_words.txt",
    "LOC_synset_mapping.txt",
    "label_list.txt",
    "labels.txt",
)

Names = dict[int, str]

_NUMBER_FIRST = re.compile(r"(?P<number>\d+)[\s,;:|=]+(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)[\s,;:|=]+(?P<number>\d+)")
_COMMENT = re.compile(r"(^(#+|//+|;+|%+|--+)|\s+(#|//))\s+(?!\d+$).+|^[-=#*_]{3,}$|^/\*.*\*/$|^<!--.*-->$")
_DOUBTFUL_COMMENT = re.compile(r"(#|//|;|%).*")  # or a name, such as `#ff0000`, or `% 7` in a numbered file
_HEADING_WORDS = r"class(?:es)?|labels?|names?|categor(?:y|ies)|species|synsets?|wnids?|id|index"
_HEADING = re.compile(rf"(?:\W|_|{_HEADING_WORDS})*(?:{_HEADING_WORDS})\W*", re.IGNORECASE)
_TITLE = re.compile(rf"(?<![a-z])(?:{_HEADING_WORDS})(?![a-z])|:$|^\d+$|^{_HEADING.pattern}$", re.IGNORECASE)
_NAME_HEADINGS = ("classname", "labelname", "synset", "wnid", "name", "class", "category", "label")
_NUMBER_HEADINGS = ("classid", "labelid", "classindex", "index", "idx", "id", "number", "label", "class")


@watched
def read_names(path: Path, numbers: Set[int], hinted: Names, where: Path) -> tuple[Names, list[str]]:
    """The name of each number, and what had to be guessed. `where` has the labels, and `hinted` their folders."""
    lines = _without_comments(read_lines(path), len(numbers))
    if any("\0" in line for line in lines):
        raise DataError(f"{path} has NUL characters in it. Save it as UTF-8 text.")
    if not lines or not (lines := _without_other_columns(lines, numbers)):
        return {}, [f"warning: {path.name} has no names in it"]
    remarks = encoding_warning(lines, path.name)
    if names := _numbered_lines(lines, _NUMBER_FIRST, numbers):
        return names, remarks
    names = _numbered_lines(lines, _NUMBER_LAST, numbers)
    if numbers <= names.keys() and len(set(names.values())) > 1:  # not `Boeing 737` or `grade 1`
        return names, remarks
    numbered = {line: int(match["number"]) for line in lines if (match := _NUMBER_FIRST.fullmatch(line))}
    if numbers <= set(numbered.values()) and (odd := [line for line in lines if line not in numbered]):
        raise DataError(f"{path} numbers its names, but {odd[-1][:80]!r} is not a number and a name. Correct it.")

    # `label` may be a class too, so a line is a header only if no name is like it, and the labels can spare it.
    titles = next((count for count, line in enumerate(lines) if not _TITLE.search(line)), 0)
    if titles and not any(map(_TITLE.search, lines[titles:])) and _counted(lines[titles:], numbers):
        remarks.append(f"{canonical(lines[0])!r} in {path.name} is taken for a header")
        lines = lines[titles:]
    fitting = _counted(lines, numbers)
    if confirmed := [names for names in fitting if hinted and hinted.items() <= names.items()]:
        return confirmed[0], remarks
    if len(fitting) == 2:
        raise DataError(
            f"the labels in {where} could count the lines of {path} from 0 or from 1. "
            f"Start each line with its number, as in `0 {_class_name(lines[0])}`, and any header with `# `."
        )
    if fitting and not SYNSET.match(lines[0]) and (_counted(lines[1:], numbers) or _HEADING.fullmatch(lines[0])):
        remarks.append(
            f"warning: {path.name} has {len(lines):,} lines for {len(numbers):,} labels, and its first, "
            f"{canonical(lines[0])!r}, is taken for a class. If it is a header, start it with `# `"
        )
    return (fitting or [dict(enumerate(map(_class_name, lines)))])[0], remarks


def _counted(lines: list[str], numbers: Set[int]) -> list[Names]:
    """The lines counted from 0 and from 1, where that gives every number a name."""
    readings = (dict(enumerate(map(_class_name, lines), start)) for start in (0, 1))
    return [names for names in readings if numbers <= names.keys()]


def _without_comments(lines: list[str], labels: int) -> list[str]:
    lines = [text for line in lines if (text := _COMMENT.sub("", line.strip()))]
    plain = [line for line in lines if not _DOUBTFUL_COMMENT.fullmatch(line)]
    spare = len(plain) == labels or (len(plain) > labels and all(" " in line for line in {*lines} - {*plain}))
    lines = plain if spare else lines
    # A spreadsheet's empty rows leave their separators. In a file without any, `;` is a class like another.
    is_table = 2 * sum("," in line or ";" in line for line in lines) > len(lines)
    return [line for line in lines if line.strip(",; ") or not is_table]


def _without_other_columns(lines: list[str], numbers: Set[int]) -> list[str]:
    """Of a table, only the names and their numbers. `tench, Tinca tinca` is one name: no header or number parts it."""
    for separator in "\t,;|":
        table = [cells_of(line, separator) for line in lines]
        width = mode(map(len, table))
        rows = [row for row in table if len(row) == width]
        decimal = [n for n in range(width) if _mostly_numbers([row[n] for row in rows])]
        words = [n for n in range(width) if n not in decimal and any(row[n] for row in rows)]
        first = next((at for at, row in enumerate(table) if row in rows and _has_numbers(row, decimal)), 0)
        first += not decimal  # then only a header can make it a table
        headers = [row for row in table[:first] if len(row) == width]
        name = _column_among(words, headers, _NAME_HEADINGS)
        is_ragged = any(len(row) > width and _has_numbers(row, decimal) for row in table)  # its names hold commas
        if width == 1 or is_ragged or (name is None and not (decimal and len(words) == 1)):
            continue
        body = [row + [""] * width for row in table[first:]]
        fitting = (n for n in decimal if n == 0 or set(map(str, numbers)) <= {row[n] for row in body})
        number = _column_among(decimal, headers, _NUMBER_HEADINGS)
        number, name = next(fitting, None) if number is None else number, words[0] if name is None else name
        if number is not None or all(len(row) == width for row in table[first:]):
            return [row[name] if number is None else f"{row[number]} {row[name]}".strip() for row in body]
    return [line.rstrip(",; ") for line in lines] if all(line.endswith((",", ";")) for line in lines) else lines


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(str.isdecimal, cells)) > sum(map(bool, cells))


def _has_numbers(row: list[str], columns: list[int]) -> bool:
    return not columns or any(row[column].isdecimal() for column in columns)


def _column_among(columns: list[int], headers: list[list[str]], headings: Sequence[str]) -> int | None:
    found = (column_called([header[column] for column in columns], headings) for header in headers)
    return next((columns[at] for at in found if at is not None), None)


def _numbered_lines(lines: list[str], pattern: re.Pattern[str], numbers: Set[int]) -> Names:
    """Empty unless every line, titles and a header aside, has a number of its own."""
    matches = [pattern.fullmatch(line) for line in lines]
    above = next((count for count, match in enumerate(matches) if match), 0)
    names = {int(match["number"]): _class_name(match["name"]) for match in matches if match}
    believable = above == 0 or (len(names) > 1 and (above == 1 or numbers <= names.keys()))
    return names if believable and len(names) == len(lines) - above else {}


def _class_name(text: str) -> str:
    synset = SYNSET.match(text := text.strip('"'))
    return synset[0] if synset else canonical(text)

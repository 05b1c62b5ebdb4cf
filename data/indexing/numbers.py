"""Finds the class names that numbered labels stand for."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..errors import DataError
from .listing import Listing, Source
from .names import SYNSET, canonical, some_of
from .tables import read_lines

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


def own_names(listing: Listing, source: Source, root: Path) -> Names:
    """For the split that defines the classes. Synsets come first, because every other copy of ImageNet uses them."""
    hinted = _hinted(listing)
    if hinted and all(map(SYNSET.fullmatch, hinted.values())):
        return hinted
    declared = source.class_names() or _from_file(listing, source, root)
    if declared and (nameless := sorted(_numbers(listing) - declared.keys())):
        raise DataError(
            f"{source.where} has labels beyond its {len(declared)} class names: {some_of(map(str, nameless))}. "
            "Correct the labels, or add the names."
        )
    return _made_distinct(declared) or hinted or {number: str(number) for number in _numbers(listing)}


def names_among(
    classes: Collection[str], listing: Listing, source: Source, root: Path, training_names: Callable[[], Names]
) -> Names:
    """For a split that must fit known classes: the first reading of its numbers that does."""
    numbers = _numbers(listing)
    as_written = {int(name): name for name in classes if name.isdecimal()}
    doubt = None

    def readings() -> Iterator[Names]:
        nonlocal doubt
        yield _hinted(listing)
        try:
            if declared := source.class_names() or _from_file(listing, source, root):
                yield _made_distinct(declared)
        except DataError as error:
            doubt = error
        if 0 in as_written:
            yield as_written
        # Caffe, Paddle and timm all number ImageNet from 0 in synset order. The devkit's ids start at 1.
        if 0 in numbers and len(classes) == 1000 and all(map(SYNSET.fullmatch, classes)):
            yield dict(enumerate(sorted(classes)))
        yield training_names()  # late, because it may have to index the training set
        yield as_written

    closest: Names = {}
    for names in readings():
        if all(names.get(number) in classes for number in numbers):
            return names
        closest = closest or (names if numbers <= names.keys() else {})
    if closest or as_written:
        return closest or as_written  # matching them will name the classes that do not fit
    raise doubt or DataError(
        f"{source.where} has numbers for labels, and nothing says which class each one is. "
        f"Add {root / NAME_FILES[0]}, with a line such as `0 {next(iter(classes))}` for each."
    )


def names_like_training(listing: Listing, training: Names) -> Names:
    """Training's numbering, unless the split's own paths show that it has another."""
    hinted = _hinted(listing)
    return hinted if hinted and set(hinted.values()) <= set(training.values()) else training


def _numbers(listing: Listing) -> set[int]:
    return set(map(int, listing.labels))


def _hinted(listing: Listing) -> Names:
    return dict(zip(map(int, listing.labels), listing.hints, strict=False))


def _made_distinct(names: Names) -> Names:
    """ImageNet has a bird and a machine that are both called crane."""
    uses = Counter(names.values())
    return {number: canonical(name if uses[name] == 1 else f"{name} ({number})") for number, name in names.items()}


def _from_file(listing: Listing, source: Source, root: Path) -> Names:
    """Reads lines of `name`, `number name` or `synset description`."""
    path = next((root / name for name in NAME_FILES if (root / name).is_file()), None)
    if path is None or path == source.where:
        return {}
    lines = [line.strip() for line in read_lines(path) if line.strip()]
    if (numbered := _numbered_lines(lines)) is not None:
        return numbered
    names = [_class_name(line) for line in lines]
    numbers, hinted = _numbers(listing), _hinted(listing)
    starts = [start for start in (0, 1) if numbers <= set(range(start, start + len(names)))]
    if len(starts) == 2:
        starts = [start for start in starts if hinted and hinted.items() <= dict(enumerate(names, start)).items()]
        if not starts:
            raise DataError(
                f"the labels in {source.where} could count the lines of {path} from 0 or from 1. "
                f"Start each line with its number, as in `0 {names[0]}`."
            )
    return dict(enumerate(names, starts[0] if starts else 0))


def _numbered_lines(lines: list[str]) -> Names | None:
    """None unless every line, a header aside, starts with a number of its own."""
    matches = [re.fullmatch(r"(\d+)[\s,;:]+(.+)", line) for line in lines]
    if len(matches) > 2 and not matches[0]:
        del matches[0]
    names = {int(match[1]): _class_name(match[2].strip('"')) for match in matches if match}
    return names if len(names) == len(matches) else None


def _class_name(text: str) -> str:
    synset = SYNSET.match(text)
    return synset[0] if synset else canonical(text)

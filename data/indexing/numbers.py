"""Finds the class names that numbered labels stand for."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Listing, Source
from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.data.text import read_lines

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

_NUMBER_FIRST = re.compile(r"(?P<number>\d+)[\s,;:]+(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)[\s,;:]+(?P<number>\d+)")


@dataclass(frozen=True)
class Numbered:
    """A split whose labels are numbers."""

    listing: Listing
    source: Source
    root: Path

    def own_names(self) -> Names:
        """For the split that defines the classes. Synsets come first, because every copy of ImageNet uses them."""
        if self._hinted and all(map(SYNSET.fullmatch, self._hinted.values())):
            return self._hinted
        declared = self._declared()
        if _contradict(self._hinted, declared):
            return self._hinted
        if declared and (nameless := sorted(self._numbers - declared.keys())):
            raise DataError(
                f"{self.source.where} has labels beyond its {len(declared)} class names: "
                f"{some_of(map(str, nameless))}. Correct the labels, or add the names."
            )
        return declared or self._hinted or {number: str(number) for number in self._numbers}

    def names_among(self, classes: Collection[str], training: Callable[[], "Numbered | None"]) -> Names:
        """For a split that must fit known classes: the first mapping of its numbers that names any of them.

        Training and a later evaluation both call this, so they cannot disagree.
        """
        if self._hinted and set(self._hinted.values()) <= set(classes):
            return self._hinted  # which saves indexing the training set
        ambiguity = None

        def readings() -> Iterator[Names]:
            nonlocal ambiguity
            with suppress(DataError):  # a copy for evaluation may have the training list and not its images
                if trained := training():
                    yield self._names_like(trained)
            try:
                yield self._declared()
            except DataError as error:
                ambiguity = error
            yield {int(name): name for name in classes if name.isdecimal()}
            if len(classes) == 1000 and all(map(SYNSET.fullmatch, classes)) and self._numbered_like_imagenet():
                yield dict(enumerate(sorted(classes)))

        closest = self._hinted
        for names in readings():
            if any(names.get(number) in classes for number in self._numbers):
                return next((own for own in (self._embedded, self._hinted) if _contradict(own, names)), names)
            closest = closest or names
        if closest:
            return closest  # matching them will name the classes that do not fit
        raise ambiguity or DataError(
            f"{self.source.where} has numbers for labels, and nothing says which class each one is. "
            f"Add {self.root / NAME_FILES[0]}, with a line such as `0 {min(classes)}` for each."
        )

    @cached_property
    def _numbers(self) -> set[int]:
        return set(map(int, self.listing.labels))

    @cached_property
    def _hinted(self) -> Names:
        return dict(zip(map(int, self.listing.labels), self.listing.hints, strict=False))

    @cached_property
    def _embedded(self) -> Names:
        return _made_distinct(self.source.class_names())

    def _declared(self) -> Names:
        return self._embedded or _made_distinct(self._from_file())

    def _names_like(self, training: "Numbered") -> Names:
        """Training's numbering, unless both splits' folders or schemas say which numbers go together."""
        names = training.own_names()
        if not set(self._hinted.values()).isdisjoint(training._hinted.values()):
            mine, theirs = self._hinted, training._hinted
        elif self._embedded and training._embedded:
            mine, theirs = self._embedded, training._embedded
        else:
            return names
        known = {clue: names.get(number, clue) for number, clue in theirs.items()}
        return {number: known.get(clue, clue) for number, clue in mine.items()}

    def _numbered_like_imagenet(self) -> bool:
        """Caffe, Paddle and timm count from 0 in synset order. The devkit counts from 1; 0 to 9 is another dataset."""
        has_gaps = max(self._numbers) >= len(self._numbers)
        return 0 in self._numbers and (has_gaps or len(self._numbers) == 1000)

    def _from_file(self) -> Names:
        """Reads lines of `name`, `number name`, `name number` or `synset description`."""
        path = next((self.root / name for name in NAME_FILES if (self.root / name).is_file()), None)
        if path is None or path == self.source.where:
            return {}
        lines = [line.strip() for line in read_lines(path) if line.strip()]
        if names := _numbered_lines(lines, _NUMBER_FIRST):
            return names
        names = _numbered_lines(lines, _NUMBER_LAST)
        if self._numbers <= names.keys() and len(set(names.values())) > 1:  # not `Boeing 737` or `grade 1`
            return names
        in_order = [_class_name(line) for line in lines]
        readings = [dict(enumerate(in_order, start)) for start in (0, 1)]
        fitting = [names for names in readings if self._numbers <= names.keys()]
        if len(fitting) == 2:
            fitting = [names for names in fitting if self._hinted and self._hinted.items() <= names.items()]
            if not fitting:
                raise DataError(
                    f"the labels in {self.source.where} could count the lines of {path} from 0 or from 1. "
                    f"Start each line with its number, as in `0 {in_order[0]}`."
                )
        return (fitting or readings)[0]


def _contradict(clues: Names, names: Names) -> bool:
    """Whether a split's own paths or schema plainly give a number another class. `sea_lion` may be `sea lion`."""
    known = {name for name in names.values() if not name.isdecimal()}
    return any(
        clue in known or (SYNSET.fullmatch(clue) and SYNSET.fullmatch(names.get(number, "")))
        for number, clue in clues.items()
        if clue != names.get(number)
    )


def _made_distinct(names: Names) -> Names:
    """ImageNet has a bird and a machine that are both called crane."""
    uses = Counter(names.values())
    return {number: canonical(name if uses[name] == 1 else f"{name} ({number})") for number, name in names.items()}


def _numbered_lines(lines: list[str], pattern: re.Pattern[str]) -> Names:
    """Empty unless every line, a header aside, has a number of its own."""
    matches = [pattern.fullmatch(line) for line in lines]
    if len(matches) > 2 and not matches[0]:
        del matches[0]
    names = {int(match["number"]): _class_name(match["name"].strip('"')) for match in matches if match}
    return names if len(names) == len(matches) else {}


def _class_name(text: str) -> str:
    synset = SYNSET.match(text)
    return synset[0] if synset else canonical(text)

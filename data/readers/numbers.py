"""Finds the class names that numbered labels stand for."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Found
from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.data.readers.names_file import Names, read_names

IMAGENET_CLASSES = 1000


def is_numbered(found: Found) -> bool:
    return found.source.has_written_labels and all(map(str.isdecimal, found.listing.labels))


@dataclass(frozen=True)
class Numbered:
    """A split whose labels are numbers."""

    found: Found
    name_files: list[Path]
    encoding: str | None

    def own_names(self) -> Names:
        """For the split that defines the classes. Synsets come first, because every copy of ImageNet uses them."""
        where = self.found.source.where
        if self._by_path and all(map(SYNSET.fullmatch, self._by_path.values())):
            return self._by_path
        declared = self._declared(self._by_path.values())
        if contradicted := _contradictions(self._by_path, declared):
            number = contradicted[0]
            raise DataError(
                f"in {where}, the images with the label {number} are in the folder {self._by_path[number]}, but that "
                f"number's name is given as {declared.get(number)}. Correct the names, or remove their file."
            )
        if declared and (nameless := sorted(self._numbers - declared.keys())):
            raise DataError(
                f"{where} has labels beyond its {len(declared)} class names: {some_of(map(str, nameless))}. The names "
                f"run from {min(declared)} to {max(declared)}, and the labels from {min(self._numbers)} to "
                f"{max(self._numbers)}. If one counts from 0 and the other from 1, renumber the names. Otherwise "
                "correct the labels, or add the names."
            )
        return declared or self._by_path or {number: str(number) for number in self._numbers}

    def names_among(self, classes: Collection[str], training: Callable[[], "Numbered | None"]) -> Names:
        """For a split that must fit known classes: the first numbering that names any of them.

        Training and a later evaluation both call this, so they cannot disagree.
        """
        if self._by_path and set(self._by_path.values()) <= set(classes):
            return self._by_path  # which saves indexing the training set
        closest = self._by_path
        for names in self._numberings(classes, training):
            if any(names.get(number) in classes for number in self._numbers):
                # The split's own names win, so that matching them names the classes that do not fit.
                contradicting = [own for own in (self._stated, self._by_path) if _contradictions(own, names)]
                return contradicting[0] if contradicting else names
            closest = closest or names
        if closest:
            return closest  # matching them will name the classes that do not fit
        raise DataError(
            f"{self.found.source.where} has numbers for labels, and nothing says which class each one is. "
            f"Add classes.txt to data.root, with a line such as `0 {min(classes)}` for each."
        )

    def _numberings(self, classes: Collection[str], training: Callable[[], "Numbered | None"]) -> Iterator[Names]:
        if trained := training():
            yield self._names_like(trained)
        yield self._declared(classes)
        yield {int(name): name for name in classes if name.isdecimal()}
        # Caffe, Paddle and timm count from 0 in synset order. The devkit counts from 1, and 0 to 9 is another dataset.
        is_whole_or_has_gaps = len(self._numbers) == IMAGENET_CLASSES or max(self._numbers) >= len(self._numbers)
        is_imagenet = len(classes) == IMAGENET_CLASSES and all(map(SYNSET.fullmatch, classes))
        if is_imagenet and 0 in self._numbers and is_whole_or_has_gaps:
            yield dict(enumerate(sorted(classes)))

    def _names_like(self, training: "Numbered") -> Names:
        """Training's numbering, unless both splits' folders or schemas say which numbers go together."""
        names = training.own_names()
        if not set(self._by_path.values()).isdisjoint(training._by_path.values()):
            mine, theirs = self._by_path, training._by_path
        elif self._stated and training._stated:
            mine, theirs = self._stated, training._stated
        else:
            return names
        known = {clue: names.get(number, clue) for number, clue in theirs.items()}
        return {number: known.get(clue, clue) for number, clue in mine.items()}

    def _declared(self, known: Collection[str]) -> Names:
        if self._stated or not self.name_files:
            return self._stated
        first, *others = (read_names(path, self._numbers, known, self.encoding) for path in self.name_files)
        if any(names != first for names in others):
            raise DataError(
                f"{' and '.join(map(str, self.name_files))} name the classes differently. Keep one of them."
            )
        return made_distinct(first)

    @cached_property
    def _numbers(self) -> set[int]:
        return set(map(int, self.found.listing.labels))

    @cached_property
    def _by_path(self) -> Names:
        return dict(zip(map(int, self.found.listing.labels), self.found.listing.path_names, strict=False))

    @cached_property
    def _stated(self) -> Names:
        return made_distinct(dict(enumerate(self.found.listing.stated_names)))


def _contradictions(clues: Names, names: Names) -> list[int]:
    """The numbers to which a split's own paths or schema plainly give another class. `sea_lion` may be `sea lion`."""
    known = {name for name in names.values() if not name.isdecimal()}
    differing = [(number, clue) for number, clue in clues.items() if clue != names.get(number)]
    return [
        number
        for number, clue in differing
        if clue in known or (SYNSET.fullmatch(clue) and SYNSET.fullmatch(names.get(number, "")))
    ]


def made_distinct(names: Names) -> Names:
    """ImageNet has a bird and a machine that are both called crane."""
    uses = Counter(names.values())
    return {number: canonical(name if uses[name] == 1 else f"{name} ({number})") for number, name in names.items()}

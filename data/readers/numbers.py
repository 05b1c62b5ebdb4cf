"""Finds the class names that numbered labels stand for."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Listing, Source
from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.data.readers.names_file import NAME_FILES, Names, read_names
from halfstep.data.waiting import watched


@watched
def find_name_file(root: Path) -> Path | None:
    return next((root / name for name in NAME_FILES if (root / name).is_file()), None)


@dataclass(frozen=True)
class Numbered:
    """A split whose labels are numbers."""

    listing: Listing
    source: Source
    root: Path
    remarks: list[str] = field(default_factory=list)  # grows by what naming them had to guess or set aside

    def own_names(self) -> Names:
        """For the split that defines the classes. Synsets come first, because every copy of ImageNet uses them."""
        if self._hinted and all(map(SYNSET.fullmatch, self._hinted.values())):
            return self._hinted
        declared = self._declared()
        if _contradict(self._hinted, declared):
            self.remarks.append(
                "warning: the class names given for the numbers contradict the folders, which are followed"
            )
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
        return made_distinct(self.source.class_names())

    def _declared(self) -> Names:
        return self._embedded or made_distinct(self._from_file())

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
        path = find_name_file(self.root)
        if path is None or path == self.source.where:
            return {}
        names, remarks = read_names(path, self._numbers, self._hinted, self.source.where)
        self.remarks.extend(remarks)
        return names


def _contradict(clues: Names, names: Names) -> bool:
    """Whether a split's own paths or schema plainly give a number another class. `sea_lion` may be `sea lion`."""
    known = {name for name in names.values() if not name.isdecimal()}
    return any(
        clue in known or (SYNSET.fullmatch(clue) and SYNSET.fullmatch(names.get(number, "")))
        for number, clue in clues.items()
        if clue != names.get(number)
    )


def made_distinct(names: Names) -> Names:
    """ImageNet has a bird and a machine that are both called crane."""
    uses = Counter(names.values())
    return {number: canonical(name if uses[name] == 1 else f"{name} ({number})") for number, name in names.items()}

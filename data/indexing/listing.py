"""What every reader yields: for each split, its images and their labels as the files give them."""

import posixpath
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from halfstep.data.index import OWN_FILE, PLACE
from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.strings import Strings

UNSTATED = ""  # the split of rows whose source names none

Place = tuple[int, int, int]


class Row(NamedTuple):
    image: str
    label: str
    place: Place = OWN_FILE


@dataclass(frozen=True, eq=False)
class Listing:
    names: Strings
    places: np.ndarray
    archives: Strings
    codes: np.ndarray  # each image's position in `labels`
    labels: list[str]  # each once
    path_names: list[str] = field(default_factory=list)  # each label's synset or folder, if those go one to one
    stated_names: list[str] = field(default_factory=list)  # the classes by number, if the format stores them
    remark: str = ""  # what was left out
    fault: str = ""  # why it cannot be used. That matters only to a job that needs this split

    @classmethod
    def of(cls, rows: Iterable[tuple[str, str, Place]], archives: Iterable[str] = (), **facts: Any) -> Self:
        names: list[str] = []
        codes, places = array("i"), array("q")
        code_of: dict[str, int] = {}
        for name, label, place in rows:
            names.append(name)
            codes.append(code_of.setdefault(label, len(code_of)))
            places.extend(place)
        return cls(
            Strings.of(names),
            np.frombuffer(places, [(name, np.int64) for name in PLACE.names or ()]).astype(PLACE),
            Strings.of(archives),
            np.array(codes, np.int32),
            [canonical(label) for label in code_of],
            _path_names(names, codes),
            **facts,
        )

    def leaving_out(self, counts: Mapping[str, int]) -> Self:
        kinds = some_of(f"{count:,} {kind}" for kind, count in Counter(counts).most_common() if count)
        if not kinds:
            return self
        return replace(self, remark=f"{self.remark}, {kinds}" if self.remark else f"left out: {kinds}")

    def rows(self) -> Iterable[tuple[str, str]]:
        return zip(self.names, map(self.labels.__getitem__, self.codes.tolist()), strict=True)

    def __len__(self) -> int:
        return len(self.codes)


class Source(ABC):
    """Where images and their labels are stored. Subclasses are dataclasses, and their repr is the cache key."""

    worth_caching: ClassVar[bool] = True
    has_written_labels: ClassVar[bool] = False  # which may be numbers that stand for names, or mistakes

    @property
    @abstractmethod
    def layout(self) -> str:
        """A short description for messages."""

    @property
    def where(self: Any) -> Path:
        """The file or folder to name in a message: by default, the first path in the first field."""
        paths = getattr(self, fields(self)[0].name)
        return paths[0] if isinstance(paths, tuple) else paths

    @abstractmethod
    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        """By split."""


class Found(NamedTuple):
    source: Source
    listing: Listing


def _path_names(names: Iterable[str], codes: Iterable[int]) -> list[str]:
    path_names: dict[int, str] = {}
    for name, code in zip(names, codes, strict=True):
        synset = SYNSET.search(name)
        path_name = synset[0] if synset else posixpath.basename(name.rpartition("/")[0])
        if not path_name or path_names.setdefault(code, path_name) != path_name:
            return []
    is_one_to_one = len(set(path_names.values())) == len(path_names) > 1
    return [canonical(name) for name in path_names.values()] if is_one_to_one else []

"""From a split's labels to its classes. They are matched by name, never by position."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.listing import Found
from halfstep.data.indexing.names import SYNSET, canonical, in_class_order, quoted, some_of
from halfstep.data.readers.detect import Splits
from halfstep.data.readers.labels import check_labels
from halfstep.data.readers.names_file import name_files, read_lines
from halfstep.data.readers.numbers import IMAGENET_CLASSES, Numbered, is_numbered, made_distinct


class Classes:
    """Unless they are given, the first split that is labelled defines them."""

    def __init__(self, splits: Splits, given: Sequence[str] | None) -> None:
        self.names = list(given or ())
        self._splits, self._are_given = splits, given is not None

    def label(self, found: Found, *, is_training: bool) -> Split:
        source, listing = found
        if listing.fault:
            raise DataError(listing.fault)
        if source.has_written_labels:
            check_labels(found, is_training, lambda: self._listed)
        labels = listing.labels
        if numbers := self._numbered(found):
            known = set(map(canonical, self.names))
            names = numbers.names_among(known, self._numbered_training) if known else numbers.own_names()
            labels = [names.get(int(label), f"number {label}") for label in labels]
        self.names = self.names or self._in_order(labels, listing.stated_names)
        position = {canonical(name): number for number, name in enumerate(self.names)}
        if unknown := in_class_order(set(labels) - position.keys()):
            missing_from = "the model was not trained on" if self._are_given else "training has no images of"
            or_hold_out = "" if self._are_given else " Or validate on a part of training, with data.holdout=0.1."
            raise DataError(
                f"{source.where} has classes that {missing_from}: {some_of(map(quoted, unknown))}. "
                f"Name them as the known classes are named ({some_of(map(quoted, self.names), 3)}), or take them out."
                + or_hold_out
            )
        matched = np.array([position[label] for label in labels], np.int64)[listing.codes]
        return Split.of(self._splits.root, listing.names, matched, listing.places, listing.archives)

    def _in_order(self, labels: list[str], stated_names: list[str]) -> list[str]:
        """Sorted, except that a public set keeps its order, as do 1,000 stated names, which may be ImageNet's."""
        stated = list(made_distinct(dict(enumerate(stated_names))).values())
        is_imagenet = len(stated) == IMAGENET_CLASSES and not all(map(SYNSET.fullmatch, stated))
        if (is_imagenet or self._splits.reading.dataset) and set(labels) <= set(stated):
            return stated
        return in_class_order(labels)

    def _numbered(self, found: Found) -> Numbered | None:
        if not is_numbered(found):
            return None
        files = [path for path in self._name_files if path != found.source.where]
        return Numbered(found, files, self._splits.reading.encoding)

    def _numbered_training(self) -> Numbered | None:
        with suppress(DataError):  # a copy for evaluation may have only part of the training set
            if found := self._splits.find("train"):
                return self._numbered(found)
        return None

    @cached_property
    def _name_files(self) -> list[Path]:
        return name_files(self._splits.root)

    @cached_property
    def _listed(self) -> set[str]:
        encoding = self._splits.reading.encoding
        return {*self.names, *(line for path in self._name_files for line in read_lines(path, encoding))}

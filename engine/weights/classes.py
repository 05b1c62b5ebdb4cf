"""Finds which of a classifier's outputs stands for each of a dataset's classes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.sources import Weights
from halfstep.models.imagenet import SYNSETS, indices_of

NAME_THE_OUTPUTS = "Add model.classes=FILE, a text file with the class of each output, one a line and in their order"
_RENAME = f"{NAME_THE_OUTPUTS}. Or name the data's classes by their synsets, such as n01440764"


class UnclearClasses(UserError):
    """The data and the weights both look like ImageNet's, and the names do not say which class is which."""


@dataclass(frozen=True)
class ClassMatch:
    outputs: list[int]  # for each of the data's classes
    remark: str = ""  # how they were found, unless by equal names


def match_classes(weights: Weights, classes: list[str]) -> ClassMatch | None:
    """By equal names, then as ImageNet's classes. None if the weights have other classes, or name none."""
    known = weights.presumed_classes
    if not known:
        return None
    if outputs := _positions(list(map(canonical, classes)), list(map(canonical, known))):
        return ClassMatch(outputs)
    return _as_imagenet(classes, known)


def _as_imagenet(classes: list[str], known: list[str]) -> ClassMatch | None:
    ours, theirs = indices_of(classes), indices_of(known)
    if outputs := _positions(ours, theirs):
        return ClassMatch(outputs, "classes matched as ImageNet's")
    if len(set(theirs) - {None}) < len(SYNSETS) or any(map(SYNSET.fullmatch, classes)):
        return None
    if all(map(str.isdecimal, classes)) and max(map(int, classes)) <= len(SYNSETS):
        raise UnclearClasses(
            f"the class numbers {some_of(classes, 3)} may not be ImageNet's indices, which run from 0 to 999: the "
            f"devkit's IDs count from 1 in another order, and a subset may have numbers of its own.\n{_RENAME}."
        )
    unclear = [name for name, index in zip(classes, ours, strict=True) if index is None]
    if 2 * len(unclear) <= len(classes):
        raise UnclearClasses(
            f"the classes look like ImageNet's, but these name none of them, or more than one: "
            f"{printable(some_of(unclear))}.\n{_RENAME}."
        )
    return None


def _positions(wanted: Sequence[Hashable], known: Sequence[Hashable]) -> list[int] | None:
    """None unless each of `wanted` is in `known` exactly once."""
    uses = Counter(known)
    position = {each: place for place, each in enumerate(known) if each is not None and uses[each] == 1}
    return [position[each] for each in wanted] if position.keys() >= set(wanted) else None

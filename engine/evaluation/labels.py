"""Opens one split of a dataset with the classifier's outputs for labels."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Index, Split
from halfstep.data.indexing.names import SYNSET, canonical, some_of
from halfstep.engine.loading.datasets import Files
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights import Weights
from halfstep.engine.weights.classes import NAME_THE_OUTPUTS, ClassMatch, UnclearClasses, match_classes
from halfstep.models.imagenet import SYNSETS, indices_of


@dataclass(frozen=True)
class Labelled:
    split: Split
    classes: list[str]  # one for each output
    layout: str
    remark: str = ""


def open_labelled(files: Files, split: str, weights: Weights) -> Labelled:
    known = weights.presumed_classes
    if not known:
        raise UserError(
            f"{weights.source} does not name its {weights.num_classes:,} classes, and a score depends on their order.\n"
            f"{NAME_THE_OUTPUTS}. Weights trained with torchvision's ImageFolder have them sorted as text: 1, 10, 2."
        )
    try:
        index = files.open(need={split}, classes=known)
    except DataError as refusal:
        return _under_other_names(files, split, weights, refusal)
    labelled = Labelled(getattr(index, split), known, index.layout)
    _refuse_shared_names(labelled, weights)
    return _checked_against_names(labelled, files, split, weights) if set(known) == {*SYNSETS} else labelled


def _under_other_names(files: Files, split: str, weights: Weights, refusal: DataError) -> Labelled:
    """The data and the weights may spell ImageNet's classes in different ways."""
    try:
        own = _with_own_names(files, split, is_numbered=False)
    except DataError:
        raise refusal from None
    if match := match_classes(weights, own.classes):
        return _relabelled(own, split, match, weights)
    if weights.classes or any(map(SYNSET.fullmatch, own.classes)):
        raise refusal
    raise _not_imagenets(own, files, weights)


def _not_imagenets(own: Index, files: Files, weights: Weights) -> UserError:
    kind = "ImageNet's" if weights.classes else f"{weights.num_classes:,} unnamed"
    return UserError(
        f"{weights.source} has {kind} classes, and nothing says which of them the classes of {files.root} are: "
        f"{printable(some_of(own.classes, 3))}.\n"
        f"{NAME_THE_OUTPUTS}. Or fine-tune on this data first (recipe=finetune)."
    )


def relabel(split: Split, new_labels: list[int] | np.ndarray) -> Split:
    """`new_labels` is indexed by the old ones."""
    return Split.of(split.root, split.names, np.asarray(new_labels)[split.labels], split.places, split.archives)


def _with_own_names(files: Files, split: str, *, is_numbered: bool) -> Index:
    """With the classes that training would find, since only the training split may say what numbers stand for."""
    index = files.open(need={split})
    if (is_numbered or all(map(str.isdecimal, index.classes))) and not set(index.classes) <= {*SYNSETS}:
        with suppress(DataError):
            return files.open(need={"train", split})
    return index


def _checked_against_names(labelled: Labelled, files: Files, split: str, weights: Weights) -> Labelled:
    """Against ImageNet's synsets, the index takes a list's numbers for positions. Names that it gives them win."""
    try:
        own = _with_own_names(files, split, is_numbered=True)
    except DataError:
        return labelled
    stated = np.array([None if index is None else SYNSETS[index] for index in indices_of(own.classes)], object)
    agree = stated[getattr(own, split).labels] == np.array(labelled.classes, object)[labelled.split.labels]
    try:
        match = match_classes(weights, own.classes)
    except UnclearClasses:
        if agree.mean() < 0.5:
            raise
        return labelled  # another spelling of some names, in the same order
    if agree.all():
        return labelled
    if match:
        return _relabelled(own, split, match, weights)
    raise _not_imagenets(own, files, weights)


def _relabelled(own: Index, split: str, match: ClassMatch, weights: Weights) -> Labelled:
    return Labelled(relabel(getattr(own, split), match.outputs), weights.class_names(), own.layout, match.remark)


def _refuse_shared_names(labelled: Labelled, weights: Weights) -> None:
    outputs = Counter(map(canonical, labelled.classes))  # ImageNet's English names have "crane" twice
    for name in (labelled.classes[label] for label in np.unique(labelled.split.labels)):
        if outputs[canonical(name)] > 1:
            raise UserError(
                f"{weights.source} has {outputs[canonical(name)]} classes called {name}, so the images of that name "
                "cannot be scored. Take them out, or give each class a name of its own."
            )

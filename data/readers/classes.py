"""From a dataset's sources to its index: labels are matched to classes by name, never by position."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache as once
from pathlib import Path

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.index import Index, Split
from halfstep.data.indexing.cache import load_listing
from halfstep.data.indexing.listing import Listing, Source
from halfstep.data.indexing.names import SYNSET, canonical, in_class_order, quoted, some_of
from halfstep.data.readers.numbers import Numbered, find_name_file, made_distinct

_MOST_SINGLETONS = 20  # a list of more images than this, no two of one class, is not a list of labels
_IMAGENET_CLASSES = 1000


def assemble(
    root: Path,
    sources: Mapping[str, Source],
    wanted: Collection[str],
    classes: Sequence[str] | None,
    cache: Path,
    others: Sequence[Path] = (),
) -> Index:
    """Indexes the `wanted` splits. Without `classes`, the first of them defines the classes.

    `others` are files and folders that may hold labels or images. The layout names those that are not used.
    """

    @once
    def listing_of(split: str) -> Listing:
        if not (listing := load_listing(sources[split], root, cache)):
            raise DataError(
                f"{sources[split].where} holds no labelled images. docs/data.md#layouts shows what is read."
            )
        return listing

    remarks: list[str] = []

    def numbered(split: str) -> Numbered | None:
        if split in sources and sources[split].may_be_numbered and listing_of(split).numbered:
            return Numbered(listing_of(split), sources[split], root, remarks)
        return None

    missing_from = "training has no images of" if classes is None else "the model was not trained on"
    splits: dict[str, Split] = {}
    for split in sorted(wanted):  # train, then val
        source, listing = sources[split], listing_of(split)
        labels = listing.labels
        if odd := next((label for label in labels if "\0" in label), None):
            raise DataError(f"{source.where} has a NUL character in the label {odd!r}. Save its labels as UTF-8 text.")
        all_differ = source.may_be_numbered and not listing.hints and len(labels) == len(listing) > _MOST_SINGLETONS
        if all_differ and split == "train":
            raise DataError(
                f"{source.where} gives each image a class of its own, such as {labels[0]!r}. "
                "Give it a column of labels, or move it out of the dataset."
            )
        if numbers := numbered(split):
            if classes is None:
                names = numbers.own_names()
            else:
                names = numbers.names_among(set(map(canonical, classes)), lambda: numbered("train"))
            labels = [names.get(int(label), f"number {label}") for label in labels]
        classes = _classes(labels, source) if classes is None else classes
        position = {canonical(name): number for number, name in enumerate(classes)}
        if unknown := in_class_order(set(labels) - position.keys()):
            raise DataError(
                f"{source.where} has classes that {missing_from}: {some_of(unknown)}. "
                f"Name them as the known classes are named ({some_of(classes, 3)}), or take them out."
            )
        matched = np.array([position[label] for label in labels], np.int64)[listing.codes]
        splits[split] = Split.of(root, listing.names, matched, listing.places, listing.archives)
    layouts = {split: sources[split].layout for split in splits}
    layouts |= {split: f"{layouts[split]} ({remark})" for split in splits if (remark := listing_of(split).remark)}
    layout = "; ".join(f"{split}: {phrase}" for split, phrase in layouts.items())
    if len(set(layouts.values())) == 1:
        layout = layouts.popitem()[1]
    read = {file for source in sources.values() for file in source.label_files}
    read |= {find_name_file(root) or root for split in splits if numbered(split)}
    if unused := some_of(quoted(os.path.relpath(path, root)) for path in others if path not in read):
        remarks.append(f"not used: {unused}")
    layout = "; ".join([layout, *dict.fromkeys(remarks)])
    return Index(layout, list(classes or ()), splits.get("train"), splits.get("val"))


def _classes(labels: list[str], source: Source) -> list[str]:
    """Sorted, except where a format states 1,000 names: ImageNet's English ones are in the order of its weights."""
    # A pack's manifest has the order of the index that it was made from.
    stated = list(getattr(source, "classes", ()) or made_distinct(source.class_names()).values())
    if len(stated) == _IMAGENET_CLASSES and set(labels) <= set(stated) and not all(map(SYNSET.fullmatch, stated)):
        return stated
    return in_class_order(labels)

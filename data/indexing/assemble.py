"""From a data set's sources to its index: labels are matched to classes by name, never by position."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache as once
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..index import Index, Split
from .cache import load_listing
from .listing import Listing, Source
from .names import canonical, in_class_order, some_of
from .numbers import Names, names_among, names_like_training, own_names


def assemble(
    root: Path, sources: Mapping[str, Source], wanted: Collection[str], classes: Sequence[str] | None, cache: Path
) -> Index:
    """Indexes the `wanted` splits. Without `classes`, the first of them defines the classes."""

    @once
    def listing_of(split: str) -> Listing:
        if not (listing := load_listing(sources[split], root, cache)):
            raise DataError(f"{sources[split].where} holds no labelled images. docs/layouts.md shows what is read.")
        return listing

    def training_names() -> Names:
        numbered = "train" in sources and sources["train"].may_be_numbered and listing_of("train").numbered
        return own_names(listing_of("train"), sources["train"], root) if numbered else {}

    missing_from = "training has no images of" if classes is None else "the model was not trained on"
    splits: dict[str, Split] = {}
    names: Names = {}
    for split in sorted(wanted):  # train, then val
        source, listing = sources[split], listing_of(split)
        labels = listing.labels
        if listing.numbered:
            if classes is None:
                names = own_names(listing, source, root)
            elif names:
                names = names_like_training(listing, names)
            else:
                names = names_among(set(map(canonical, classes)), listing, source, root, training_names)
            labels = [names.get(int(label), f"number {label}") for label in labels]
        classes = in_class_order(labels) if classes is None else classes
        position = {canonical(name): number for number, name in enumerate(classes)}
        if unknown := in_class_order(set(labels) - position.keys()):
            raise DataError(
                f"{source.where} has classes that {missing_from}: {some_of(unknown)}. "
                f"Name them as the known classes are named ({some_of(classes, 3)}), or take them out."
            )
        matched = np.array([position[label] for label in labels], np.int64)[listing.codes]
        splits[split] = Split.of(root, listing.names, matched, listing.places, listing.archives)
    layouts = {split: sources[split].layout for split in splits}
    layout = "; ".join(f"{split}: {phrase}" for split, phrase in layouts.items())
    if len(set(layouts.values())) == 1:
        layout = layouts.popitem()[1]
    return Index(layout, list(classes or ()), splits.get("train"), splits.get("val"))

"""Refuses labels that are not one class each."""

import re
import unicodedata
from collections.abc import Callable, Collection

import numpy as np

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Found
from halfstep.data.indexing.names import is_image, quoted, split_called

_MISSING = re.compile(r"-1|[-?]|#?N/?A|n/a|<NA>|NULL|null|-?NaN|-?nan|NAN|None|\\N|#[A-Z/0]+[!?]|[Uu]nlabell?ed")
_SEVERAL = re.compile(r"""\d+([\s,]+\d+)+|[1-9]\d?[.']\d{3}|[\[({]['"\d].*[,\s].*['"\d][\])}]|.+[;|\n].+""", re.DOTALL)
_MOST_SINGLETONS = 20  # a list of more images than this, no two of one class, is not a list of labels


def check_labels(found: Found, is_training: bool, listed_classes: Callable[[], Collection[str]]) -> None:
    """An odd label passes if it is known to be a class: `listed_classes` or its images' folder has that name."""
    source, listing = found
    labels = set(listing.labels)
    tagged = _lists_of_tags(labels)
    spellings: dict[str, str] = {}
    for code, label in enumerate(listing.labels):
        # A typo must not become a class. Single letters do differ by their case.
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        other = spellings.setdefault(plain, label) if len(plain) > 1 else label
        if label in tagged or _is_several(label, labels):
            problem = f"several labels, {label!r:.80}"
        elif other != label:
            problem = f"the label {label!r}, and another has {other!r}"
        else:
            problem = _why_no_label(label)
        if not problem or label in listing.path_names or label in listed_classes():
            continue
        image = quoted(listing.names[int(np.argmax(listing.codes == code))])
        if_class = " If that is a class, write each class on a line of classes.txt." if label else ""
        raise DataError(f"in {source.where}, {image} has {problem}. Give each image one class.{if_class}")
    if not is_training or listing.path_names:
        return
    if len(labels) == len(listing) > _MOST_SINGLETONS:
        raise DataError(
            f"{source.where} gives each image a class of its own, such as {listing.labels[0]!r:.80}. "
            "Name a column of labels with data.label_column, or another table with data.labels."
        )
    if all(map(split_called, labels)) and not labels <= set(listed_classes()):
        raise DataError(f"{source.where} gives each image a split, but no class. Add a column called `label`.")


def _why_no_label(label: str) -> str:
    if not label:
        return "no label"
    if _MISSING.fullmatch(label):
        return f"no label, only the mark {label!r}"
    if "\0" in label:
        return f"a NUL character in its label, {label!r:.80}"
    if label.startswith("{") and label.endswith("}") and ":" in label:  # as Label Studio writes several choices
        return f"an object for a label, {label!r:.80}"
    if is_image(label):
        return f"another image for a label, {label!r:.80}"
    return ""


def _is_several(label: str, labels: Collection[str]) -> bool:
    words, items = re.split(r"\s*[\s/+&]\s*", label), re.split(r"\s*,\s*", label)
    if len(words) > 1 and all(word in labels for word in words):
        return True
    return bool(_SEVERAL.fullmatch(label)) or (len(items) > 1 and any(item in labels for item in items))


def _lists_of_tags(labels: Collection[str]) -> set[str]:
    """Those that are another label and one more word, if they are too many to be like `wolf` and `wolf spider`."""
    word_sets = {label: frozenset(label.split()) for label in labels}
    known = set(word_sets.values())
    longer = {
        label for label, words in word_sets.items() if len(words) > 1 and any(words - {w} in known for w in words)
    }
    return longer if len(longer) > max(1, len(labels) / 3) else set()

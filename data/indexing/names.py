"""What a file's or a class's name says about it."""

import re
import unicodedata
from collections.abc import Iterable

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SYNSET = re.compile(r"(?<![a-z])n\d{8}(?!\d)")
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

_SPLIT_NAME = re.compile(r"(?:ilsvrc2012_img_)?([a-z]+?)(?:[-_ ]?(?:images|set|data))?")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LEFTOVERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_JUNK = re.compile(rf"(?:^|/)(?:\.(?!\.?/)|(?:{'|'.join(map(re.escape, _LEFTOVERS))})(?:/|$))")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_junk(path: str) -> bool:
    """Whether any part of a relative path is hidden, or is what an editor, archiver or file server leaves behind."""
    return _JUNK.search(path) is not None


def words_of(name: str) -> list[str]:
    """`PublicTest_2.jpg` has public, test and jpg."""
    return [word.lower() for word in _WORD.findall(name)]


def split_called(name: str) -> str | None:
    """`train`, `val` or `test`, for a name such as `Training` or `val_images`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return SPLIT_WORDS.get(match[1]) if match else None


def split_key(name: str) -> str:
    """One spelling for a split's name, which may be the user's own, such as `dev`."""
    return split_called(name) or name.lower()


def split_mentioned(name: str) -> str | None:
    """For names such as `imagenet1k-validation-07.tar`. The last such word counts, as in `train-photos-val.tar`."""
    splits = [SPLIT_WORDS[word] for word in words_of(name) if word in SPLIT_WORDS]
    return splits[-1] if splits else None


def canonical(name: str) -> str:
    """One spelling for an accent, which macOS decomposes."""
    return unicodedata.normalize("NFC", name)


def in_class_order(classes: Iterable[str]) -> list[str]:
    """Sorted, and by value if all are numbers. It depends on the names alone, so every layout gives the same."""
    ordered = sorted(set(classes))
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def quoted(name: str) -> str:
    """For a message. Only a name with control codes or undecodable bytes needs it."""
    return name if name.isprintable() else repr(name)


def some_of(names: Iterable[str], shown: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

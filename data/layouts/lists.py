"""List files of `path label`, as Paddle and Caffe use, and CSV."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Listing, Sample, Source
from halfstep.data.indexing.names import canonical, is_image, is_junk, split_called
from halfstep.data.indexing.survey import Survey, list_folder
from halfstep.data.indexing.tables import HEAD_LINES, Form, find_form, mentions_split, read_rows
from halfstep.data.layouts.tree import Tree, the_only
from halfstep.data.text import read_lines

_SPLIT_LIST = re.compile(r"([a-z]+?)(?:[-_]?(?:list|labels|annotations))?\.(?:txt|csv|tsv)", re.IGNORECASE)
_SHARED_LIST = re.compile(r"(?:labels|list|annotations|metadata)\.(?:txt|csv|tsv)", re.IGNORECASE)
_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class ListFile(Source):
    path: Path
    bases: tuple[Path, ...]  # the folders that its paths may start from
    split: str | None = None  # the rows to take, if the splits share it

    may_be_numbered = True

    @property
    def layout(self) -> str:
        return "list file" if self.path.suffix.lower() == ".txt" else "CSV file"

    def scan(self, survey: Survey) -> Listing:
        listing = Listing.of(self._samples(survey), may_be_numbered=True)
        spellings: dict[str, str] = {}
        for label in listing.labels:
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            # A typo must not become a class. Single letters do differ by their case.
            if len(plain) > 1 and (other := spellings.setdefault(plain, label)) != label:
                raise DataError(f"{self.path} has both {other!r} and {label!r}. Spell them alike, or further apart.")
        return listing

    def form(self) -> Form | None:
        lines = read_lines(self.path, _HEAD_BYTES)
        # Listing folders is slow, and only ids without a suffix need it.
        return find_form(self.path, lines, is_image) or find_form(self.path, lines, _Finder(self.bases).may_name_image)

    def _samples(self, survey: Survey) -> Iterator[Sample]:
        survey.watch(self.path)
        lines, anywhere = read_lines(self.path), _Finder(self.bases)
        if not (form := self.form()):
            raise DataError(f"{self.path} has no rows of an image and its label. Write them as `cats/1.jpg,cat`.")
        if not (rows := list(read_rows(self.path, survey.track(lines), form, anywhere.may_name_image, self.split))):
            return
        base = self._base([row.image for row in rows[:: 1 + len(rows) // HEAD_LINES]], anywhere)
        finder, prefix = _Finder([base], survey.watch), survey.relative(base)
        label_of: dict[str, str] = {}
        for image, label in rows:
            written = image.replace("\\", "/")
            if is_junk("/".join(written.split("/")[-2:])):
                continue
            # A file that is missing stays in, to be named and counted with the damaged ones.
            name = posixpath.normpath(posixpath.join(prefix, finder.find(base, written) or written))
            if (other := label_of.setdefault(name, label)) != label:
                raise DataError(f"{self.path} calls {name} both {other!r} and {label!r}. Keep one of the rows.")
            yield Sample(name, label)

    def _base(self, images: Sequence[str], finder: "_Finder") -> Path:
        found = {base: sum(finder.find(base, image) is not None for image in images) for base in self.bases}
        if not any(found.values()):
            raise DataError(
                f"cannot find the images that {self.path} lists, such as {images[0]}. "
                f"Write their paths from {self.path.parent}."
            )
        return max(found, key=found.__getitem__)


class _Finder:
    """Finds a listed image although its suffix is left off, or its case, accents or slashes are another system's."""

    def __init__(self, bases: Sequence[Path], watch: Callable[[str], object] = lambda folder: None) -> None:
        self._bases, self._watch = bases, watch
        self._folders: dict[str, dict[str, str]] = {}

    def may_name_image(self, text: str) -> bool:
        return is_image(text) or any(self.find(base, text) for base in self._bases)

    def find(self, base: Path, written: str) -> str | None:
        found = self._spelling(str(base), written.replace("\\", "/")) if written else None
        return found if found and is_image(found) else None

    def _spelling(self, base: str, written: str) -> str | None:
        folder, name = posixpath.split(written)
        if not (names := self._names_in(posixpath.join(base, folder))) and folder.strip("/"):
            folder = self._spelling(base, folder) or folder
            names = self._names_in(posixpath.join(base, folder))
        found = names.get(name) or names.get(canonical(name).lower())
        return posixpath.join(folder, found) if found else None

    def _names_in(self, folder: str) -> dict[str, str]:
        """One listing per folder is far cheaper than one stat per file."""
        if folder not in self._folders:
            names = self._folders[folder] = {}
            with suppress(OSError, ValueError):
                self._watch(folder)
                folders, files = list_folder(folder)
                names |= {canonical(os.path.splitext(name)[0]).lower(): name for name in files if is_image(name)}
                names |= {canonical(name).lower(): name for name in folders + files}
                names |= {name: name for name in folders + files}
        return self._folders[folder]


def find(tree: Tree, split: str) -> Source | None:
    """Skips a file that has a list's name but no rows: beside another layout, it serves some other purpose."""
    sources = {source.path: source for source in _split_lists(tree, split) if source.form()}
    path = the_only(sources, split)
    return sources[path] if path else None


def find_unreadable(tree: Tree, split: str) -> Source | None:
    """A list with no readable rows, for when nothing else labels the split. Scanning it will say what is wrong."""
    return next(iter(_split_lists(tree, split)), None)


def find_shared(tree: Tree, split: str) -> Source | None:
    """One list with a column of splits, or one that labels the splits' flat folders."""
    for source in _shared_lists(tree, split):
        if not (form := source.form()) or (form.split is None and not tree.split_folder(split)):
            continue
        # Names without a folder belong to training: another split's folder may use the same ones.
        if (form.split is None and split == "train") or mentions_split(source.path, form, split):
            return source
    return None


def find_undivided(tree: Tree) -> Source | None:
    return next((source for source in _shared_lists(tree, None) if source.form()), None)


def _split_lists(tree: Tree, split: str) -> list[ListFile]:
    """`train.txt`, `val_list.txt`, `meta/validation.csv` and the like."""
    files = [file for folder in (tree, *tree.folders_called("meta")) for file in folder.other_files]
    named = [file for file in files if (match := _SPLIT_LIST.fullmatch(file.name)) and split_called(match[1]) == split]
    return [ListFile(file, _bases(tree, split)) for file in named]


def _shared_lists(tree: Tree, split: str | None) -> list[ListFile]:
    files = [file for file in tree.other_files if _SHARED_LIST.fullmatch(file.name)]
    return [ListFile(file, _bases(tree, split), split) for file in files]


def _bases(tree: Tree, split: str | None) -> tuple[Path, ...]:
    """Caffe's paths start in the split's folder, and Paddle's at the root."""
    own = tree.split_folder(split) if split else None
    return tuple(folder.path for folder in (own, tree, *tree.folders_called("images", "img", "jpg", "data")) if folder)

"""From the paths that a table gives to the files that they mean."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import webencodings

from halfstep.data.indexing.names import canonical, is_image
from halfstep.data.indexing.scanner import Scanner, list_folder, walk
from halfstep.data.readers.tree import Tree
from halfstep.data.text import is_utf8

IMAGE_FOLDERS = ("images", "img", "jpg", "data")

_SAMPLE = 200  # rows that choose the folder
_ENOUGH = 0.95  # of them. A few files may be missing

Unfound = dict[int, list[str]]  # by row, the files that it could mean: none, or several


def bases_of(tree: Tree, split: str) -> tuple[Path, ...]:
    """Where a table's paths may start. Caffe's start in the split's folder, and Paddle's at the root."""
    own = tree.split_folder(split)
    inner = own.folders_called(*IMAGE_FOLDERS) if own else ()
    return tuple(folder.path for folder in (own, tree, *tree.folders_called(*IMAGE_FOLDERS), *inner) if folder)


class Finder:
    """Finds a listed image although its suffix is left off, or its case, accents or slashes are another system's."""

    def __init__(self, scanner: Scanner, encoding: str | None) -> None:
        self._scanner, self._encoding = scanner, encoding or "utf-8"
        self._folders: dict[str, tuple[str, set[str]]] = {}
        self._spellings: dict[str, dict[str, list[str]]] = {}

    def find_all(self, bases: Sequence[Path], images: Sequence[str]) -> tuple[list[str], Unfound]:
        """Each image's path from the root. A missing one keeps its name, to be counted as damaged.

        All start from the one folder where most are found. Failing that, each may be anywhere under the root.
        """
        sample = images[:: 1 + len(images) // _SAMPLE]
        prefixes = [self._scanner.relative(base) for base in bases]
        ways: list[Callable[[str], list[str]]] = [partial(self._from, prefix) for prefix in prefixes]
        scores = [sum(bool(way(image)) for image in sample) for way in ways]
        prefix = prefixes[scores.index(max(scores))]
        if max(scores) < _ENOUGH * len(sample):
            ways.append(self._anywhere)
            scores.append(sum(bool(self._anywhere(image)) for image in sample))
        find = ways[scores.index(max(scores))]
        paths, unfound = [], {}
        for row, image in enumerate(self._scanner.track(images)):
            found = find(image)
            if len(found) != 1:
                unfound[row] = found
                found = [posixpath.normpath(posixpath.join(prefix, image.replace("\\", "/")))]
            paths.append(found[0])
        return paths, unfound

    def has(self, bases: Sequence[Path], image: str, *, anywhere: bool) -> bool:
        is_there = any(self._from(self._scanner.relative(base), image) for base in bases)
        return is_there or (anywhere and bool(self._anywhere(image)))

    def count_unlisted(self, paths: Sequence[str]) -> int:
        """The other images in the folders of these."""
        listed = defaultdict(set)
        for path in paths:
            folder, _, name = path.rpartition("/")
            listed[folder or "."].add(name)
        return sum(sum(map(is_image, self._folder(folder)[1] - names)) for folder, names in listed.items())

    def _from(self, prefix: str, image: str) -> list[str]:
        image = image.replace("\\", "/")
        folder, _, name = (image if image.startswith("/") else f"{prefix}/{image}").rpartition("/")
        folder, names = self._folder(folder)
        found = [name] if name in names and is_image(name) else filter(is_image, self._spelt_like(folder, name))
        return [name if folder == "." else f"{folder}/{name}" for name in found]

    def _folder(self, written: str) -> tuple[str, set[str]]:
        """Its true spelling, and what it holds. One listing per folder is far cheaper than one stat per file."""
        if written not in self._folders:
            folder = posixpath.normpath(written or "/")
            if folder not in (".", "/") and not os.path.isdir(self._scanner.root / folder):
                parent, name = posixpath.split(folder)
                parent = self._folder(parent or ".")[0]
                folder = posixpath.normpath(posixpath.join(parent, next(iter(self._spelt_like(parent, name)), name)))
            names = set[str]()
            if os.path.isdir(self._scanner.root / folder):
                self._scanner.watch(self._scanner.root / folder)
                names.update(*list_folder(self._scanner.root / folder))
            self._folders[written] = folder, names
        return self._folders[written]

    def _spelt_like(self, folder: str, name: str) -> list[str]:
        if folder not in self._spellings:
            self._spellings[folder] = defaultdict(list)
            for each in sorted(self._folder(folder)[1]):
                for key in self._keys(each):
                    self._spellings[folder][key].append(each)
        return self._spellings[folder].get(self._key(name), [])

    def _anywhere(self, image: str) -> list[str]:
        folder, _, name = self._key(image.replace("\\", "/")).removeprefix("./").rpartition("/")
        paths = self._by_name.get(name, [])
        return [path for path in paths if not folder or f"/{self._key(posixpath.dirname(path))}".endswith(f"/{folder}")]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for folder, files in walk(self._scanner.root, scanner=self._scanner):
            prefix = self._scanner.relative(folder)
            for name in filter(is_image, files):
                for key in self._keys(name):
                    paths[key].append(name if prefix == "." else f"{prefix}/{name}")
        return paths

    def _keys(self, name: str) -> list[str]:
        key = self._key(name)
        return [key, key.rpartition(".")[0]] if is_image(name) else [key]

    def _key(self, name: str) -> str:
        if not is_utf8(name):  # a file's name may be in the table's own encoding
            name, _ = webencodings.decode(os.fsencode(name), self._encoding)
        return canonical(name).lower()

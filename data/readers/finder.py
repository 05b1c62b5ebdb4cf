"""From the paths that a table gives to the files that they mean."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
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
    own = tree.split_folders(split)
    inner = [each for folder in own for each in folder.folders_called(*IMAGE_FOLDERS)]
    return tuple(folder.path for folder in (*own, tree, *tree.folders_called(*IMAGE_FOLDERS), *inner))


class Finder:
    """Finds a listed image although its suffix is left off, or its case, accents or slashes are another system's."""

    def __init__(self, scanner: Scanner, encoding: str | None) -> None:
        self._scanner, self._encoding = scanner, encoding or "utf-8"
        self._folders: dict[str, tuple[str, set[str]]] = {}
        self._spellings: dict[str, dict[str, list[str]]] = {}
        self._by_ending: dict[int, dict[str, list[str]]] = {}

    def find_all(self, bases: Sequence[Path], images: Sequence[str]) -> tuple[list[str], Unfound]:
        """Each image's path from the root. A missing one keeps its name, to be counted as damaged.

        All start from the one folder where most are found. Failing that, each may be anywhere under the root.
        """
        sample = images[:: 1 + len(images) // _SAMPLE]

        def count_found(find: Callable[[str], list[str]]) -> int:
            return sum(bool(find(image)) for image in sample)

        prefix = max(map(self._scanner.relative, bases), key=lambda each: count_found(partial(self._from, each)))
        find: Callable[[str], list[str]] = partial(self._from, prefix)
        if count_found(find) < _ENOUGH * len(sample):
            find = max(find, self._anywhere, key=count_found)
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
                spellings = self._spelt_like(parent, name)
                folder = posixpath.normpath(posixpath.join(parent, spellings[0] if spellings else name))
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
        """The files whose paths end like this one. Two are enough to show that it is ambiguous."""
        *folders, name = self._key(image).replace("\\", "/").removeprefix("./").lstrip("/").split("/")
        depth = len(folders)
        if depth not in self._by_ending:
            self._by_ending[depth] = self._index_endings(depth)
        return self._by_ending[depth].get("/".join([*folders, name]), [])[:2]

    def _index_endings(self, depth: int) -> dict[str, list[str]]:
        """Each image under the root, by its name and so many of the folders above it."""
        paths = defaultdict(list)
        for folder, files in walk(self._scanner.root, scanner=self._scanner):
            prefix = self._scanner.relative(folder)
            above = self._key(str(folder)).split("/")[-depth:] if depth else []
            for name in filter(is_image, files):
                for key in self._keys(name):
                    paths["/".join([*above, key])].append(name if prefix == "." else f"{prefix}/{name}")
        return paths

    def _keys(self, name: str) -> list[str]:
        key = self._key(name)
        return [key, key.rpartition(".")[0]] if is_image(name) else [key]

    def _key(self, name: str) -> str:
        if not is_utf8(name):  # a file's name may be in the table's own encoding
            name, _ = webencodings.decode(os.fsencode(name), self._encoding)
        return canonical(name).lower()

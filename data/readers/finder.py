"""From the paths that a list gives to the files that they mean."""

import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from halfstep.data.indexing.names import canonical, is_image
from halfstep.data.indexing.survey import list_folder
from halfstep.data.readers.tree import Tree

IMAGE_FOLDERS = ("images", "img", "jpg", "data")

_SAMPLE = 200


def bases_of(tree: Tree, split: str | None) -> tuple[Path, ...]:
    """Where a list's paths may start. Caffe's start in the split's folder, and Paddle's at the root."""
    own = tree.split_folder(split) if split else None
    inner = own.folders_called(*IMAGE_FOLDERS) if own else ()
    return tuple(folder.path for folder in (own, tree, *tree.folders_called(*IMAGE_FOLDERS), *inner) if folder)


class Finder:
    """Finds a listed image although its suffix is left off, or its case, accents or slashes are another system's."""

    def __init__(self, bases: Sequence[Path], watch: Callable[[str], object] = lambda folder: None) -> None:
        self._bases, self._watch = bases, watch
        self._folders: dict[str, dict[str, str]] = {}

    def may_name_image(self, text: str) -> bool:
        return is_image(text) or self.has_image(text)

    def has_image(self, text: str) -> bool:
        return any(self.find(base, text) for base in self._bases)

    def best_base(self, images: Sequence[str]) -> Path | None:
        """The folder from which most of a sample of the images are found."""
        sample = images[:: 1 + len(images) // _SAMPLE]
        found = {base: sum(self.find(base, image) is not None for image in sample) for base in self._bases}
        return max(found, key=found.__getitem__) if any(found.values()) else None

    def path(self, prefix: str, base: Path, written: str) -> str:
        """From the root, in which `base` is `prefix`. A missing file keeps its name, to be counted as damaged."""
        return posixpath.normpath(posixpath.join(prefix, self.find(base, written) or written.replace("\\", "/")))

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

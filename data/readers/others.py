"""What else in a dataset may hold labels or images, so that it can be named if the layout does not use it."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

from halfstep.data.indexing.listing import Source
from halfstep.data.indexing.names import split_of_folder
from halfstep.data.readers.folders import ClassFolders
from halfstep.data.readers.packed import is_pack
from halfstep.data.readers.tree import Tree
from halfstep.data.waiting import watched

_LABEL_FILE = re.compile(
    r"(?!readme|licen[cs]e|copying|citation|requirements).*\.(txt|[ct]sv|jsonl?|parquet|xlsx?|mat|npy|lst|names)",
    re.IGNORECASE,
)
_LABEL_FOLDER = re.compile("meta(data)?|annotations?|labels?|lists?|splits?", re.IGNORECASE)


@watched
def find_others(root: Path, sources: Collection[Source]) -> list[Path]:
    """Tables and text at the top, in the splits' folders and in `meta/` and the like; and images beside the splits."""
    if is_pack(root):
        return []
    tree, used = Tree(root), [source.where for source in sources]
    beside_splits = root not in used and all(isinstance(source, ClassFolders) for source in sources)
    files, folders = [*tree.other_files], []
    for name, folder in tree.folders.items():
        with suppress(OSError):  # it may be another user's
            if folder.path in used or split_of_folder(name) in ("train", "val") or _LABEL_FOLDER.fullmatch(name):
                files += folder.other_files
            elif beside_splits and not split_of_folder(name) and _has_images(folder):
                folders.append(folder.path)
    return folders + [file for file in files if _LABEL_FILE.fullmatch(file.name)]


def _has_images(folder: Tree) -> bool:
    return any(each.images for each in (folder, *islice(folder.folders.values(), 3)))

"""Makes sure that no table of the dataset's images goes unread."""

import os
import re
import zipfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import webencodings

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Found
from halfstep.data.indexing.names import IMAGE_SUFFIXES, is_image, quoted, split_called
from halfstep.data.readers.headings import image_columns
from halfstep.data.readers.parquet import read_records
from halfstep.data.readers.settings import FOLDERS, Reading, setting
from halfstep.data.readers.tree import Tree

_TABLE = re.compile(
    r"^(?!readme|licen[cs]e|copying|citation|requirements|.*submission|LOC_|ILSVRC2012_|meta\.mat)"
    r".*\.(txt|[ct]sv|jsonl?|parquet|xlsx?|mat|npy|lst|names)$",
    re.IGNORECASE,
)
_TABLE_FOLDER = re.compile("meta(data)?|annotations?|labels?|lists?|splits?|imagesets", re.IGNORECASE)
_NAME = re.compile(rf"""[^,;|\t"'/\\<>\r\n]+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})|[^,;|\s"'/\\<>]+""")
_OF_A_RUN = re.compile(r"^result\.json$")  # an evaluation's folder has tables of the images too
_HEAD_BYTES = 2**18
_MOST_TABLES = 50  # in one folder. Past that, each image has a file of its own
_FEW_FOLDERS = 16
_MOST_COMPARED = 100_000  # images of a split, at even steps
_ENOUGH_NAMED = 10


def tables_in(tree: Tree, unused_folders: Sequence[Tree] = ()) -> list[Path]:
    """Those at the top, in the splits' folders, and in or just below `annotations/` and the like."""
    folders = [tree, *(folder for name, folder in tree.folders.items() if split_called(name) in ("train", "val"))]
    tables = []
    for folder in (*unused_folders, *(each for name, each in tree.folders.items() if _TABLE_FOLDER.fullmatch(name))):
        with suppress(OSError):  # it may be another user's
            folders += [folder, *list(folder.folders.values())[:_FEW_FOLDERS]]
    for folder in folders:
        with suppress(OSError):
            if folder is tree or not folder.files_like(_OF_A_RUN):
                tables += folder.files_like(_TABLE)[:_MOST_TABLES]
    return list(dict.fromkeys(tables))


def check_unread(tree: Tree, found: Sequence[Found], read: Collection[Path], reading: Reading) -> list[str]:
    """Stops at a table that names the images. Returns the other unused tables, and the unused folders of images."""
    in_files = [each for each in found if each.listing.places["archive"][0] < 0]
    folders = _unused_folders(tree, in_files) if in_files else []
    tables = [table for table in tables_in(tree, folders) if table not in read and table.is_file()]
    if tables and in_files and not reading.labels:
        images = {_key(name): name for each in in_files for name in _some_names(each, _MOST_COMPARED)}
        classes = {label.lower() for each in in_files for label in each.listing.labels}
        for table in tables:
            if image := _image_named_in(table, images, classes, reading):
                in_use = [each.source.where for each in in_files if each.source.has_written_labels]
                keep = os.path.relpath(in_use[0], tree.path) if in_use else FOLDERS
                raise DataError(
                    f"{table} names this dataset's images, such as {quoted(image)}, and would not be read.\n"
                    f"To take the labels from it, set {setting('labels', table.relative_to(tree.path))}. "
                    f"To leave it unread, set {setting('labels', keep)}."
                )
    unused = [folder.path for folder in folders if _has_images(folder)] + tables
    return [quoted(os.path.relpath(path, tree.path)) for path in unused]


def _unused_folders(tree: Tree, found: Sequence[Found]) -> list[Tree]:
    if len(tree.folders) > _FEW_FOLDERS:
        return []
    used = {name.removeprefix(f"{tree.path}/").partition("/")[0] for each in found for name in _some_names(each, 2000)}
    return [folder for name, folder in tree.folders.items() if name not in used and not split_called(name)]


def _has_images(folder: Tree) -> bool:
    with suppress(OSError):
        return any(each.images for each in (folder, *list(folder.folders.values())[:3]))
    return False


def _some_names(found: Found, most: int) -> list[str]:
    names = found.listing.names
    return [names[at] for at in range(0, len(names), 1 + len(names) // most)]


def _image_named_in(table: Path, images: dict[str, str], classes: set[str], reading: Reading) -> str | None:
    """One of them, if enough of its words are the images' names. That needs no knowledge of its columns."""
    lines = [line for line in _head(table, reading).splitlines() if line.strip()]
    names = [name for line in lines for name in _NAME.findall(line)]
    # Numbers name images only under an image's heading, and in a table that is too long to be one of classes.
    has_ids = image_columns(names[:50], reading) and len(lines) > len(classes) + 2
    keys = {_key(word) for name in names for word in (name.strip(), *name.split()) if has_ids or not word.isdecimal()}
    named = (keys & images.keys()) - classes
    enough = max(2, min(_ENOUGH_NAMED, len(lines) / 2, len(images) / 2))
    return images[min(named)] if len(named) >= enough else None


def _head(table: Path, reading: Reading) -> str:
    suffix = table.suffix.lower()
    with suppress(DataError, OSError, KeyError, zipfile.BadZipFile):
        if suffix == ".parquet":
            return "\n".join(map(str, read_records(table)[:1000]))
        if suffix == ".xlsx":
            with zipfile.ZipFile(table) as book:
                parts = [name for name in book.namelist() if name.endswith(("sharedStrings.xml", "sheet1.xml"))]
                return "".join(book.open(name).read(_HEAD_BYTES).decode(errors="replace") for name in parts)
        with table.open("rb") as file:
            return str(webencodings.decode(file.read(_HEAD_BYTES), reading.encoding or "utf-8")[0])
    return ""


def _key(path: str) -> str:
    name = path.rpartition("/")[2].lower()
    return name.rpartition(".")[0] if is_image(name) else name

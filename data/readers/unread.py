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
from halfstep.data.indexing.names import IMAGE_SUFFIXES, is_image, quoted, some_of, split_called
from halfstep.data.readers.cells import BINARY_SUFFIXES
from halfstep.data.readers.headings import Header
from halfstep.data.readers.packed import is_pack
from halfstep.data.readers.parquet import read_records
from halfstep.data.readers.settings import FOLDERS, Reading, setting
from halfstep.data.readers.tree import Tree
from halfstep.data.waiting import note_reading

_TABLE = re.compile(
    r"^(?!readme|licen[cs]e|copying|citation|requirements|.*submission|LOC_|ILSVRC2012_|meta\.mat)"
    r".*\.(txt|[ct]sv|jsonl?|parquet|xlsx?|mat|npy|lst|names)$",
    re.IGNORECASE,
)
_TABLE_FOLDER = re.compile("meta(data)?|annotations?|labels?|lists?|splits?|imagesets", re.IGNORECASE)
_NAME = re.compile(rf"""[^,;|\t"'/\\<>\r\n]+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})|[^,;|\s"'/\\<>]+""")
_HEAD_BYTES = 2**18
_MOST_TABLES = 50  # in one folder. Past that, each image has a file of its own
_MOST_FOLDERS = 16
_MOST_COMPARED = 100_000  # images of a split, at even steps
_ENOUGH_NAMED = 10


def tables_in(tree: Tree, unused_folders: Sequence[Tree] = ()) -> list[Path]:
    """Those at the top, in the splits' folders, and in or just below `annotations/` and the like."""
    folders = [*tree.split_folders("train"), *tree.split_folders("val")]
    for folder in (*unused_folders, *(each for name, each in tree.folders.items() if _TABLE_FOLDER.fullmatch(name))):
        with suppress(OSError):  # it may be another user's
            folders += [folder, *list(folder.folders.values())[:_MOST_FOLDERS]]
    tables = tree.files_like(_TABLE)[:_MOST_TABLES]
    for folder in folders:
        with suppress(OSError):
            if not (folder.path / "result.json").exists():  # an evaluation writes tables of the images too
                tables += folder.files_like(_TABLE)[:_MOST_TABLES]
    return list(dict.fromkeys(tables))


def advise_a_table(tables: Sequence[Path], tree: Tree) -> str:
    """How to read the likeliest of them: a training list in plain text, if there is one."""
    best = min(tables, key=lambda each: (each.suffix not in (".txt", ".csv", ".tsv"), "train" not in each.name.lower()))
    best = best.relative_to(tree.path)
    if best.suffix.lower() in BINARY_SUFFIXES:
        return f"To take the labels from {best}, save it as CSV, and name that with data.labels."
    return f"To take the labels from a table, name it, as in {setting('labels', best)}."


def check_unread(tree: Tree, found: Sequence[Found], read: Collection[Path], reading: Reading) -> list[str]:
    """Stops at tables that name the images. Returns the other unused tables, and the unused folders of images."""
    archives = {tree.path / name for each in found for name in each.listing.archives}
    in_files = [each for each in found if not len(each.listing.archives)]
    folders = _unused_folders(tree, in_files) if in_files else []
    tables = [table for table in tables_in(tree, folders) if table not in {*read, *archives} and table.is_file()]
    if tables and in_files and not reading.labels:
        images = {_key(name) for each in in_files for name in _some_names(each, _MOST_COMPARED)}
        classes = {label.lower() for each in in_files for label in each.listing.labels}
        if unread := [table for table in tables if _names_images(table, images, classes, reading)]:
            raise _refusal(unread, tree, in_files)
    unused = [folder.path for folder in folders if _has_images(folder)] + tables
    return [quoted(os.path.relpath(path, tree.path)) for path in unused]


def _refusal(unread: Sequence[Path], tree: Tree, found: Sequence[Found]) -> DataError:
    names = some_of(quoted(str(table.relative_to(tree.path))) for table in unread)
    source, listing = found[0]
    if listing.fault:
        otherwise = f" Without it, {listing.fault}"
    elif len(listing.labels) > 1:
        keep = os.path.relpath(source.where, tree.path) if source.has_written_labels else FOLDERS
        otherwise = f" To go on without it, set {setting('labels', keep)}."
    else:
        otherwise = ""
    return DataError(
        f"the images in {tree.path} are named in {names}, which would not be read.\n"
        f"{advise_a_table(unread, tree)}{otherwise}"
    )


def _unused_folders(tree: Tree, found: Sequence[Found]) -> list[Tree]:
    if len(tree.folders) > _MOST_FOLDERS:
        return []
    used = {name.removeprefix(f"{tree.path}/").partition("/")[0] for each in found for name in _some_names(each, 2000)}
    unused = [folder for name, folder in tree.folders.items() if name not in used and not split_called(name)]
    return [folder for folder in unused if not is_pack(folder.path)]


def _has_images(folder: Tree) -> bool:
    with suppress(OSError):
        return any(each.images for each in (folder, *list(folder.folders.values())[:3]))
    return False


def _some_names(found: Found, most: int) -> list[str]:
    names = found.listing.names
    return [names[at] for at in range(0, len(names), 1 + len(names) // most)]


def _names_images(table: Path, images: set[str], classes: set[str], reading: Reading) -> bool:
    """Whether enough of its words are the images' names. That needs no knowledge of its columns."""
    lines = [line for line in _head(table, reading).splitlines() if line.strip()]
    cells = [cell.strip() for line in lines for cell in _NAME.findall(line)]
    words = {*cells, *(word for cell in cells for word in cell.split())}
    # Numbers name images only under an image's heading, and in a table that is too long to be one of classes.
    has_ids = Header(cells[:50], reading).images and len(lines) > len(classes) + 2
    keys = {_key(word) for word in words if has_ids or not word.isdecimal()}
    enough = max(2, min(_ENOUGH_NAMED, len(lines) / 2, len(images) / 2))
    return len((keys & images) - classes) >= enough


def _head(table: Path, reading: Reading) -> str:
    note_reading(table)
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

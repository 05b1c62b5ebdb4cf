"""Which tables may hold a split's rows, and what else a list beside the images says about them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.index import OWN_FILE
from halfstep.data.indexing.listing import UNSTATED, Found, Listing, Source
from halfstep.data.indexing.names import SPLIT_WORDS, some_of, split_called, split_key, words_of
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.readers.cells import read_cells
from halfstep.data.readers.finder import Finder, bases_of
from halfstep.data.readers.headings import plain
from halfstep.data.readers.settings import FOLDERS, Reading, setting
from halfstep.data.readers.table import Table
from halfstep.data.readers.tree import Tree
from halfstep.data.readers.unread import tables_in

_OWN_LIST = re.compile(r"([a-z]+?)(?:[-_]?(?:list|labels|annotations))?\.(?:txt|csv|tsv)", re.IGNORECASE)
_ANY_LIST = re.compile(
    r"^((labels|list|annotations|metadata)\.(txt|csv|tsv)|metadata\.(jsonl|parquet)|_classes\.csv)$", re.I
)
_TEST_LIST = re.compile(r"^test(ing)?([-_]?(list|labels|annotations|images|files|set|split|ids))?\.(txt|[ct]sv)$", re.I)


@dataclass(frozen=True)
class Lists:
    """Each method gives the candidates at one rank of precedence."""

    tree: Tree
    reading: Reading

    def chosen(self, split: str) -> list[Table]:
        """`data.labels`. Where it is named for one split, the files that are named alike are the other splits'."""
        if self.reading.labels in (None, FOLDERS):
            return []
        name = Path(str(self.reading.labels)).expanduser()
        if not (path := self.tree.path / name).is_file():
            inside = {each: folder.path / name for each in self._splits if (folder := self.tree.split_folder(each))}
            if not any(map(Path.is_file, inside.values())):
                tables = some_of(str(each.relative_to(self.tree.path)) for each in tables_in(self.tree)) or "none"
                raise DataError(
                    f"there is no file {path}, which data.labels names from data.root. Its tables: {tables}."
                )
            return [self._table(inside[split], split)] if split in inside and inside[split].is_file() else []
        if not (own := self._split_of(path)):
            return [self._table(path, UNSTATED)]
        alike = [
            each for each in Tree(path.parent).other_files if self._without_split(each) == self._without_split(path)
        ]
        return [
            self._table(each, split) for each in ([path] if own == split else alike) if self._split_of(each) == split
        ]

    def own(self, split: str) -> list[Table]:
        """`train.txt`, `val_list.txt`, `meta/validation.csv` and the like."""
        if self.reading.labels == FOLDERS:
            return []
        return [self._table(file, split) for file in self._top_files if _is_named_for(file, split)]

    def inside(self, split: str) -> list[Table]:
        """`train/metadata.csv`, `val/val_annotations.txt` and the like."""
        if self.reading.labels == FOLDERS or not (folder := self.tree.split_folder(split)):
            return []
        files = [file for file in folder.other_files if _ANY_LIST.match(file.name) or _is_named_for(file, split)]
        return [self._table(file, split) for file in files]

    def shared(self) -> list[Table]:
        """`labels.csv` and the like, for all splits."""
        return [] if self.reading.labels else [self._table(file, UNSTATED) for file in self.tree.files_like(_ANY_LIST)]

    def tests(self) -> tuple[Path, ...]:
        return tuple(file for file in self._top_files if _TEST_LIST.match(file.name))

    @property
    def _splits(self) -> tuple[str, ...]:
        return "train", self.reading.val, "test"

    @property
    def _top_files(self) -> list[Path]:
        folders = {folder.path: folder for folder in (self.tree, *self.tree.folders_called("meta"))}
        chosen = self.tree.path / (self.reading.labels or "")
        if chosen.is_file() and not split_called(chosen.parent.name):
            folders.setdefault(chosen.parent, Tree(chosen.parent))
        return [file for folder in folders.values() for file in folder.other_files]

    def _table(self, path: Path, named_for: str) -> Table:
        return Table(path, named_for, {split: bases_of(self.tree, split) for split in self._splits}, self.reading)

    def _split_of(self, path: Path) -> str:
        """The one split that a table's name mentions, or else the one whose folder it is in."""
        words = {split_key(word) for word in words_of(path.stem) if word in (*SPLIT_WORDS, self.reading.val)}
        if not words and path.parent.parent == self.tree.path:
            return split_called(path.parent.name) or UNSTATED
        return words.pop() if len(words) == 1 else UNSTATED

    def _without_split(self, path: Path) -> list[str]:
        words = [word for word in words_of(path.name) if word not in (*SPLIT_WORDS, self.reading.val)]
        return words + re.findall(r"\d+", path.name)


def _is_named_for(file: Path, split: str) -> bool:
    match = _OWN_LIST.fullmatch(file.name)
    return match is not None and split_key(match[1]) == split


def table_or_folders(table: Found, other_splits: list[Listing], folders: Found, root: Path) -> Found:
    """A table beside class folders is followed, unless it only repeats them. Repeating a part is ambiguous."""
    folder_of = dict(folders.listing.rows())
    pairs = {(label, folder_of[name]) for name, label in table.listing.rows() if name in folder_of}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
    repeats = is_one_to_one and all(label.isdecimal() or plain(label) == plain(folder) for label, folder in pairs)
    divides = any(name in folder_of for listing in other_splits for name in listing.names)
    if divides or not repeats:
        return table
    if sorted(table.listing.names) == sorted(folder_of):
        return folders
    raise DataError(
        f"{table.source.where} lists {len(table.listing):,} images, and the class folders in {folders.source.where} "
        f"hold {len(folder_of):,}, which are not the same. Choose with "
        f"{setting('labels', table.source.where.relative_to(root))} or data.labels=folders."
    )


@dataclass(frozen=True)
class WithoutTestLists(Source):
    """Keeps the images that a test list names out of a training set that has no list of its own."""

    source: Source
    tests: tuple[Path, ...]
    bases: tuple[Path, ...]
    reading: Reading

    @property
    def layout(self) -> str:
        return self.source.layout

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        listings = self.source.scan(scanner)
        reserved = set(self._listed(scanner))
        for split in listings.keys() & {"train", UNSTATED}:
            whole = listings[split]
            rest = Listing.of((name, label, OWN_FILE) for name, label in whole.rows() if name not in reserved)
            rest = replace(rest, remark=whole.remark, fault=whole.fault)
            listings[split] = rest.leaving_out(
                {f"images in {some_of(test.name for test in self.tests)}": len(whole) - len(rest)}
            )
        return listings

    def _listed(self, scanner: Scanner) -> Iterator[str]:
        finder = Finder(scanner, self.reading.encoding)
        is_there = partial(finder.has, self.bases, anywhere=True)
        for test in self.tests:
            scanner.watch(test)
            if cells := read_cells(test, self.reading, is_there):
                images = [next(filter(is_there, row), row[0]) for _, row in cells.rows]
                yield from finder.find_all(self.bases, images)[0]

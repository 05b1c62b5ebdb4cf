"""Which tables may hold a split's rows, and what else a list beside the images says about them."""

import re
from collections.abc import Collection, Iterator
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
from halfstep.data.waiting import watched

_OWN_LIST = re.compile(r"([a-z]+?)(?:[-_]?(?:list|labels|annotations))?\.(?:txt|csv|tsv)", re.IGNORECASE)
_ANY_LIST = re.compile(
    r"^((labels|list|annotations|metadata)\.(txt|csv|tsv)|metadata\.(jsonl|parquet)|_classes\.csv)$", re.I
)
_TEST_LIST = re.compile(r"^test(ing)?([-_]?(list|labels|annotations|images|files|set|split|ids))?\.(txt|[ct]sv)$", re.I)


class Lists:
    """`chosen`, `own`, `inside` and `shared` each give the candidates at one rank of precedence."""

    def __init__(self, tree: Tree, reading: Reading) -> None:
        self.tree, self.reading = tree, reading
        self.read = set[Path]()  # the tables that a job has used
        self._chosen = None if reading.labels in (None, FOLDERS) else tree.path / Path(str(reading.labels)).expanduser()

    @watched
    def chosen(self, split: str) -> list[Table]:
        """`data.labels`. If it is named for a split, those whose paths differ only in that word are the others'."""
        path = self._chosen
        if not path:
            return []
        if not path.is_file():
            tables = some_of(str(each.relative_to(self.tree.path)) for each in tables_in(self.tree)) or "none"
            raise DataError(f"there is no file {path}, which data.labels names from data.root. Its tables: {tables}.")
        if self._split_of(path) in (split, UNSTATED):
            return [self._table(path, self._split_of(path))]
        folders = [each for name, each in self.tree.folders.items() if self._split_in(name) == split]
        files = [file for folder in {Tree(path.parent), *folders} for file in folder.other_files]
        alike = [file for file in files if self._other_words(file) == self._other_words(path)]
        return [self._table(file, split) for file in sorted(alike) if self._split_of(file) == split]

    @watched
    def own(self, split: str) -> list[Table]:
        """`train.txt`, `val_list.txt`, `meta/validation.csv` and the like."""
        if self.reading.labels == FOLDERS:
            return []
        return [self._table(file, split) for file in self._top_files() if _is_named_for(file, split)]

    @watched
    def inside(self, split: str) -> list[Table]:
        """`train/metadata.csv`, `val/val_annotations.txt` and the like."""
        if self.reading.labels == FOLDERS:
            return []
        folders = [folder for name, folder in self.tree.folders.items() if split_key(name) == split]
        files = [file for folder in folders for file in folder.other_files]
        return [self._table(file, split) for file in files if _ANY_LIST.match(file.name) or _is_named_for(file, split)]

    @watched
    def shared(self) -> list[Table]:
        """`labels.csv` and the like, for all splits."""
        return [] if self.reading.labels else [self._table(file, UNSTATED) for file in self.tree.files_like(_ANY_LIST)]

    def accounted_for(self, in_use: Collection[str]) -> set[Path]:
        """The tables that were read, and those of the splits that are not in use."""
        tables = {*self.read, *self._tests()}
        for split in {"train", "val", "test", self.reading.val}.difference(in_use):
            tables.update(table.path for table in self.own(split) + self.inside(split))
        return tables

    def _tests(self) -> tuple[Path, ...]:
        return tuple(file for file in self._top_files() if _TEST_LIST.match(file.name))

    @watched
    def without_tests(self, source: Source) -> Source:
        tests = self._tests()
        return _WithoutTestLists(source, tests, bases_of(self.tree, "test"), self.reading) if tests else source

    def _top_files(self) -> list[Path]:
        folders = [self.tree, *self.tree.folders_called("meta")]
        if self._chosen and self._chosen.is_file() and not split_called(self._chosen.parent.name):
            folders.append(Tree(self._chosen.parent))
        return [file for folder in dict.fromkeys(folders) for file in folder.other_files]

    def _table(self, path: Path, split: str) -> Table:
        bases = {each: bases_of(self.tree, each) for each in ("train", self.reading.val, "test")}
        return Table(path, split, bases, self.reading)

    def _split_of(self, path: Path) -> str:
        """The split in a table's name, or else the one whose folder it is in."""
        if self._split_words(path.stem) or path.parent.parent != self.tree.path:
            return self._split_in(path.stem)
        return split_called(path.parent.name) or UNSTATED

    def _split_in(self, name: str) -> str:
        splits = set(map(split_key, self._split_words(name)))
        return splits.pop() if len(splits) == 1 else UNSTATED

    def _split_words(self, name: str) -> list[str]:
        return [word for word in words_of(name) if word in (*SPLIT_WORDS, self.reading.val)]

    def _other_words(self, path: Path) -> list[str]:
        name = f"{path.parent.name}/{path.name}"
        return [word for word in words_of(name) if word not in self._split_words(name)] + re.findall(r"\d+", name)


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
class _WithoutTestLists(Source):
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
        reserved, lists = set(self._listed(scanner)), some_of(test.name for test in self.tests)
        for split in listings.keys() & {"train", UNSTATED}:
            whole = listings[split]
            rest = Listing.of((name, label, OWN_FILE) for name, label in whole.rows() if name not in reserved)
            rest = replace(rest, remark=whole.remark, fault=whole.fault)
            listings[split] = rest.leaving_out({f"images in {lists}": len(whole) - len(rest)})
        return listings

    def _listed(self, scanner: Scanner) -> Iterator[str]:
        finder = Finder(scanner, self.reading.encoding)
        is_there = partial(finder.has, self.bases, anywhere=True)
        for test in self.tests:
            scanner.watch(test)
            if cells := read_cells(test, self.reading, is_there):
                images = [next(filter(is_there, row), row[0]) for _, row in cells.rows]
                yield from finder.find_all(self.bases, images)[0]

"""Finds each split's source. Only a scan, which is cached, walks a folder or reads a table."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.cache import load_listings
from halfstep.data.indexing.listing import UNSTATED, Found, Listing, Source
from halfstep.data.indexing.names import SYNSET, some_of, split_called, split_mentioned
from halfstep.data.readers import ilsvrc, packed, parquet, torchvision_sets, webdataset
from halfstep.data.readers.answers import VAL_IMAGE
from halfstep.data.readers.cells import RECORD_SUFFIXES
from halfstep.data.readers.finder import bases_of
from halfstep.data.readers.folders import FEW_FOLDERS, ClassFolders
from halfstep.data.readers.lists import Lists, WithoutTestLists, table_or_folders
from halfstep.data.readers.settings import Reading, setting
from halfstep.data.readers.table import Table
from halfstep.data.readers.tree import Tree, the_only
from halfstep.data.readers.unread import tables_in
from halfstep.data.waiting import watched


class Splits:
    """Each split is found on its own, so they may differ in layout, and one that is not needed may be unusable."""

    def __init__(self, root: Path, reading: Reading, cache: Path, need: Collection[str]) -> None:
        self.root, self.reading, self._cache = root, reading, cache
        self.tree = Tree(watched(ilsvrc.inside_kaggle_tree)(root))
        self.lists = Lists(self.tree, reading)
        self._only_evaluating = set(need) == {"val"} and not reading.val_split
        self.tables_read = set[Path]()
        self._scanned: dict[str, dict[str, Listing]] = {}

    def find(self, split: str) -> Found | None:
        if self.reading.dataset:
            return self._scan(torchvision_sets.PublicSet(self.root, self.reading, split, self._cache), split)
        if packs := watched(packed.find)(self.root):
            return self._scan(packs.get(split), split)
        if found := self._from_tables(watched(self.lists.chosen)(split), split):
            return found
        if split not in ("train", "val") or watched(lambda: self._is_divided)():
            return self._find_among_splits(split)
        return self._find_in_whole(split)

    def has_labelled(self, split: str) -> bool:
        """Whether `data.val_split` could name it."""
        with suppress(DataError):
            found = Splits(self.root, replace(self.reading, val_split=split), self._cache, ()).find(split)
            return found is not None and not found.listing.fault and all(found.listing.labels)
        return False

    def _find_among_splits(self, split: str) -> Found | None:
        """A list says more than the folders that it points into, and an archive beside its folder is a leftover."""
        own, inside, shared = watched(lambda: (self.lists.own(split), self.lists.inside(split), self.lists.shared()))()
        if found := self._from_tables(own, split):
            return found
        source = watched(self._stored)(split)
        is_labelled = source is not None and not isinstance(source, ClassFolders)
        if not is_labelled and (table := self._from_tables(inside, split) or self._from_tables(shared, split)):
            return self._beside_folders(table, source, split)
        if source:
            return self._scan(source, split)
        if split != "train" and (found := self._set_aside_by_training(split)):
            return found
        if own:
            raise DataError(f"{own[0].path} has no rows of an image and its label. Write them as `cats/1.jpg,cat`.")
        if folder := self.tree.split_folder(split):
            raise self._unlabelled(folder, f"{split}.csv")
        return None

    def _find_in_whole(self, split: str) -> Found | None:
        """A root with no splits in its names. Unless a table divides it, all of it is one split."""
        tables = watched(self.lists.chosen)(UNSTATED) or watched(self.lists.shared)()
        if any(map(self._listings, tables)):
            table = self._from_tables(tables, split)
            # Hugging Face's own formats often accompany class folders.
            if table and table.source.where.suffix.lower() in RECORD_SUFFIXES:
                return self._beside_folders(table, ClassFolders.at(self.tree, UNSTATED, self.reading), split)
            return table
        if self.reading.labels and tables:
            raise DataError(f"{tables[0].path} has no rows of an image and its label. Write them as `cats/1.jpg,cat`.")
        return self._scan(watched(self._stored_whole)(), split) if split == self._whole else None

    def _stored(self, split: str) -> Source | None:
        folder = self.tree.split_folder(split) or self._renamed.get(split)
        if folder and split == "val" and (flat := ilsvrc.find_flat(folder)):
            return flat
        if folder and folder.folders:
            return ClassFolders.at(folder, split, self.reading)
        return self._archives(split)

    def _archives(self, split: str | None) -> Source | None:
        return (
            (ilsvrc.find_tars(self.tree, split) if split else ilsvrc.find_flat(self.tree))
            or webdataset.find(self.tree, split, self.reading.encoding)
            or parquet.find(self.tree, split, self.reading)
        )

    def _stored_whole(self) -> Source:
        if source := self._archives(None):
            return source
        tree, first = self.tree, list(self.tree.folders.values())[:FEW_FOLDERS]
        no_classes = not any(folder.images or folder.folders for folder in first)
        for folder in first:
            inners = filter(None, map(folder.split_folder, ("train", "val")))
            has_files = no_classes and (
                webdataset.find(folder, "train", None) or parquet.find(folder, "train", Reading())
            )
            if has_files or any(inner.folders or tables_in(inner) for inner in inners):
                raise DataError(f"{tree.path} has no splits of its own, but {folder.path} has. Give that folder.")
        if len(tree.folders) == 1 and _holds_classes(first[0]):
            tree = first[0]  # the folder that an archive unpacked to
        if tree.folders:
            return ClassFolders.at(tree, UNSTATED, self.reading)
        if tree.images:
            raise self._unlabelled(tree, "labels.csv")
        raise DataError(f"found no dataset in {tree.path}. docs/data.md#layouts shows the layouts that can be read.")

    @cached_property
    def _is_divided(self) -> bool:
        has_classes = any(folder.images for name, folder in self.tree.folders.items() if not split_called(name))
        for split in ("train", "val"):
            folder = self.tree.split_folder(split)
            # A class may be called `train` or `valid`.
            is_class = folder and has_classes and folder.images and not self.lists.inside(split)
            if (folder and not is_class) or self.lists.own(split) or ilsvrc.has_tars(self.tree, split):
                return True
            if webdataset.find(self.tree, split, None) or parquet.find(self.tree, split, self.reading):
                return True
        return bool(self._renamed)

    @cached_property
    def _renamed(self) -> dict[str, Tree]:
        """Such as `imagenet21k_train` and `imagenet21k_val`. One alone may be a class, such as `bullet_train`."""
        if len(self.tree.folders) > FEW_FOLDERS or any(map(split_called, self.tree.folders)):
            return {}
        named = [(split_mentioned(name), folder) for name, folder in self.tree.folders.items()]
        named = [(split, folder) for split, folder in named if split and folder.folders]
        splits = {str(split) for split, _ in named}
        if not {"train"} < splits and not all(_holds_classes(folder) for _, folder in named):
            return {}
        paths = {split: the_only((folder.path for each, folder in named if each == split), split) for split in splits}
        return {split: Tree(path) for split, path in paths.items() if path}

    @property
    def _whole(self) -> str:
        """The split of rows that state none."""
        return "val" if self._only_evaluating and not watched(lambda: self._is_divided)() else "train"

    def _from_tables(self, tables: Sequence[Table], split: str) -> Found | None:
        tables = [table for table in tables if self._listings(table)]
        if len(tables) > 1:
            first, second = (setting("labels", table.path.relative_to(self.tree.path)) for table in tables[:2])
            raise DataError(f"both {tables[0].path} and {tables[1].path} list images. Choose with {first} or {second}.")
        if not tables:
            return None
        listings = self._listings(tables[0])
        listing = listings.get(split) or (listings.get(UNSTATED) if split == self._whole else None)
        self.tables_read.add(tables[0].path)
        return Found(tables[0], listing) if listing else None

    def _set_aside_by_training(self, split: str) -> Found | None:
        tables = self.lists.chosen("train") or self.lists.own("train") or self.lists.inside("train")
        return self._from_tables(tables, split)

    def _beside_folders(self, table: Found, folders: Source | None, split: str) -> Found:
        if self.reading.labels or not folders or len(Tree(folders.where).folders) < 2:
            return table
        found = self._scan(folders, split)
        if not found or len(found.listing.labels) < 2:
            return table
        others = [each for each in self._listings(table.source).values() if each is not table.listing]
        return table_or_folders(table, others, found, self.tree.path)

    def _scan(self, source: Source | None, split: str) -> Found | None:
        if source is None or not (listings := self._listings(source)):
            return None
        if not listings[UNSTATED]:
            raise DataError(f"{source.where} holds no labelled images. docs/data.md#layouts shows what is read.")
        return Found(source, listings[UNSTATED])

    def _listings(self, source: Source) -> dict[str, Listing]:
        key = repr(source)
        if key not in self._scanned:
            if self._may_hold_test_images(source) and (tests := watched(self.lists.tests)()):
                source = WithoutTestLists(source, tests, bases_of(self.tree, "test"), self.reading)
            self._scanned[key] = load_listings(source, self.root, self._cache)
        return self._scanned[key]

    def _may_hold_test_images(self, source: Source) -> bool:
        if isinstance(source, ClassFolders):
            return (source.split or self._whole) == "train"
        return isinstance(source, Table) and not source.named_for and self._whole == "train"

    def _unlabelled(self, folder: Tree, list_name: str) -> DataError:
        if not folder.images:
            return DataError(f"{folder.path} holds no images. Put them in {folder.path / 'CLASS_NAME'}/.")
        fix = f"Sort them into a folder for each class, or list them as `path,label` in {list_name}."
        if VAL_IMAGE.search(folder.images[0]):
            fix = "Put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside it."
        elif tables := [table.relative_to(self.tree.path) for table in tables_in(self.tree)]:
            fix += f" If a table has them ({some_of(map(str, tables))}), name it, as in {setting('labels', tables[0])}."
        return DataError(f"the images in {folder.path} have no labels. {fix}")


def _holds_classes(folder: Tree) -> bool:
    """Beyond doubt: its folders are synsets, or are many and count from 0."""
    names = folder.folders.keys()
    counted = len(names) > FEW_FOLDERS and names == set(map(str, range(len(names))))
    return counted or (len(names) > 1 and all(map(SYNSET.fullmatch, names)))

"""Finds each split's source. Only a scan, which is cached, walks a folder or reads a table."""

from collections.abc import Collection, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.cache import load_listings
from halfstep.data.indexing.listing import UNSTATED, Found, Listing, Source
from halfstep.data.indexing.names import split_mentioned
from halfstep.data.readers.answers import VAL_IMAGE
from halfstep.data.readers.cells import RECORD_SUFFIXES
from halfstep.data.readers.folders import ClassFolders
from halfstep.data.readers.ilsvrc import find_flat, find_tars, inside_kaggle_tree, official_tars
from halfstep.data.readers.lists import Lists, table_or_folders
from halfstep.data.readers.packed import find_packs
from halfstep.data.readers.parquet import find_parquet
from halfstep.data.readers.settings import Reading, setting
from halfstep.data.readers.table import Table
from halfstep.data.readers.torchvision_sets import PublicSet
from halfstep.data.readers.tree import Tree
from halfstep.data.readers.unread import advise_a_table, tables_in
from halfstep.data.readers.webdataset import find_shards
from halfstep.data.waiting import watched


class Splits:
    """Each split is found on its own, so they may differ in layout, and one that is not needed may be unusable."""

    def __init__(self, root: Path, reading: Reading, cache: Path, need: Collection[str]) -> None:
        self.root, self.reading, self._cache = root, reading, cache
        self.tree = Tree(inside_kaggle_tree(root))
        self.lists = Lists(self.tree, reading)
        self._only_evaluating = set(need) == {"val"} and not reading.val_split
        self._scanned: dict[str, dict[str, Listing]] = {}

    def find(self, split: str) -> Found | None:
        if self.reading.dataset:
            return self._scan(PublicSet(self.root, self.reading, split, self._cache))
        if packs := find_packs(self.root):
            return self._scan(packs.get(split))
        chosen = self.lists.chosen(split)
        if not any(map(self._listings, chosen)):
            _refuse_empty(chosen)
        if found := self._from_tables(chosen, split):
            return found
        if split not in ("train", "val") or self._is_divided():
            return self._find_in_divided(split)
        return self._find_in_undivided(split)

    def _find_in_divided(self, split: str) -> Found | None:
        """A list says more than the folders that it points into, and an archive beside its folder is a leftover."""
        if found := self._from_tables(self.lists.own(split), split):
            return found
        source = self._stored(split)
        if source and not isinstance(source, ClassFolders):
            return self._scan(source)
        if table := self._from_tables(self.lists.inside(split), split) or self._from_tables(self.lists.shared(), split):
            return self._beside_folders(table, source)
        if source:
            return self._scan(source)
        # A column of training's own table may set rows aside.
        tables = self.lists.chosen("train") or self.lists.own("train") or self.lists.inside("train")
        if found := self._from_tables(tables, split):
            return found
        _refuse_empty(self.lists.own(split))
        if folder := watched(self.tree.split_folder)(split):
            raise self._unlabelled(folder, f"{split}.csv")
        return None

    def _find_in_undivided(self, split: str) -> Found | None:
        """Unless a table divides it, all of it is one split."""
        tables = self.lists.chosen(UNSTATED) or self.lists.shared()
        if any(map(self._listings, tables)):
            table = self._from_tables(tables, split)
            # Hugging Face's own formats often accompany class folders.
            if table and table.source.where.suffix.lower() in RECORD_SUFFIXES:
                return self._beside_folders(table, ClassFolders.at(self.tree, UNSTATED, self.reading))
            return table
        return self._scan(self._stored_undivided()) if split == self._default_split() else None

    @watched
    def _stored(self, split: str) -> Source | None:
        folder = self.tree.split_folder(split)
        if folder and split == "val" and (flat := find_flat(folder)):
            return flat
        if folder and folder.folders:
            return ClassFolders.at(folder, split, self.reading)
        return find_tars(self.tree, split) or self._shards(split)

    @watched
    def _stored_undivided(self) -> Source:
        tree = self.tree
        if source := find_flat(tree) or self._shards(None):
            return source
        if tree.folders:
            return ClassFolders.at(tree, UNSTATED, self.reading)
        if tree.images:
            raise self._unlabelled(tree, "labels.csv")
        raise DataError(
            f"found no dataset in {tree.path}. docs/reference/datasets.md#layouts shows the layouts that can be read."
        )

    def _shards(self, split: str | None) -> Source | None:
        return find_shards(self.tree, split, self.reading.encoding) or find_parquet(self.tree, split, self.reading)

    @watched
    def _is_divided(self) -> bool:
        """Whether the name of a folder, a list or an archive states a split."""
        others = [folder for name, folder in self.tree.folders.items() if not split_mentioned(name)]
        has_classes = any(folder.images for folder in others)
        is_training_folder = others and self.tree.path.name.lower() == "train" and not self.tree.split_folders("train")
        for split in ("train", "val"):
            for folder in self.tree.split_folders(split):
                is_class = is_training_folder or (has_classes and folder.images)  # it may be called `train` or `valid`
                if not is_class or self.lists.inside(split):
                    return True
            if self.lists.own(split) or official_tars(self.tree, split) or self._shards(split):
                return True
        return False

    def _default_split(self) -> str:
        """The split of rows that state none."""
        return "val" if self._only_evaluating and not self._is_divided() else "train"

    def _from_tables(self, tables: Sequence[Table], split: str) -> Found | None:
        tables = [table for table in tables if self._listings(table)]
        if len(tables) > 1:
            first, second = (setting("labels", table.path.relative_to(self.tree.path)) for table in tables[:2])
            raise DataError(f"both {tables[0].path} and {tables[1].path} list images. Choose with {first} or {second}.")
        if not tables:
            return None
        listings = self._listings(tables[0])
        self.lists.read.add(tables[0].path)
        if split in listings:
            return Found(tables[0], listings[split])
        if UNSTATED in listings and split == self._default_split():
            return Found(tables[0], listings[UNSTATED])
        return None

    def _beside_folders(self, table: Found, folders: Source | None) -> Found:
        if self.reading.labels or not folders:
            return table
        listing = self._listings(folders)[UNSTATED]
        if len(listing.labels) < 2:
            return table
        other_splits = [each for each in self._listings(table.source).values() if each is not table.listing]
        return table_or_folders(table, other_splits, Found(folders, listing), self.tree.path)

    def _scan(self, source: Source | None) -> Found | None:
        listings = self._listings(source) if source else {}
        if not source or not listings:
            return None
        if not listings[UNSTATED]:
            raise DataError(
                f"{source.where} holds no labelled images. If the dataset is in one of its folders, give that folder. "
                "docs/reference/datasets.md#layouts shows what is read."
            )
        return Found(source, listings[UNSTATED])

    def _listings(self, source: Source) -> dict[str, Listing]:
        key = repr(source)
        if key not in self._scanned:
            if self._may_hold_test_images(source):
                source = self.lists.without_tests(source)
            self._scanned[key] = load_listings(source, self.root, self._cache)
        return self._scanned[key]

    def _may_hold_test_images(self, source: Source) -> bool:
        """Whether it has training images that no list of their own has chosen."""
        if isinstance(source, ClassFolders):
            return (source.split or self._default_split()) == "train"
        return isinstance(source, Table) and not source.split and self._default_split() == "train"

    @watched
    def _unlabelled(self, folder: Tree, list_name: str) -> DataError:
        if not folder.images:
            return DataError(f"{folder.path} holds no images. Put them in {folder.path / 'CLASS_NAME'}/.")
        advice = f"Sort them into a folder for each class, or list them as `path,label` in {list_name}."
        if VAL_IMAGE.search(folder.images[0]):
            advice = "Put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside it."
        elif tables := tables_in(self.tree):
            advice += f" {advise_a_table(tables, self.tree)}"
        return DataError(f"the images in {folder.path} have no labels. {advice}")


def _refuse_empty(tables: Sequence[Table]) -> None:
    if tables:
        raise DataError(f"{tables[0].path} has no rows of an image and its label. Write them as `cats/1.jpg,cat`.")

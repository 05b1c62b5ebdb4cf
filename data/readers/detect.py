"""Tells where each split is, and in which layout. It runs at every start, so it walks no folder."""

import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Source
from halfstep.data.indexing.names import SYNSET, split_mentioned, split_of_folder
from halfstep.data.readers import folders, ilsvrc, lists, packed, parquet, webdataset
from halfstep.data.readers.answers import VAL_IMAGE
from halfstep.data.readers.reserved import without_test_list
from halfstep.data.readers.tree import Tree, the_only
from halfstep.data.waiting import watched

SPLITS = ("train", "val")
_FEW_FOLDERS = 4  # a root with more than this holds classes, and is not the dataset's parent
_METADATA = re.compile(r"^metadata\.")

# In order of precedence. A list says more than the folders that it points into, and an archive beside the folder that
# it was unpacked to is a leftover.
_FINDERS = (
    lists.find,
    ilsvrc.find_unpacked,
    lists.find_over_folders,
    folders.find,
    ilsvrc.find_tars,
    webdataset.find,
    parquet.find,
    lists.find_shared,
    lists.find_unreadable,
)


@watched
def find_sources(root: Path, need: Collection[str]) -> dict[str, Source]:
    """Each split is found on its own, so the two may differ in layout. One that is not needed may be unusable."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the dataset.")
    if sources := dict[str, Source](packed.find(root)):
        return sources
    tree = Tree(ilsvrc.inside_kaggle_tree(root))
    for split in SPLITS:
        try:
            if source := _find_split(tree, split, may_be_class=not sources):
                sources[split] = source
        except DataError:
            if split in need or not need:
                raise
    if not sources and (not tree.split_folder("val") or _splits_may_be_classes(tree)):
        sources = _find_undivided(tree, "val" if set(need) == {"val"} else "train")
    if "train" in sources:
        sources["train"] = without_test_list(sources["train"], tree)
    return sources


def _find_split(tree: Tree, split: str, *, may_be_class: bool) -> Source | None:
    folder = tree.split_folder(split)
    if folder and folder.folders and split == "val" and _is_training_folder(tree):
        return None
    for find in _FINDERS:
        if source := find(tree, split):
            return source
    if folder is None or (may_be_class and _splits_may_be_classes(tree)):
        return None
    if not folder.images:
        raise DataError(f"{folder.path} holds no images. Put them in {folder.path / 'CLASS_NAME'}/.")
    raise _unlabelled(folder, f"{split}.csv")


def _splits_may_be_classes(tree: Tree) -> bool:
    """As `train` is beside car and ship, and `valid` beside invalid. Among a few folders, both together are splits."""
    both = all(map(tree.split_folder, SPLITS)) and len(tree.folders) <= _FEW_FOLDERS
    others = [folder for name, folder in tree.folders.items() if not split_of_folder(name)]
    return not both and (_is_training_folder(tree) or any(folder.images for folder in others))


def _is_training_folder(tree: Tree) -> bool:
    """Whether the root is itself `train`, with nothing in it but classes."""
    names = [split_of_folder(name) for name in tree.folders]
    return tree.path.name.lower() == "train" and None in names and "train" not in names and not tree.other_files


def _find_undivided(tree: Tree, split: str) -> dict[str, Source]:
    """A root with no splits under their plain names. Unless it has them under longer ones, all of it is `split`."""
    for find in (lists.find_undivided, ilsvrc.find_flat, webdataset.find_undivided, parquet.find_undivided):
        if source := find(tree):
            return {split: source}
    if renamed := _renamed_splits(tree):
        return renamed
    _refuse_splits_as_classes(tree)
    if len(tree.folders) == 1 and _holds_classes(inner := next(iter(tree.folders.values()))):
        tree = inner  # the folder that an archive unpacked to
    if tree.folders:
        return {split: folders.ClassFolders.at(tree)}
    if tree.images:
        raise _unlabelled(tree, "labels.csv")
    raise DataError(f"found no dataset in {tree.path}. docs/data.md#layouts shows the layouts that can be read.")


def _renamed_splits(tree: Tree) -> dict[str, Source]:
    """Such as `imagenet21k_train` and `imagenet21k_val`. One alone may be a class, such as `bullet_train`."""
    few = [folder for folder in tree.folders.values() if len(tree.folders) <= _FEW_FOLDERS and folder.folders]
    named = {split: [folder for folder in few if split_mentioned(folder.path.name) == split] for split in SPLITS}
    if not all(named.values()) and not all(map(_holds_classes, chain(*named.values()))):
        return {}
    paths = {split: the_only((folder.path for folder in named[split]), split) for split in SPLITS}
    return {split: folders.ClassFolders.at(tree.folders[path.name]) for split, path in paths.items() if path}


def _holds_classes(folder: Tree) -> bool:
    """Beyond doubt: its folders are synsets, or are many and count from 0."""
    names = folder.folders.keys()
    counted = len(names) > _FEW_FOLDERS and names == set(map(str, range(len(names))))
    return counted or (len(names) > 1 and all(map(SYNSET.fullmatch, names)))


def _refuse_splits_as_classes(tree: Tree) -> None:
    first = list(tree.folders.values())[:_FEW_FOLDERS]
    no_classes = not any(folder.images or folder.folders for folder in first)
    for folder in first:
        inners = filter(None, map(folder.split_folder, SPLITS))
        has_folders = any(inner.folders or inner.files_like(_METADATA) for inner in inners)
        has_files = no_classes and any(find(folder, "train") for find in (webdataset.find, parquet.find))
        if has_folders or has_files:
            raise DataError(f"{tree.path} has no splits of its own, but {folder.path} has. Give that folder.")
    if len(tree.folders) <= _FEW_FOLDERS:
        named = {split: name for name in tree.folders if (split := split_mentioned(name))}
        if "train" in named and len(named) > 1:
            raise DataError(
                f"in {tree.path}, {' and '.join(named.values())} look like splits, not classes. "
                "Arrange the images as train/CLASS_NAME/ and val/CLASS_NAME/."
            )


def _unlabelled(folder: Tree, list_name: str) -> DataError:
    if VAL_IMAGE.search(folder.images[0]):
        fix = "Put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside it."
    else:
        fix = f"Sort them into a folder for each class, or list them as `path,label` in {list_name}."
    return DataError(f"the images in {folder.path} have no labels. {fix}")

"""Tells where each split is, and in which layout. It runs at every start, so it looks only at the top folders."""

from collections.abc import Collection
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Source
from halfstep.data.indexing.names import split_mentioned
from halfstep.data.layouts import folders, ilsvrc, lists, packed, parquet, webdataset
from halfstep.data.layouts.answers import VAL_IMAGE
from halfstep.data.layouts.tree import Tree

SPLITS = ("train", "val")
_FEW_FOLDERS = 4  # a root with more than this holds classes, and is not the dataset's parent

# In order of precedence. A list says more than the folders that it points into, and an archive beside the folder that
# it was unpacked to is a leftover.
_FINDERS = (
    lists.find,
    ilsvrc.find_unpacked,
    folders.find,
    ilsvrc.find_tars,
    webdataset.find,
    parquet.find,
    lists.find_shared,
    lists.find_unreadable,
)


def find_sources(root: Path, need: Collection[str]) -> dict[str, Source]:
    """Each split is found on its own, so the two may differ in layout. One that is not needed may be unusable."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the dataset.")
    if sources := dict[str, Source](packed.find(root)):
        return sources
    tree = Tree(ilsvrc.inside_kaggle_tree(root))
    for split in SPLITS:
        try:
            if source := _find_split(tree, split):
                sources[split] = source
        except DataError:
            if split in need or not need:
                raise
    if sources or tree.split_folder("val"):
        return sources
    return {"val" if set(need) == {"val"} else "train": _find_undivided(tree)}


def _find_split(tree: Tree, split: str) -> Source | None:
    for find in _FINDERS:
        if source := find(tree, split):
            return source
    folder = tree.split_folder(split)
    if folder is None or (split == "train" and _is_one_class_of_several(tree)):
        return None
    if not folder.images:
        raise DataError(f"{folder.path} holds no images. Put them in {folder.path / 'CLASS_NAME'}/.")
    raise _unlabelled(folder, f"{split}.csv")


def _is_one_class_of_several(tree: Tree) -> bool:
    """Whether `train` is a class, as it is among car, plane and ship."""
    others = tree.folders.keys() - {folder.path.name for folder in tree.folders_called("train", "test")}
    return not tree.split_folder("val") and any(tree.folders[name].images for name in others)


def _find_undivided(tree: Tree) -> Source:
    """A root with no splits in it."""
    for find in (lists.find_undivided, ilsvrc.find_flat, webdataset.find_undivided, parquet.find_undivided):
        if source := find(tree):
            return source
    _refuse_splits_as_classes(tree)
    if tree.folders:
        return folders.ClassFolders.at(tree)
    if tree.images:
        raise _unlabelled(tree, "labels.csv")
    raise DataError(f"found no dataset in {tree.path}. docs/data.md#layouts shows the layouts that can be read.")


def _refuse_splits_as_classes(tree: Tree) -> None:
    first = list(tree.folders.values())[:_FEW_FOLDERS]
    no_classes = not any(folder.images or folder.folders for folder in first)
    for folder in first:
        has_folders = any((inner := folder.split_folder(split)) and inner.folders for split in SPLITS)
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

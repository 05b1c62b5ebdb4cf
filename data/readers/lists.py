"""Finds list files of `path label`, as Paddle and Caffe use, CSV, and Hugging Face's metadata files."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Source
from halfstep.data.indexing.names import split_called, split_of_folder
from halfstep.data.indexing.records import holds_records
from halfstep.data.readers.finder import bases_of
from halfstep.data.readers.list_file import ListFile
from halfstep.data.readers.overrule import overrules
from halfstep.data.readers.tree import Tree, the_only

_SPLIT_LIST = re.compile(r"([a-z]+?)(?:[-_]?(?:list|labels|annotations))?\.(?:txt|csv|tsv)", re.IGNORECASE)
_SHARED_LIST = re.compile(
    r"(?:labels|list|annotations|metadata)\.(?:txt|csv|tsv)|metadata\.(?:jsonl|parquet)", re.IGNORECASE
)


def find(tree: Tree, split: str) -> Source | None:
    """Skips a file that has a list's name but no rows: beside another layout, it serves some other purpose."""
    return _the_only([source for source in _split_lists(tree, split) if source.form()], split)


def find_over_folders(tree: Tree, split: str) -> Source | None:
    """A list that says something else than the folders in the split's folder do."""
    if not (folder := tree.split_folder(split)) or not folder.folders:
        return None
    inside = [source for source in _lists_inside(tree, split) if overrules(source, folder)]
    return _the_only(inside, split) or next((s for s in _shared_lists(tree, split) if overrules(s, folder)), None)


def find_unreadable(tree: Tree, split: str) -> Source | None:
    """A list with no readable rows, for when nothing else labels the split. Scanning it will say what is wrong."""
    return next(iter(_split_lists(tree, split)), None)


def find_shared(tree: Tree, split: str) -> Source | None:
    """One list whose rows are in several splits, or one that labels a split's flat folder."""
    for source in _shared_lists(tree, split):
        if not (form := source.whole_form):
            continue
        # Unmarked rows belong to training, and so do unknown marks, so that reading stops at them.
        splits = {own or "train" for own in set(source.splits)}
        if split in splits and (form.states_splits or len(splits) > 1 or tree.split_folder(split)):
            return source
    if inside := _the_only([source for source in _lists_inside(tree, split) if source.form()], split):
        return inside
    if split == "val":  # the training list may set some of its rows aside
        for own in (*_split_lists(tree, "train"), *_lists_inside(tree, "train")):
            with suppress(DataError):  # which training reports
                form = own.whole_form
                if form and form.states_splits and {"val", "train"} <= set(own.splits):
                    return ListFile(own.path, own.bases, split)
    return None


def find_undivided(tree: Tree) -> Source | None:
    return next((source for source in _shared_lists(tree, None) if source.form()), None)


def _split_lists(tree: Tree, split: str) -> list[ListFile]:
    """`train.txt`, `val_list.txt`, `meta/validation.csv` and the like."""
    files = [file for folder in (tree, *tree.folders_called("meta")) for file in folder.other_files]
    return [ListFile(file, bases_of(tree, split), named_for=split) for file in files if _is_named_for(file, split)]


def _lists_inside(tree: Tree, split: str) -> list[ListFile]:
    """`train/metadata.csv`, `val/val_annotations.txt` and the like."""
    if not (folder := tree.split_folder(split)):
        return []
    files = [file for file in folder.other_files if _SHARED_LIST.fullmatch(file.name) or _is_named_for(file, split)]
    return [ListFile(file, bases_of(tree, split), named_for=split, covers=folder.path) for file in files]


def _shared_lists(tree: Tree, split: str | None) -> list[ListFile]:
    files = [file for file in tree.other_files if _SHARED_LIST.fullmatch(file.name)]
    lists = [ListFile(file, bases_of(tree, split), split, covers=None if split else tree.path) for file in files]
    # Hugging Face's files often hold only captions for class folders.
    in_classes = len(tree.folders) > 1 and not any(map(split_of_folder, tree.folders))
    return [each for each in lists if not (in_classes and holds_records(each.path)) or overrules(each, tree)]


def _is_named_for(file: Path, split: str) -> bool:
    return bool((match := _SPLIT_LIST.fullmatch(file.name)) and split_called(match[1]) == split)


def _the_only(lists: Sequence[ListFile], split: str) -> ListFile | None:
    path = the_only((each.path for each in lists), split)
    return next((each for each in lists if each.path == path), None)

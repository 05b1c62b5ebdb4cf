"""Finds out how a data set is stored, and indexes it in place."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..index import Index, index_folders


def open_index(
    root: Path,
    *,
    cache: Path,
    holdout: float | None = None,
    classes: Sequence[str] | None = None,
    need: Collection[str] = ("train", "val"),
) -> Index:
    return index_folders(root)

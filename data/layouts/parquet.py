"""Hugging Face's parquet files. They can be read only in order, so they are packed and not trained on."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Archives, Listing, Sample, Source
from halfstep.data.indexing.survey import Survey
from halfstep.data.layouts.tree import Tree

_PARQUET = re.compile(r"\.parquet$")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


@dataclass(frozen=True)
class ParquetFiles(Archives):
    """A sample's place is its file and its row."""

    files: tuple[Path, ...]

    @property
    def layout(self) -> str:
        total = int(match[1]) if (match := re.search(r"\d-of-(\d+)", self.files[0].name)) else 0
        return "Hugging Face parquet" + (f" ({len(self.files)} of {total} files)" if total > len(self.files) else "")

    def scan(self, survey: Survey) -> Listing:
        names = self.class_names()
        if other := next((path for path in self.files[1:] if _class_names(path) != names), None):
            raise DataError(f"{self.files[0]} and {other} number their classes differently. Save them as one dataset.")
        return self._scan(self.files, survey)

    def class_names(self) -> dict[int, str]:
        return _class_names(self.files[0])

    def _samples(self, archive: int, path: Path) -> Iterator[Sample]:
        with _opened(path) as file:
            image, label = _image_column(file, path), _label_column(file, path)
            table = file.read([f"{image}.path", label]).flatten()
        for row, (name, value) in enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True)):
            if not isinstance(value, int | str) or value in (-1, ""):
                raise DataError(f"row {row} of {path} has {value!r} for a label. Each image needs exactly one class.")
            yield Sample(name or f"{path.stem}-{row}", str(value), (archive, row, 0))


def read_images(path: Path) -> Iterator[bytes]:
    with _opened(path) as file:
        for batch in file.iter_batches(64, columns=[f"{_image_column(file, path)}.bytes"], use_threads=False):
            for encoded in batch.column(0).field("bytes").to_pylist():
                if encoded is None:
                    raise DataError(f"{path} has rows without the image's bytes. Save it with the images embedded.")
                yield encoded


def find(tree: Tree, split: str) -> Source | None:
    files = tree.files_of(split, _PARQUET)
    return ParquetFiles(tuple(files)) if files else None


def find_undivided(tree: Tree) -> Source | None:
    files = tree.undivided_files(_PARQUET)
    return ParquetFiles(tuple(files)) if files else None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path} ({str(error).splitlines()[0]}). Get it again.") from error


def _class_names(path: Path) -> dict[int, str]:
    with _opened(path) as file:
        return dict(enumerate(_features(file).get(_label_column(file, path), {}).get("names", ())))


def _features(file: Any) -> dict[str, Any]:
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {column: feature for column, feature in features.items() if isinstance(feature, dict)}


def _image_column(file: Any, path: Path) -> str:
    leaves = {column.path for column in file.schema}
    columns = [name for name in file.schema_arrow.names if {f"{name}.bytes", f"{name}.path"} <= leaves]
    return _choose(columns, ("image", "img"), "image", path)


def _label_column(file: Any, path: Path) -> str:
    declared = [name for name, feature in _features(file).items() if feature.get("_type") == "ClassLabel"]
    columns = declared or [name for name in file.schema_arrow.names if name in _LABEL_COLUMNS]
    return _choose(columns, _LABEL_COLUMNS, "label", path)


def _choose(columns: list[str], usual: tuple[str, ...], kind: str, path: Path) -> str:
    if chosen := columns if len(columns) == 1 else [name for name in usual if name in columns]:
        return chosen[0]
    raise DataError(f"cannot tell which column of {path} is the {kind}. Save it with one called `{kind}`.")

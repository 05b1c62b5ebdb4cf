"""Hugging Face's parquet files. They can be read only in order, so they are packed and not trained on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.listing import Archives, Listing, Sample, Source
from halfstep.data.indexing.names import some_of, split_called
from halfstep.data.indexing.records import features_of, open_parquet
from halfstep.data.indexing.survey import Survey
from halfstep.data.readers.tree import Tree
from halfstep.data.waiting import watched

_PARQUET = re.compile(r"(?<!^metadata)\.parquet$")  # which lists images, and holds none
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


@dataclass(frozen=True)
class ParquetFiles(Archives):
    """A sample's place is its file and its row."""

    files: tuple[Path, ...]

    @property
    def layout(self) -> str:
        total = int(match[1]) if (match := re.search(r"\d-of-(\d+)", self.files[0].name)) else 0
        return "Hugging Face parquet" + (f" ({len(self.files)} of {total} files)" if total > len(self.files) else "")

    @property
    def label_files(self) -> tuple[Path, ...]:
        return self.files

    def scan(self, survey: Survey) -> Listing:
        names = self.class_names()
        if other := next((path for path in self.files[1:] if _class_names(path) != names), None):
            raise DataError(f"{self.files[0]} and {other} number their classes differently. Save them as one dataset.")
        return self._scan(self.files, survey)

    def class_names(self) -> dict[int, str]:
        return _class_names(self.files[0])

    def _samples(self, archive: int, path: Path) -> Iterator[Sample]:
        with open_parquet(path) as file:
            image, label = _image_column(file, path), _label_column(file, path)
            table = file.read([f"{image}.path", label], use_threads=False).flatten()
            splits = file.read(["split"])["split"].unique().to_pylist() if "split" in file.schema_arrow.names else []
        if len({split_called(str(split)) for split in splits} - {None}) > 1:
            raise DataError(f"{path} mixes the splits {some_of(map(str, splits))}. Save each in a file named for it.")
        for row, (name, value) in enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True)):
            if not isinstance(value, int | str) or value in (-1, ""):
                raise DataError(f"row {row} of {path} has {value!r} for a label. Each image needs exactly one class.")
            yield Sample(name or f"{path.stem}-{row}", str(value), (archive, row, 0))


def in_parquet(split: Split) -> bool:
    return split.path(0).suffix == ".parquet"


def read_images(path: Path) -> Iterator[bytes]:
    with open_parquet(path) as file:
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


@watched
def _class_names(path: Path) -> dict[int, str]:
    with open_parquet(path) as file:
        return dict(enumerate(features_of(file).get(_label_column(file, path), {}).get("names", ())))


def _image_column(file: Any, path: Path) -> str:
    leaves = {column.path for column in file.schema}
    columns = [name for name in file.schema_arrow.names if {f"{name}.bytes", f"{name}.path"} <= leaves]
    return _choose(columns, ("image", "img"), "image", path)


def _label_column(file: Any, path: Path) -> str:
    declared = [name for name, feature in features_of(file).items() if feature.get("_type") == "ClassLabel"]
    columns = declared or [name for name in file.schema_arrow.names if name in _LABEL_COLUMNS]
    return _choose(columns, _LABEL_COLUMNS, "label", path)


def _choose(columns: list[str], usual: tuple[str, ...], kind: str, path: Path) -> str:
    if chosen := columns if len(columns) == 1 else [name for name in usual if name in columns]:
        return chosen[0]
    raise DataError(f"cannot tell which column of {path} is the {kind}. Save it with one called `{kind}`.")

"""Hugging Face's parquet files. They can be read only in order, so they are packed and not trained on."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.listing import UNSTATED, Listing, Row, Source
from halfstep.data.indexing.names import quoted, some_of, split_key
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.readers.headings import Header
from halfstep.data.readers.settings import Reading
from halfstep.data.readers.tree import Tree
from halfstep.data.waiting import note_reading

_PARQUET = re.compile(r"(?<!^metadata)\.parquet$", re.IGNORECASE)  # which lists images, and holds none


@dataclass(frozen=True)
class ParquetFiles(Source):
    """An image's place is its file, its row and its column."""

    files: tuple[Path, ...]
    reading: Reading

    has_written_labels = True

    @property
    def layout(self) -> str:
        match = re.search(r"\d-of-(\d+)", self.files[0].name)
        total = int(match[1]) if match else 0
        return "Hugging Face parquet" + (f" ({len(self.files)} of {total} files)" if total > len(self.files) else "")

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        rows: list[Row] = []
        names_in: list[list[str]] = []
        for archive, path in enumerate(scanner.track(self.files)):
            scanner.watch(path)
            with _opened(path) as file:
                header = Header(file.schema_arrow.names, self.reading)
                label = header.names[header.the_only(header.labels, "label", path)]
                _check_one_split(file, header, path)
                rows += self._rows(file, archive, label)
                names_in.append(_class_names(file).get(label, []))
            if names_in[-1] != names_in[0]:
                raise DataError(
                    f"{self.files[0]} and {path} number their classes differently. Save them as one dataset."
                )
        return {UNSTATED: Listing.of(rows, map(scanner.relative, self.files), stated_names=names_in[0])}

    def _rows(self, file: Any, archive: int, label: str) -> Iterator[Row]:
        path, embedded = self.files[archive], _embedded_columns(file)
        if not embedded:
            raise DataError(f"{path} holds no images. If it lists image files, name it with data.labels.")
        image = 0
        if len(embedded) > 1 or self.reading.image_column:
            header = Header(embedded, self.reading)
            image = header.the_only(header.images, "image", path)
        table = file.read([f"{embedded[image]}.path", label], use_threads=False).flatten()
        for row, (name, value) in enumerate(zip(*(column.to_pylist() for column in table.columns), strict=True)):
            yield Row(name or f"{path.stem}-{row}", cell_of(value), (archive, row, image))


def _check_one_split(file: Any, header: Header, path: Path) -> None:
    for heading in (header.names[column] for column in header.splits):
        splits = sorted({split_key(str(value)) for value in file.read([heading])[heading].unique().to_pylist()})
        if len(splits) > 1:
            raise DataError(
                f"{path} mixes the splits {some_of(splits)}. Save each in a file named for it. "
                f"If {heading!r} holds no splits, set data.split_column=none."
            )


def find_parquet(tree: Tree, split: str | None, reading: Reading) -> Source | None:
    files = [file for file in tree.archives_of(split, _PARQUET) if file != tree.path / (reading.labels or "")]
    return ParquetFiles(tuple(files), reading) if files else None


def in_parquet(split: Split) -> bool:
    return split.path(0).suffix.lower() == ".parquet"


def read_images(split: Split, sample: int) -> Iterator[bytes]:
    """All those in the file that holds the sample."""
    path = split.path(sample)
    with _opened(path) as file:
        column = _embedded_columns(file)[split.places["length"][sample]]
        for batch in file.iter_batches(64, columns=[f"{column}.bytes"], use_threads=False):
            for encoded in batch.column(0).field("bytes").to_pylist():
                if encoded is None:
                    raise DataError(f"{path} has rows without the image's bytes. Save it with the images embedded.")
                yield encoded


def read_records(path: Path) -> list[dict[str, Any]]:
    """The rows of a file that lists images, with names for the numbers that its schema names."""
    with _opened(path) as file:
        records = file.read().to_pylist()
        for column, names in _class_names(file).items():
            name_of = dict(enumerate(names))
            for record in records:
                record[column] = name_of.get(record.get(column))
    return records


def cell_of(value: Any) -> str:
    """A parquet or JSON value, as a CSV file would hold it."""
    if isinstance(value, list):
        return ";".join(map(cell_of, value))
    return "" if value is None else str(value).strip()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from error
    note_reading(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = quoted(str(error).strip().partition("\n")[0])
        raise DataError(f"cannot read {path} ({cause}). Get it again.") from error


def _embedded_columns(file: Any) -> list[str]:
    leaves = {column.path for column in file.schema}
    return [name for name in file.schema_arrow.names if {f"{name}.bytes", f"{name}.path"} <= leaves]


def _class_names(file: Any) -> dict[str, list[str]]:
    """For each of Hugging Face's ClassLabel columns."""
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {column: each["names"] for column, each in features.items() if isinstance(each, dict) and "names" in each}

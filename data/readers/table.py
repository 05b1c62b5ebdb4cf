"""A dataset whose images and labels are the rows of a table."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.index import OWN_FILE
from halfstep.data.indexing.listing import UNSTATED, Listing, Source
from halfstep.data.indexing.names import is_image, split_key
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.readers.cells import read_cells
from halfstep.data.readers.columns import Rows, bare_rows, check_words_are_one_label, headed_rows
from halfstep.data.readers.finder import Finder, Unfound
from halfstep.data.readers.settings import Reading, setting
from halfstep.data.readers.splits import settle_splits

_KINDS = {".txt": "list file", ".jsonl": "JSON Lines file", ".json": "JSON file", ".parquet": "parquet list"}
_WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?")  # as pandas and spreadsheets write one


@dataclass(frozen=True)
class Table(Source):
    path: Path
    split: str  # that its name or its folder states
    bases: dict[str, tuple[Path, ...]]  # by split, the folders that its paths may start from
    reading: Reading

    has_written_labels = True

    @property
    def layout(self) -> str:
        return _KINDS.get(self.path.suffix.lower(), "CSV file")

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        """Empty if the file only has a table's name, as a `labels.txt` of class names does."""
        scanner.watch(self.path)
        finder = Finder(scanner, self.reading.encoding)
        rows = self._read(finder, scanner)
        if rows is None:
            return {}
        unfound = self._find_images(finder, rows.images, rows.splits)
        if not unfound and all("/" in image for image in rows.images):
            scanner.forget(scanner.root)  # so that a log or a run folder there costs no new scan
        if not any(rows.labels):
            rows = rows._replace(labels=[posixpath.basename(posixpath.dirname(image)) for image in rows.images])
        splits = settle_splits(rows, self.split, self.path, self.reading)
        default = "train" if any(splits) else UNSTATED
        rows_in = defaultdict[str, list[int]](list)
        for row, split in enumerate(splits):
            rows_in[split or default].append(row)

        unused = [split for split in rows_in if split not in (default, "train", self.reading.val)]
        left_out = {f"{split} rows": len(rows_in[split]) for split in unused}
        if not self.split or split_key(self.path.parent.name) == self.split:  # a split's own list may choose
            left_out[f"images that {self.path.name} does not list"] = finder.count_unlisted(rows.images)
        listings = {}
        for split, own in rows_in.items():
            fault = self._unfound(rows.images, own, unfound) or self._labelled_twice(rows, own)
            listing = Listing.of(((rows.images[row], rows.labels[row], OWN_FILE) for row in own), fault=fault)
            listings[split] = listing.leaving_out(left_out) if split == (self.split or default) else listing
        return listings

    def _read(self, finder: Finder, scanner: Scanner) -> Rows | None:
        # Searching the whole dataset is slow, and a file that nobody chose may be no table at all.
        is_there = partial(finder.has, self._bases_for(UNSTATED), anywhere=bool(self.reading.labels))
        cells = read_cells(self.path, self.reading, is_there)
        if not cells:
            return None
        rows = headed_rows(cells, self.path, self.reading) if cells.header else bare_rows(cells, self.path)
        if not rows.images:
            raise DataError(f"{self.path} has no rows of an image and its label. Fill it in, or remove it.")
        if self.split != self.reading.val:  # whose labels must match known classes anyway
            check_words_are_one_label(cells, rows, self.path)
        is_chosen = self.reading.labels or (self.reading.val_split and self.split == self.reading.val)
        if not (any(rows.labels) or any(rows.splits) or is_chosen):
            raise DataError(
                f"{self.path} lists images, and no labels. If each image's folder is its class, set "
                f"{setting('labels', scanner.relative(self.path))}. To leave it unread, set data.labels=folders."
            )
        return rows._replace(labels=list(map(cache(_cleaned), rows.labels)))

    def _find_images(self, finder: Finder, images: list[str], splits: Sequence[str]) -> Unfound:
        """Replaces each with its path from the root."""
        unfound: Unfound = {}
        for split in set(splits):
            rows = [row for row, each in enumerate(splits) if each == split]
            paths, doubts = finder.find_all(self._bases_for(split), [images[row] for row in rows])
            for row, path in zip(rows, paths, strict=True):
                images[row] = path
            unfound |= {rows[at]: files for at, files in doubts.items()}
        return unfound

    def _bases_for(self, split: str) -> tuple[Path, ...]:
        return (*self.bases.get(self.split or split, self.bases["train"]), self.path.parent)

    def _unfound(self, images: Sequence[str], rows: Sequence[int], unfound: Unfound) -> str:
        rows_unfound = [row for row in rows if row in unfound]
        for row in rows_unfound:
            if files := unfound[row]:
                return f"a row of {self.path} could mean {files[0]} or {files[1]}. List each image by its whole path."
        if len(rows_unfound) == len(rows):
            return (
                f"cannot find the images that {self.path} lists, such as {images[rows[0]]!r:.200}. "
                "Write their paths from data.root, or name their column with data.image_column."
            )
        for row in rows_unfound:
            if not is_image(images[row]):
                return f"{self.path} lists {images[row]!r:.200}, which is no image. Correct or remove that row."
        return ""

    def _labelled_twice(self, rows: Rows, own: Sequence[int]) -> str:
        label_of: dict[str, str] = {}
        for row in own:
            image, label = rows.images[row], rows.labels[row]
            if label_of.setdefault(image, label) != label:
                return f"{self.path} gives {image} several labels, {label_of[image]!r} and {label!r}. Keep one row."
        return ""


def _cleaned(label: str) -> str:
    if label.startswith('"') and label.endswith('"'):
        label = label[1:-1]
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return "\n".join(" ".join(line.split()) for line in label.strip().splitlines())

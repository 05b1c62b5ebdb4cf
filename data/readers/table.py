"""A dataset whose images and labels are the rows of a table."""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.index import OWN_FILE
from halfstep.data.indexing.listing import UNSTATED, Listing, Source
from halfstep.data.indexing.names import is_image, is_junk, split_key
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.readers.cells import read_cells
from halfstep.data.readers.columns import check_words_are_one_label, rows_of
from halfstep.data.readers.finder import Finder, Unfound
from halfstep.data.readers.settings import Reading, setting
from halfstep.data.readers.splits import settle_splits

_KINDS = {".txt": "list file", ".jsonl": "JSON Lines file", ".json": "JSON file", ".parquet": "parquet list"}
_WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?")  # as pandas and spreadsheets write one


@dataclass(frozen=True)
class Table(Source):
    path: Path
    named_for: str  # the split that its name or its folder states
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
        images, labels, in_column = self._read(finder, scanner)
        unfound = self._find_images(finder, images, in_column)
        if not unfound and all("/" in image for image in images):
            scanner.forget(scanner.root)  # so that a log or a run folder there costs no new scan
        if not any(labels):
            labels = [posixpath.basename(posixpath.dirname(image)) for image in images]
        splits = settle_splits(images, labels, in_column, self.named_for, self.path, self.reading)
        default = "train" if any(splits) else UNSTATED
        rows = defaultdict[str, list[int]](list)
        for row, split in enumerate(splits):
            rows[split or default].append(row)
        left_out = {f"{split} rows": len(rows[split]) for split in rows.keys() - {default, "train", self.reading.val}}
        if not self.named_for or split_key(self.path.parent.name) == self.named_for:  # a split's own list may choose
            left_out[f"images that {self.path.name} does not list"] = finder.count_unlisted(images)
        listings = {}
        for split, own in rows.items():
            fault = self._unfound(images, own, unfound) or self._labelled_twice(images, labels, own)
            listing = Listing.of(((images[row], labels[row], OWN_FILE) for row in own), fault=fault)
            listings[split] = listing.leaving_out(left_out if split == (self.named_for or default) else {})
        return listings

    def _read(self, finder: Finder, scanner: Scanner) -> tuple[list[str], list[str], list[str]]:
        # Searching the whole dataset is slow, and a file that nobody chose may be no table at all.
        is_there = partial(finder.has, self._bases_for(UNSTATED), anywhere=bool(self.reading.labels))
        cells = read_cells(self.path, self.reading, is_there)
        if not cells:
            return [], [], []
        images, labels, splits = [], [], []
        has_labels = False
        for image, label, split in rows_of(cells, self.path, self.reading):
            if not _is_leftover(image):
                has_labels |= label is not None
                images.append(image)
                labels.append(sys.intern(label or ""))
                splits.append(split)
        if not images:
            raise DataError(f"{self.path} has no rows of an image and its label. Fill it in, or remove it.")
        if self.named_for != self.reading.val:  # whose labels must match known classes anyway
            check_words_are_one_label(cells, images, labels, self.path)
        if has_labels and not any(labels):
            raise DataError(
                f"no row of {self.path} has a label. Fill its column in, or name another with data.label_column."
            )
        is_chosen = self.reading.labels or (self.reading.val_split and self.named_for == self.reading.val)
        if not (has_labels or any(splits) or is_chosen):
            raise DataError(
                f"{self.path} lists images, and no labels. If each image's folder is its class, set "
                f"{setting('labels', scanner.relative(self.path))}. To leave it unread, set data.labels=folders."
            )
        return images, list(map(cache(_cleaned), labels)), splits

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
        return (*self.bases.get(self.named_for or split, self.bases["train"]), self.path.parent)

    def _unfound(self, images: Sequence[str], rows: Sequence[int], unfound: Unfound) -> str:
        rows_unfound = [row for row in rows if row in unfound]
        if files := next((unfound[row] for row in rows_unfound if unfound[row]), None):
            return f"a row of {self.path} could mean {files[0]} or {files[1]}. List each image by its whole path."
        if len(rows_unfound) == len(rows):
            return (
                f"cannot find the images that {self.path} lists, such as {images[rows[0]]!r:.200}. "
                "Write their paths from data.root, or name their column with data.image_column."
            )
        if odd := next((images[row] for row in rows_unfound if not is_image(images[row])), None):
            return f"{self.path} lists {odd!r:.200}, which is no image. Correct or remove that row."
        return ""

    def _labelled_twice(self, images: Sequence[str], labels: Sequence[str], rows: Sequence[int]) -> str:
        label_of: dict[str, str] = {}
        for row in rows:
            if (other := label_of.setdefault(images[row], labels[row])) != labels[row]:
                return f"{self.path} gives {images[row]} several labels, {other!r} and {labels[row]!r}. Keep one row."
        return ""


def _cleaned(label: str) -> str:
    if label.startswith('"') and label.endswith('"'):
        label = label[1:-1]
    if number := _WHOLE_NUMBER.fullmatch(label):
        return number[1]
    return "\n".join(" ".join(line.split()) for line in label.strip().splitlines())


def _is_leftover(path: str) -> bool:
    """A hidden file that a table names is meant, unless it is macOS's `._` twin of another."""
    folder, _, name = path.replace("\\", "/").rpartition("/")
    return name.startswith("._") or is_junk(f"{folder.rpartition('/')[2]}/")

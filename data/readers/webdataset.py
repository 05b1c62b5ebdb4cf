"""WebDataset shards: tars in which `KEY.jpg` and `KEY.cls` make a sample."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import UNSTATED, Listing, Row, Source
from halfstep.data.indexing.names import is_image
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.readers.tars import TAR, Member, members
from halfstep.data.readers.tree import Tree
from halfstep.data.text import decode

_LONGEST_LABEL = 1024
_NOT_SHARDS = ("ILSVRC2012_bbox_", "ILSVRC2012_devkit_", "ILSVRC2012_img_train_t3")  # image-net.org's other downloads
_SHARD_NUMBER = re.compile(r"(?:^|[-_])(\d{1,6})\.tar$")


@dataclass(frozen=True)
class Shards(Source):
    tars: tuple[Path, ...]
    encoding: str | None

    has_written_labels = True

    @property
    def layout(self) -> str:
        numbers = [int(match[1]) for tar in self.tars if (match := _SHARD_NUMBER.search(tar.name))]
        span = max(numbers) - min(numbers) + 1 if numbers else 0
        return "WebDataset shards" + (f" ({len(self.tars)} of at least {span} files)" if span > len(self.tars) else "")

    def scan(self, scanner: Scanner) -> dict[str, Listing]:
        rows = (row for archive in scanner.track(range(len(self.tars))) for row in self._rows(archive, scanner))
        return {UNSTATED: Listing.of(rows, map(scanner.relative, self.tars))}

    def _rows(self, archive: int, scanner: Scanner) -> Iterator[Row]:
        path = self.tars[archive]
        scanner.watch(path)
        images: list[Member] = []
        labels: dict[str, str] = {}
        with path.open("rb") as file:
            for member in members(file):
                if is_image(member.name):
                    images.append(member)
                elif member.name.lower().endswith(".cls"):
                    label = os.pread(file.fileno(), min(member.length, _LONGEST_LABEL), member.offset)
                    key = member.name.rpartition(".")[0]
                    labels[key] = decode(label, self.encoding, f"{member.name} in {path}").strip()
        keys = [image.name.rpartition(".")[0] for image in images]
        taken: set[str] = set()
        for key, image in zip(keys, images, strict=True):
            if key not in labels and key.rpartition(".")[0] in labels:
                continue  # another field of a sample, such as KEY.mask.png
            if key not in labels:
                raise DataError(
                    f"{image.name} in {path} has no label. A shard needs a KEY.cls with the class of each KEY.jpg; "
                    "unpack a tar of class folders."
                )
            if key in taken:
                raise DataError(f"{path} has two images with the key {key}. Give each sample a key of its own.")
            taken.add(key)
            yield Row(image.name, labels[key], (archive, image.offset, image.length))
        if imageless := labels.keys() - taken:
            raise DataError(f"{min(imageless)}.cls in {path} has no image. Store it as {min(imageless)}.jpg.")


def find_shards(tree: Tree, split: str | None, encoding: str | None) -> Source | None:
    """Leaves out the compressed copy of a shard that has been decompressed."""
    tars = [tar for tar in tree.archives_of(split, TAR) if not tar.name.startswith(_NOT_SHARDS)]
    plain = {tar.with_suffix("") for tar in tars if tar.suffix == ".tar"}
    tars = [tar for tar in tars if tar.suffix == ".tar" or tar.with_name(TAR.sub("", tar.name)) not in plain]
    return Shards(tuple(tars), encoding) if tars else None

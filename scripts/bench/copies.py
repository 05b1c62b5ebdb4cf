"""`halfstep bench copies`: the time and memory that looking for copies takes, up to ImageNet's size.

All the files have one size, which is the worst case: each of them has to be read.
"""

import tempfile
import time
from pathlib import Path

import torch
from rich.table import Table

from halfstep.data.indexing.scanner import CLOCK_TICK_SECONDS
from halfstep.scripts.bench.harness import Report, Result, bench_parser, table_of
from halfstep.scripts.bench.index import IMAGENET_CLASSES, IMAGENET_IMAGES
from halfstep.scripts.bench.index_worker import in_new_process, time_finding_copies, time_opening
from halfstep.scripts.options import at_least

_FILE_BYTES = 1000
_VAL_EVERY, _COPY_EVERY = 25, 250  # training images for each validation image, and for each copy among those


def main(argv: list[str]) -> int:
    parser = bench_parser("copies", __doc__)
    parser.add_argument(
        "--images", type=at_least(1), default=IMAGENET_IMAGES, help="default: ImageNet's %(default)s, in about 6 GB"
    )
    parser.add_argument("--sizes", type=at_least(1), default=4, help="sets, each twice the one before (4)")
    options = parser.parse_args(argv)
    report = Report(options, torch.device("cpu"))
    with report.measuring(), tempfile.TemporaryDirectory() as scratch:
        root, written = Path(scratch, "data"), 0
        for halvings in reversed(range(options.sizes)):
            images = max(1, options.images // 2**halvings)
            _write_files(root, range(written, images))
            written = images
            report.add(_measure(images, root, Path(scratch, f"cache-{halvings}")))
        report.console.print(_table(report.results))  # before the files are removed, which can take minutes
    return 0


def _write_files(root: Path, numbers: range) -> None:
    def write(split: str, number: int, content: int) -> None:
        folder = root / split / f"n{number % IMAGENET_CLASSES:08d}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.JPEG").write_bytes(content.to_bytes(_FILE_BYTES, signed=True))

    for number in numbers:
        write("train", number, number)
        if number % _VAL_EVERY == 0:
            write("val", number, number if number % _COPY_EVERY == 0 else -number)


def _measure(images: int, root: Path, cache: Path) -> Result:
    time.sleep(CLOCK_TICK_SECONDS)  # files that have only just changed are not cached
    in_new_process(time_opening, root, cache)  # builds the index
    first = in_new_process(time_finding_copies, root, cache)
    again = in_new_process(time_finding_copies, root, cache)
    return {"images": images, "first": first, "again": again}


def _table(results: list[Result]) -> Table:
    table = table_of("images", "copies", "first, CPU time", "memory", "again, CPU time", "memory")
    for result in results:
        cells = [f"{result['images']:,}", f"{result['first']['copies']:,}"]
        for search in (result["first"], result["again"]):
            cells += [f"{search['cpu_seconds']:.1f} s", f"{search['peak_bytes'] / 1e6:,.0f} MB"]
        table.add_row(*cells)
    return table

"""`halfstep bench copies`: the time and memory that looking for copies takes, up to ImageNet's size.

All the files have one size, which is the worst case: each of them has to be read.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.indexing.scanner import CLOCK_TICK_SECONDS
from halfstep.data.readers import open_index
from halfstep.data.waiting import Timeout
from halfstep.scripts.bench.index import IMAGENET_CLASSES, IMAGENET_IMAGES, peak_memory
from halfstep.scripts.options import at_least, bench_parser

_FILE_BYTES = 1000
_VAL_EVERY, _COPY_EVERY = 25, 250  # training images for each validation image, and for each copy among those


@dataclass(frozen=True)
class Settings:
    images: int
    sizes: int


@dataclass(frozen=True)
class Search:
    copies: int
    cpu_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    images: int
    first: Search
    again: Search


def main(argv: list[str]) -> int:
    # Imported here, so that the measured processes start without torch.
    import torch

    from halfstep.scripts.bench.report import describe_environment, print_environment, write_json

    parser = bench_parser("copies", __doc__)
    parser.add_argument(
        "--images", type=at_least(1), default=IMAGENET_IMAGES, help="default: ImageNet's %(default)s, in about 6 GB"
    )
    parser.add_argument("--sizes", type=at_least(1), default=4, help="sets, each twice the one before (4)")
    options = parser.parse_args(argv)
    settings = Settings(options.images, options.sizes)

    console, environment = Console(), describe_environment(torch.device("cpu"))
    print_environment(environment, console)
    results, written = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for halvings in reversed(range(settings.sizes)):
            images = max(1, settings.images >> halvings)
            _write_files(Path(scratch, "data"), range(written, images))
            results.append(Result(images, *_measure(Path(scratch, "data"), Path(scratch, f"cache-{halvings}"))))
            written = images
        console.print(_table(results))  # before the files are removed, which can take minutes
        if options.json:
            write_json(options.json, environment, settings, results)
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


def _measure(root: Path, cache: Path) -> list[Search]:
    time.sleep(CLOCK_TICK_SECONDS)  # files that have only just changed are not cached
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        pool.submit(open_index, root, cache=cache, need=()).result()
        return [pool.submit(_search, root, cache).result() for _ in range(2)]


def _search(root: Path, cache: Path) -> Search:
    """Includes opening the cached index."""
    memory, start = peak_memory(), time.process_time()
    with Timeout(seconds=300).applied():
        index = open_index(root, cache=cache, need=())
        assert index.train
        assert index.val
        originals = originals_of(Contents(index.val, cache), Contents(index.train, cache))
    return Search(int((originals >= 0).sum()), time.process_time() - start, peak_memory() - memory)


def _table(results: list[Result]) -> Table:
    headings = ("images", "copies", "first, CPU time", "memory", "again, CPU time", "memory")
    table = Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for result in results:
        cells = [f"{result.images:,}", f"{result.first.copies:,}"]
        for search in (result.first, result.again):
            cells += [f"{search.cpu_seconds:.1f} s", f"{search.peak_bytes / 1e6:,.0f} MB"]
        table.add_row(*cells)
    return table

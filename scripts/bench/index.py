"""`halfstep bench index`: the time and memory that opening a cached index takes, at ImageNet's size and beyond."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from halfstep.data.indexing.scanner import CLOCK_TICK_SECONDS
from halfstep.data.readers import open_index
from halfstep.scripts.options import at_least, bench_parser

IMAGENET_IMAGES, IMAGENET_CLASSES = 1_281_167, 1000


@dataclass(frozen=True)
class Settings:
    entries: int
    factor: int
    repeats: int


@dataclass(frozen=True)
class Result:
    entries: int
    build_seconds: float
    build_bytes: int
    open_seconds: list[float]
    open_bytes: int
    cache_bytes: int


def main(argv: list[str]) -> int:
    # Imported here, so that the measured processes start without torch.
    import torch

    from halfstep.scripts.bench.report import describe_environment, print_environment, write_json

    parser = bench_parser("index", __doc__)
    parser.add_argument("--entries", type=at_least(1), default=IMAGENET_IMAGES, help="default: ImageNet's %(default)s")
    parser.add_argument("--factor", type=at_least(1), default=10, help="the second set is this many times larger (10)")
    parser.add_argument("--repeats", type=at_least(1), default=5, help="opens of each, in fresh processes (5)")
    options = parser.parse_args(argv)
    settings = Settings(options.entries, options.factor, options.repeats)

    console, environment = Console(), describe_environment(torch.device("cpu"))
    print_environment(environment, console)
    results = [measure(entries, settings.repeats) for entries in (settings.entries, settings.entries * settings.factor)]
    console.print(_table(results))
    if options.json:
        write_json(options.json, environment, settings, results)
    return 0


def measure(entries: int, repeats: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        root, cache = Path(scratch, "data"), Path(scratch, "cache")
        _write_dataset(root, entries)
        time.sleep(CLOCK_TICK_SECONDS)  # files that have only just changed are not cached
        # A fork server's children start small. Spawned ones would inherit this process's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
            build, *opens = (pool.submit(_open, root, cache).result() for _ in range(1 + repeats))
        cache_bytes = sum(file.stat().st_size for file in cache.rglob("*.npz"))
    return Result(entries, *build, sorted(seconds for seconds, _ in opens), max(peak for _, peak in opens), cache_bytes)


def _write_dataset(root: Path, entries: int) -> None:
    """Writes an ImageNet-style list file and 1,000 real class folders, so that the staleness check costs the same.

    Each folder holds only its first image. No layout reads image files to open a cached index.
    """
    classes = min(IMAGENET_CLASSES, entries)
    root.mkdir()
    with (root / "train_list.txt").open("w") as listed:
        for label in range(classes):
            synset = f"n{label:08d}"
            (root / "train" / synset).mkdir(parents=True)
            numbers = range(label, entries, classes)
            (root / "train" / synset / f"{synset}_00000.JPEG").touch()
            listed.writelines(f"train/{synset}/{synset}_{number:05d}.JPEG {label}\n" for number in range(len(numbers)))


def _open(root: Path, cache: Path) -> tuple[float, int]:
    """Seconds, and the rise in this process's peak memory."""
    before, start = peak_memory(), time.perf_counter()
    open_index(root, cache=cache, need=("train",))
    return time.perf_counter() - start, peak_memory() - before


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _table(results: list[Result]) -> Table:
    headings = ("entries", "open, median (range)", "memory", "cache file", "first build", "its memory")
    table = Table(*(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for result in results:
        seconds = result.open_seconds
        table.add_row(
            f"{result.entries:,}",
            f"{seconds[len(seconds) // 2]:.2f} s ({seconds[0]:.2f}–{seconds[-1]:.2f})",
            f"{result.open_bytes / 1e6:,.0f} MB",
            f"{result.cache_bytes / 1e6:,.0f} MB",
            f"{result.build_seconds:.1f} s",
            f"{result.build_bytes / 1e6:,.0f} MB",
        )
    return table

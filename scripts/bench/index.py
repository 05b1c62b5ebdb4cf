"""`halfstep bench index`: the time and memory that opening a cached index takes, at ImageNet's size and beyond."""

import tempfile
import time
from pathlib import Path

import torch
from rich.table import Table

from halfstep.data.indexing.scanner import CLOCK_TICK_SECONDS
from halfstep.scripts.bench.harness import Report, Result, bench_parser, table_of
from halfstep.scripts.bench.index_worker import in_new_process, time_opening
from halfstep.scripts.options import at_least

IMAGENET_IMAGES, IMAGENET_CLASSES = 1_281_167, 1000


def main(argv: list[str]) -> int:
    parser = bench_parser("index", __doc__)
    parser.add_argument("--entries", type=at_least(1), default=IMAGENET_IMAGES, help="default: ImageNet's %(default)s")
    parser.add_argument("--factor", type=at_least(1), default=10, help="the second set is this many times larger (10)")
    parser.add_argument("--repeats", type=at_least(1), default=5, help="opens of each, in fresh processes (5)")
    options = parser.parse_args(argv)
    report = Report(options, torch.device("cpu"))
    with report.measuring():
        for entries in (options.entries, options.entries * options.factor):
            report.add(_measure(entries, options.repeats))
    report.console.print(_table(report.results))
    return 0


def _measure(entries: int, repeats: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        root, cache = Path(scratch, "data"), Path(scratch, "cache")
        _write_dataset(root, entries)
        time.sleep(CLOCK_TICK_SECONDS)  # files that have only just changed are not cached
        build_seconds, build_bytes = in_new_process(time_opening, root, cache)
        opens = [in_new_process(time_opening, root, cache) for _ in range(repeats)]
        return {
            "entries": entries,
            "build_seconds": build_seconds,
            "build_bytes": build_bytes,
            "open_seconds": sorted(seconds for seconds, _ in opens),
            "open_bytes": max(peak for _, peak in opens),
            "cache_bytes": sum(file.stat().st_size for file in cache.rglob("*.npz")),
        }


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


def _table(results: list[Result]) -> Table:
    headings = ("entries", "open, median (range)", "memory", "cache file", "first build", "its memory")
    table = table_of(*headings, collapse_padding=True)
    for result in results:
        seconds = result["open_seconds"]
        table.add_row(
            f"{result['entries']:,}",
            f"{seconds[len(seconds) // 2]:.2f} s ({seconds[0]:.2f}–{seconds[-1]:.2f})",
            f"{result['open_bytes'] / 1e6:,.0f} MB",
            f"{result['cache_bytes'] / 1e6:,.0f} MB",
            f"{result['build_seconds']:.1f} s",
            f"{result['build_bytes'] / 1e6:,.0f} MB",
        )
    return table

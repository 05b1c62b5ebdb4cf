"""`halfstep check-data ROOT`: decodes every image, and reports the layout, the classes and each bad file."""

import argparse
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from halfstep.data.batches import describe_fault
from halfstep.data.cores import usable_cores
from halfstep.data.decode import BadImage, decode
from halfstep.data.errors import DataError
from halfstep.data.index import Index, Split
from halfstep.data.layouts import open_index
from halfstep.data.progress import progress_bar
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.text import printable
from halfstep.scripts.options import at_least

_CHUNK = 128
_split: Split  # set once in each worker process


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="halfstep check-data",
        description="Decodes every image of a dataset. Exits with 3 if any is damaged.",
    )
    parser.add_argument("root", type=Path, help="the dataset, in any layout that data.root takes")
    parser.add_argument(
        "--workers", type=at_least(1), default=usable_cores(), help="processes (default: one for each core)"
    )
    options = parser.parse_args(argv)

    index = open_index(options.root.expanduser(), cache=cache_folder(), need=())
    splits = {name: split for name, split in (("train", index.train), ("val", index.val)) if split}
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(f"layout: {index.layout}")
    console.print(_class_table(index, splits))
    bad = 0
    for name, split in splits.items():
        for fault in _faults(name, split, options.workers):
            console.print(f"bad: {printable(fault)}")
            bad += 1
    console.print(f"{sum(map(len, splits.values())):,} images in {len(index.classes):,} classes, {bad:,} bad")
    return 3 if bad else 0


def _class_table(index: Index, splits: dict[str, Split]) -> Table:
    table = Table("class", box=None, pad_edge=False)
    for name in splits:
        table.add_column(name, justify="right")
    counts = [np.bincount(split.labels, minlength=len(index.classes)) for split in splits.values()]
    for name, *row in zip(index.classes, *counts, strict=True):
        table.add_row(Text(printable(name)), *(f"{count:,}" for count in row))
    table.add_row("all", *(f"{len(split):,}" for split in splits.values()), style="bold")
    return table


def _faults(name: str, split: Split, workers: int) -> Iterator[str]:
    starts = range(0, len(split), _CHUNK)
    pool = ProcessPoolExecutor(workers, initializer=_adopt, initargs=(split,))
    try:
        chunks = pool.map(_check_chunk, starts)
        with progress_bar() as progress:
            for faults in progress.track(chunks, len(starts), description=name):
                yield from faults
    except BrokenExecutor as error:
        raise DataError("a worker was killed, perhaps for memory. Run it again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(split: Split) -> None:
    global _split
    _split = split


def _check_chunk(start: int) -> list[str]:
    faults = []
    for sample in range(start, min(start + _CHUNK, len(_split))):
        try:
            decode(_split.read(sample))
        except (BadImage, OSError) as error:
            faults.append(describe_fault(_split, sample, error))
    return faults

"""Prints a dataset's layout and classes, and decodes its images in worker processes."""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from halfstep.data.batches import describe_fault
from halfstep.data.errors import DataError
from halfstep.data.images.decode import BadImage, decode
from halfstep.data.images.deep import ValueRange
from halfstep.data.images.value_range import OPTION, check_pack, describe_range, find_range
from halfstep.data.index import Index, Split
from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.progress import progress_bar
from halfstep.data.readers import check_trainable, open_index
from halfstep.data.readers.settings import Reading
from halfstep.data.waiting import Timeout, watched
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.text import printable

_CHUNK = 128
_EXAMPLES = 3  # of each split, from different classes
_FLAT_LEVELS, _OUTLIERS = 16, 0.005  # 12 bits that are read as 16 give so many levels; the share left out at each end
_Finding = tuple[str, str]  # "bad", "flat" or "copied", with the file and why
_split: Split  # set once in each worker process, like these two
_value_range: ValueRange | None
_timeout: Timeout


def run_check(options: argparse.Namespace) -> int:
    index = open_index(options.root, Reading.of(vars(options)), cache=cache_folder(), need=())
    splits = {name: split for name, split in (("train", index.train), ("val", index.val)) if split}
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(printable(f"layout: {index.layout}"))
    console.print(_examples(index, splits))
    console.print()
    console.print(_class_table(index, splits))
    check_trainable(index, options.root)
    if not index.val:
        console.print("It has no validation split, so a run needs data.holdout=0.1 or data.val_split.")
    counts = Counter[str]()

    def report(findings: Iterable[_Finding]) -> None:
        for kind, finding in findings:
            console.print(printable(f"{kind}: {finding}"))
            counts[kind] += 1

    value_range = options.value_range
    try:
        if index.train:
            check_pack(index.train, index.val, value_range, cache_folder())
        value_range = value_range or find_range(index.train, index.val, cache_folder(), how=OPTION)
    except DataError as error:  # a run would stop here, and the flat images below show why
        report([("bad", str(error).replace("\n", " "))])
    if value_range:
        console.print(f"values: {describe_range(value_range)}")
    for name, split in splits.items():
        report(_findings(name, split, options.workers, value_range, options.timeout))
    if index.train and index.val:
        report(_copies(index.train, index.val))
        if counts["copied"] == len(index.val):
            report([("bad", "every validation image is a copy of a training image, so a run would have none to score")])
    found = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("copied", "flat", "bad") if counts[kind] or kind == "bad")
    console.print(f"{sum(map(len, splits.values())):,} images in {len(index.classes):,} classes, {found}")
    return 3 if counts["bad"] else 0


def _examples(index: Index, splits: dict[str, Split]) -> Table:
    table = Table(Column("file", overflow="fold"), Column("class", overflow="fold"), "split", box=None, pad_edge=False)
    for name, split in splits.items():
        firsts = np.unique(split.labels, return_index=True)[1]
        for sample in firsts[:: max(1, len(firsts) // _EXAMPLES)][:_EXAMPLES].tolist():
            table.add_row(
                Text(printable(split.names[sample])), Text(printable(index.classes[split.labels[sample]])), name
            )
    return table


def _class_table(index: Index, splits: dict[str, Split]) -> Table:
    table = Table("class", box=None, pad_edge=False)
    for name in splits:
        table.add_column(name, justify="right")
    counts = [np.bincount(split.labels, minlength=len(index.classes)) for split in splits.values()]
    for name, *row in zip(index.classes, *counts, strict=True):
        table.add_row(Text(printable(name)), *(f"{count:,}" for count in row))
    table.add_row("all", *(f"{len(split):,}" for split in splits.values()), style="bold")
    return table


def _copies(train: Split, val: Split) -> Iterator[_Finding]:
    originals = originals_of(Contents(val, cache_folder()), Contents(train, cache_folder()))
    for sample in np.flatnonzero(originals >= 0).tolist():
        yield "copied", f"{val.name(sample)}: it has the bytes of the training image {train.name(originals[sample])}"


def _findings(
    name: str, split: Split, workers: int, value_range: ValueRange | None, timeout: Timeout
) -> Iterator[_Finding]:
    starts = range(0, len(split), _CHUNK)
    pool = ProcessPoolExecutor(workers, initializer=_adopt, initargs=(split, value_range, timeout))
    try:
        chunks = pool.map(_check_chunk, starts)
        with progress_bar() as progress:
            for findings in progress.track(chunks, len(starts), description=name):
                yield from findings
    except BrokenExecutor as error:
        raise DataError("a worker was killed, perhaps for memory. Run it again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(split: Split, value_range: ValueRange | None, timeout: Timeout) -> None:
    global _split, _value_range, _timeout
    _split, _value_range, _timeout = split, value_range, timeout


def _check_chunk(start: int) -> list[_Finding]:
    with _timeout.applied():
        return _check_images(range(start, min(start + _CHUNK, len(_split))))


@watched
def _check_images(samples: range) -> list[_Finding]:
    findings = list[_Finding]()
    for sample in samples:
        try:
            pixels = decode(_split.read(sample), value_range=_value_range)
        except (BadImage, OSError) as error:
            findings.append(("bad", describe_fault(_split, sample, error)))
            continue
        if levels := _few_levels(pixels):
            findings.append(("flat", f"{_split.name(sample)}: it decodes to almost one value, {levels} of 255"))
    return findings


def _few_levels(pixels: np.ndarray) -> str | None:
    """The levels that nearly all the pixels have, if those are few in each channel."""
    shares = np.reshape(Image.fromarray(pixels).histogram(), (3, 256)).cumsum(1) / pixels[..., 0].size
    low, high = (shares > _OUTLIERS).argmax(1), (shares >= 1 - _OUTLIERS).argmax(1)
    return f"{low.min()} to {high.max()}" if (high - low).max() < _FLAT_LEVELS else None

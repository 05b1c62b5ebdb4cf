"""`halfstep bench loader --resize-to`: what a pack of several sizes and the device's resize each spare a worker."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from rich.table import Table
from rich.text import Text

from halfstep.data.batches import TrainImages
from halfstep.data.crop_buffer import capacity
from halfstep.data.images.decode import BadImage
from halfstep.data.index import Index, Split
from halfstep.data.pack.pack import pack
from halfstep.data.pack.shrink import shrink
from halfstep.data.readers import open_index
from halfstep.data.sampler import TrainSampler
from halfstep.scripts.bench.harness import Result, table_of
from halfstep.scripts.bench.timing import Step, Timing, Untimed, time_interleaved

METHOD = (
    "A worker's time from shards in the page cache to a batch in its slot, on one core. Plain shards hold ordinary "
    "JPEGs, without the restart markers that let a crop be decoded alone. The device's own time is not counted."
)


def measure(index: Index, options: argparse.Namespace) -> Iterator[Result]:
    """For each crop size, the first route is the one that the others are compared with."""
    assert index.train
    largest = max(options.pack_sides)
    with tempfile.TemporaryDirectory() as scratch:
        plain = _packed(_shrunk_plainly(index.train, Path(scratch, "files"), largest), Path(scratch, "plain"), None)
        several = _packed(index, Path(scratch, "several"), options.pack_sides)
        routes = {}
        for size in options.resize_to:
            side = several.smaller_side_for(size) or largest
            routes[size] = {
                f"{size} px from plain shards at {largest}, host resize": TrainImages(plain, size),
                f"{size} px from the pack's {side}, host resize": TrainImages(several, size),
                f"{size} px from the pack's {side}, device resize": TrainImages(several, size, resize_on="device"),
            }
        contenders = {
            route: partial(_worker, source, options.batch_size)
            for sources in routes.values()
            for route, source in sources.items()
        }
        timings = time_interleaved(contenders, torch.device("cpu"), "eager", rounds=options.rounds, turn_seconds=0)
    images = len(index.train) // options.batch_size * options.batch_size
    for sources in routes.values():
        baseline = timings[next(iter(sources))]
        yield from (_result(route, timings[route], baseline, images) for route in sources)


def _shrunk_plainly(files: Split, folder: Path, side: int) -> Index:
    for sample, label in enumerate(files.labels):
        path = folder / f"class{label}" / f"{sample}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded = files.read(sample)
        with suppress(BadImage):  # a pack keeps it as it is too
            encoded = shrink(encoded, side, tiled=False)
        path.write_bytes(encoded)
    return open_index(folder, cache=folder.with_name("cache"), need=())


def _packed(index: Index, folder: Path, sides: list[int] | None) -> Split:
    pack(index, folder, max_short_side=sides)
    split = open_index(folder, cache=folder.with_name("cache"), need=()).train
    assert split
    return split


def _worker(source: TrainImages, batch_size: int) -> Step:
    sampler = TrainSampler(len(source), batch_size, seed=0)
    requests, slot = sampler.requests(range(2**62)), torch.empty(capacity(batch_size, source.size), dtype=torch.uint8)
    return lambda: [source.load(next(requests), slot).batch.pixels.shape for _ in range(sampler.steps_per_epoch)]


def _result(route: str, timing: Timing | Untimed, baseline: Timing | Untimed, images: int) -> Result:
    if isinstance(timing, Untimed):
        return {"route": route, "untimed": timing.reason}
    return {
        "route": route,
        "images_per_second": images / timing.median,
        "spread": timing.spread,
        "against_plain_shards": baseline.median / timing.median if isinstance(baseline, Timing) else None,
        "untimed": None,
    }


def table(results: list[Result]) -> Table:
    rows = table_of("route", "images/s", "spread", "against\nplain shards")
    for result in results:
        if result["untimed"]:
            rows.add_row(result["route"], Text(result["untimed"]))
        else:
            ratio = f"{result['against_plain_shards']:.2f}×" if result["against_plain_shards"] else ""
            rows.add_row(result["route"], f"{result['images_per_second']:,.0f}", f"{result['spread']:.0%}", ratio)
    return rows

"""`halfstep bench loader ROOT`: training images a second on one core, by source and augmentation."""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from rich.table import Table
from rich.text import Text

from halfstep.data.augment.crops import MEAN, STD
from halfstep.data.augment.policies import Policy
from halfstep.data.batches import TrainImages
from halfstep.data.index import Split
from halfstep.data.loader import load_batches
from halfstep.data.readers import open_index
from halfstep.data.sampler import TrainSampler
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.bench import loader_resizing
from halfstep.scripts.bench.harness import Report, Result, bench_parser, table_of
from halfstep.scripts.bench.timing import Contender, Step, Timing, Unavailable, Untimed, time_interleaved
from halfstep.scripts.options import at_least, several
from halfstep.scripts.pack import main as pack

STOCK = "torchvision's ImageFolder"
REPEATS = 4
POLICIES = {
    "trivial": Policy("trivial"),
    "rand": Policy("rand"),
    "rand-m7-mstd0.5-inc1": Policy("rand-m7-mstd0.5-inc1"),
    "erasing 0.1": Policy(erasing=0.1),
}
METHOD = (
    "From files in the page cache to batches of random {size} px crops, on one core. torchvision also normalises, "
    "which the others leave to the device."
)
_CPU = torch.device("cpu")


def main(argv: list[str]) -> int:
    parser = bench_parser("loader", __doc__, rounds=15)
    parser.add_argument("root", help="a folder of class folders. A few hundred photos are enough")
    parser.add_argument("--image-size", type=at_least(8), default=224)
    parser.add_argument("--batch-size", type=at_least(1), default=40)  # like real ones, it splits no image's repeats
    parser.add_argument("--max-short-side", type=at_least(8), default=384, help="of the shrunk shards")
    parser.add_argument("--raw-short-side", type=at_least(8), default=256, help="of the raw shards")
    parser.add_argument(
        "--resize-to",
        type=several(at_least(8)),
        metavar="PX[,PX]",
        help="instead, compare resizing on the host and on the device at these crop sizes, such as 88,176",
    )
    parser.add_argument(
        "--pack-sides",
        type=several(at_least(8)),
        default="160,256",
        metavar="PX[,PX]",
        help="of the pack for --resize-to (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as cache:
        index = open_index(Path(options.root), cache=Path(cache), need=())
    files = index.train
    if files is None or len(files) < options.batch_size or files.path(0).suffix == ".tar":
        raise UserError(f"{options.root} must hold class folders with at least {options.batch_size} images.")
    with _one_core():
        report = Report(options, _CPU)
        with report.measuring():
            for result in loader_resizing.measure(index, options) if options.resize_to else _measure(files, options):
                report.add(result)
    if options.resize_to:
        table, method = loader_resizing.table(report.results), loader_resizing.METHOD
    else:
        table, method = _table(report.results), METHOD.format(size=options.image_size)
    report.console.print(table)
    report.console.print(
        f"{method} Medians of {options.rounds} interleaved passes; the spread is the interquartile range."
    )
    return 0


def _measure(files: Split, options: argparse.Namespace) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")

        def packed(name: str, *flags: str) -> Split:
            with contextlib.redirect_stdout(io.StringIO()):
                pack([options.root, os.path.join(scratch, name), *flags])
            split = open_index(Path(scratch, name), cache=cache, need=()).train
            assert split is not None
            return split

        shrunk = packed("shrunk", f"--max-short-side={options.max_short_side}")
        raw = packed("raw", f"--max-short-side={options.raw_short_side}", "--raw")
        on_shrunk = f"halfstep, shards at {options.max_short_side} px"
        on_raw = f"halfstep, raw shards at {options.raw_short_side} px"
        routes: dict[str, Contender] = {
            STOCK: partial(_torchvision, files, options),
            "DALI on the CPU": partial(_dali, files, options),
            "halfstep, original files": partial(_halfstep, files, options),
        }
        for route, split in ((on_shrunk, shrunk), (on_raw, raw)):
            routes[route] = partial(_halfstep, split, options)
            routes[f"{route}, {REPEATS} repeats"] = partial(_halfstep, split, options, repeats=REPEATS)
            for name, policy in POLICIES.items():
                routes[f"{route}, {name}"] = partial(_halfstep, split, options, policy=policy)
        timings = time_interleaved(routes, _CPU, "eager", rounds=options.rounds, turn_seconds=0)
    images = len(files) // options.batch_size * options.batch_size

    speeds = {route: images / timing.median for route, timing in timings.items() if isinstance(timing, Timing)}

    def ratio(route: str, baseline: str) -> float | None:
        return speeds[route] / speeds[baseline] if route in speeds and baseline in speeds else None

    for route, timing in timings.items():
        yield {
            "route": route,
            "images_per_second": speeds.get(route),
            "spread": timing.spread if isinstance(timing, Timing) else None,
            "against_torchvision": ratio(route, STOCK),
            "untimed": timing.reason if isinstance(timing, Untimed) else None,
            "against_shards": ratio(route, on_shrunk),
        }


def _halfstep(split: Split, options: argparse.Namespace, *, policy: Policy | None = None, repeats: int = 1) -> Step:
    source = TrainImages(split, options.image_size, policy=policy or Policy())
    sampler = TrainSampler(len(split), options.batch_size, seed=0, repeats=repeats, group_repeats=True)
    batches = load_batches(source, sampler.requests(range(2**62)), options.batch_size)
    return lambda: [next(batches).batch.pixels.shape for _ in range(sampler.steps_per_epoch)]


def _torchvision(split: Split, options: argparse.Namespace) -> Step:
    from torchvision import datasets, transforms

    crop, flip = transforms.RandomResizedCrop(options.image_size), transforms.RandomHorizontalFlip()
    transform = transforms.Compose([crop, flip, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    images = datasets.ImageFolder(split.path(0).parents[1], transform)
    if len(images) != len(split):
        raise Unavailable("it finds other images in these folders")
    loader = torch.utils.data.DataLoader(images, options.batch_size, shuffle=True, drop_last=True)
    return lambda: [pixels.shape for pixels, _ in loader]


def _dali(split: Split, options: argparse.Namespace) -> Step:
    try:
        from nvidia.dali import Pipeline, fn, types
    except ImportError as error:
        raise Unavailable("not installed") from error

    # With no prefetching, so that it does no work during the others' turns.
    in_step = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    pipeline = Pipeline(options.batch_size, num_threads=1, device_id=None, seed=0, **in_step)
    with pipeline:
        paths = [str(split.path(sample)) for sample in range(len(split))]
        encoded, labels = fn.readers.file(files=paths, labels=split.labels.tolist(), shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
        size = [options.image_size] * 2
        images = fn.resize(crops, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()), labels)
    pipeline.build()
    return lambda: [len(pipeline.run()[0]) for _ in range(len(split) // options.batch_size)]


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            cores = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, {max(cores)})
        yield


def _table(results: list[Result]) -> Table:
    table = table_of("route", "images/s", "spread", "against\ntorchvision", "against\nshards", collapse_padding=True)
    for result in results:
        if result["untimed"]:
            table.add_row(result["route"], Text(result["untimed"]))
        else:
            ratios = (f"{result[key]:.2f}×" if result[key] else "" for key in ("against_torchvision", "against_shards"))
            table.add_row(result["route"], f"{result['images_per_second']:,.0f}", f"{result['spread']:.0%}", *ratios)
    return table

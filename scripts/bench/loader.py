"""`halfstep bench loader ROOT`: training images a second on one core, by source and augmentation."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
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
from halfstep.scripts.bench.harness import describe_environment, print_environment, write_json
from halfstep.scripts.bench.timing import Contender, Step, Timing, Unavailable, Untimed, time_interleaved
from halfstep.scripts.options import at_least, bench_parser
from halfstep.scripts.pack import main as pack

STOCK = "torchvision's ImageFolder"
REPEATS = 4
POLICIES = {
    "trivial": Policy("trivial"),
    "rand": Policy("rand"),
    "rand-m7-mstd0.5-inc1": Policy("rand-m7-mstd0.5-inc1"),
    "erasing 0.1": Policy(erasing=0.1),
}
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Settings:
    root: str
    image_size: int
    batch_size: int
    max_short_side: int
    rounds: int
    raw_short_side: int = 256


@dataclass(frozen=True)
class Result:
    route: str
    images_per_second: float | None = None
    spread: float | None = None
    against_torchvision: float | None = None
    untimed: str | None = None
    against_shards: float | None = None  # the shrunk JPEG shards, with no policy and no repeats


def main(argv: list[str]) -> int:
    parser = bench_parser("loader", __doc__)
    parser.add_argument("root", help="a folder of class folders. A few hundred photos are enough")
    parser.add_argument("--image-size", type=at_least(8), default=224)
    parser.add_argument("--batch-size", type=at_least(1), default=40)  # like real ones, it splits no image's repeats
    parser.add_argument("--max-short-side", type=at_least(8), default=384, help="of the shrunk shards")
    parser.add_argument("--raw-short-side", type=at_least(8), default=256, help="of the raw shards")
    parser.add_argument("--rounds", type=at_least(2), default=15)
    options = vars(parser.parse_args(argv))
    json_path, settings = options.pop("json"), Settings(**options)
    with _one_core():
        environment, results = describe_environment(_CPU), measure(settings)
    console = Console()
    print_environment(environment, console)
    console.print(_table(results))
    console.print(
        f"From files in the page cache to batches of random {settings.image_size} px crops, on one core. Medians of "
        f"{settings.rounds} interleaved passes; the spread is the interquartile range. torchvision also normalises, "
        "which the others leave to the device."
    )
    if json_path:
        write_json(json_path, environment, settings, results)
    return 0


def measure(settings: Settings) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        files = open_index(Path(settings.root), cache=cache, need=()).train
        if files is None or len(files) < settings.batch_size or files.path(0).suffix == ".tar":
            raise UserError(f"{settings.root} must hold class folders with at least {settings.batch_size} images.")

        def packed(name: str, *options: str) -> Split:
            with contextlib.redirect_stdout(io.StringIO()):
                pack([settings.root, os.path.join(scratch, name), *options])
            split = open_index(Path(scratch, name), cache=cache, need=()).train
            assert split is not None
            return split

        shrunk = packed("shrunk", f"--max-short-side={settings.max_short_side}")
        raw = packed("raw", f"--max-short-side={settings.raw_short_side}", "--raw")
        on_shrunk = f"halfstep, shards at {settings.max_short_side} px"
        on_raw = f"halfstep, raw shards at {settings.raw_short_side} px"
        routes: dict[str, Contender] = {
            STOCK: partial(_torchvision, files, settings),
            "DALI on the CPU": partial(_dali, files, settings),
            "halfstep, original files": partial(_halfstep, files, settings),
        }
        for route, split in ((on_shrunk, shrunk), (on_raw, raw)):
            routes[route] = partial(_halfstep, split, settings)
            routes[f"{route}, {REPEATS} repeats"] = partial(_halfstep, split, settings, repeats=REPEATS)
            for name, policy in POLICIES.items():
                routes[f"{route}, {name}"] = partial(_halfstep, split, settings, policy=policy)
        timings = time_interleaved(routes, _CPU, "eager", rounds=settings.rounds, turn_seconds=0)
    images = len(files) // settings.batch_size * settings.batch_size

    def against(baseline: str, timing: Timing) -> float | None:
        return theirs.median / timing.median if isinstance(theirs := timings[baseline], Timing) else None

    return [
        Result(route, untimed=timing.reason)
        if isinstance(timing, Untimed)
        else Result(
            route,
            images / timing.median,
            timing.spread,
            against(STOCK, timing),
            against_shards=against(on_shrunk, timing),
        )
        for route, timing in timings.items()
    ]


def _halfstep(split: Split, settings: Settings, *, policy: Policy | None = None, repeats: int = 1) -> Step:
    source = TrainImages(split, settings.image_size, policy=policy or Policy())
    sampler = TrainSampler(len(split), settings.batch_size, seed=0, repeats=repeats, group_repeats=True)
    batches = load_batches(source, sampler.requests(range(2**62)), settings.batch_size)
    return lambda: [next(batches).batch.pixels.shape for _ in range(sampler.steps_per_epoch)]


def _torchvision(split: Split, settings: Settings) -> Step:
    from torchvision import datasets, transforms

    crop, flip = transforms.RandomResizedCrop(settings.image_size), transforms.RandomHorizontalFlip()
    transform = transforms.Compose([crop, flip, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    images = datasets.ImageFolder(split.path(0).parents[1], transform)
    if len(images) != len(split):
        raise Unavailable("it finds other images in these folders")
    loader = torch.utils.data.DataLoader(images, settings.batch_size, shuffle=True, drop_last=True)
    return lambda: [pixels.shape for pixels, _ in loader]


def _dali(split: Split, settings: Settings) -> Step:
    try:
        from nvidia.dali import Pipeline, fn, types
    except ImportError as error:
        raise Unavailable("not installed") from error

    # With no prefetching, so that it does no work during the others' turns.
    in_step = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    pipeline = Pipeline(settings.batch_size, num_threads=1, device_id=None, seed=0, **in_step)
    with pipeline:
        paths = [str(split.path(sample)) for sample in range(len(split))]
        encoded, labels = fn.readers.file(files=paths, labels=split.labels.tolist(), shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
        size = [settings.image_size] * 2
        images = fn.resize(crops, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()), labels)
    pipeline.build()
    return lambda: [len(pipeline.run()[0]) for _ in range(len(split) // settings.batch_size)]


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            restore.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
            os.sched_setaffinity(0, {max(cores)})
        yield


def _table(results: list[Result]) -> Table:
    table = Table("route", "images/s", "spread", "against\ntorchvision", "against\nshards", box=None, pad_edge=False)
    for result in results:
        if result.untimed:
            table.add_row(result.route, Text(result.untimed))
        else:
            ratios = (f"{ratio:.2f}×" if ratio else "" for ratio in (result.against_torchvision, result.against_shards))
            table.add_row(result.route, f"{result.images_per_second:,.0f}", f"{result.spread:.0%}", *ratios)
    return table

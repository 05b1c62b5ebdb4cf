"""`halfstep bench recipe`: times a few steps at each of a recipe's sizes, and projects the whole run from them."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rich.console import Console

from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.engine.config import SyntheticConfig
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.overrides import as_override, with_files_read
from halfstep.engine.evaluation.settings import given_keys
from halfstep.engine.job import Job, explained_failures
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.scripts.bench.harness import Report, bench_parser, table_of
from halfstep.scripts.bench.projection import Projection, Scale, project
from halfstep.scripts.bench.workload import BATCH_SIZES, LOSS_SCALE, batch_size_within
from halfstep.scripts.options import at_least

IMAGENET = Scale(SyntheticConfig.train_images, 50_000, SyntheticConfig.num_classes)
H100_TARGET_MINUTES = {"sprint": 25}  # for ImageNet
STAND_IN = {"train": 512, "val": 64}  # images. As raw shards they overflow a CPU's caches


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    asked = [each if "=" in each else f"recipe={each}" for each in with_files_read(options.overrides)]
    given = given_keys(asked)
    # A low loss scale, since a step that overflows skips its update and so is shorter.
    defaults = {"recipe": "sprint", "device": options.device, "precision.initial_scale": LOSS_SCALE}
    overrides = [f"{key}={value}" for key, value in defaults.items() if key not in given] + asked
    has_data = bool(given & {"data", "data.root"})
    with tempfile.TemporaryDirectory() as folder:
        stand_in = [] if has_data else ["data=folder", as_override("data.root", f"{folder}/shards")]
        world = join_world(load_config([*overrides, *stand_in]).device)
        overrides += _fitting_batch([*overrides, *stand_in], given, world)
        config = load_config([*overrides, *stand_in])
        report = Report(options, world.device, is_main=world.is_main)
        report.settings["overrides"] = overrides
        with world.left_cleanly(), explained_failures(Job(config, world)), report.measuring():
            if stand_in:
                _write_stand_in(Path(folder))
            scale = IMAGENET if options.imagenet or stand_in else None
            projection = project([*overrides, *stand_in], world, options.steps, scale)
    console = report.console
    console.print(f"\n{' '.join(overrides)}", markup=False, soft_wrap=True)
    source = projection.data if has_data else "generated images of ImageNet's size, in raw shards of 256 px"
    console.print(f"Data: {source}. Loader workers on each rank: {projection.workers}.\n", markup=False, soft_wrap=True)
    print_projection(projection, console)
    if projection.device == "cuda" and not projection.cuda_graph:
        console.print("The steps ran without a CUDA graph.")
    if config.recipe.name in H100_TARGET_MINUTES and projection.scale == IMAGENET:
        console.print(f"The target on one H100 is {H100_TARGET_MINUTES[config.recipe.name]} minutes.")
    report.add(dataclasses.asdict(projection))
    return 0


def print_projection(projection: Projection, console: Console) -> None:
    device = "card" if projection.device == "cuda" else "CPU"
    table = table_of("", f"{device} alone", "loader alone", "together", "bound by", "minutes")
    table.title = "Images/s measured, and minutes projected"
    for phase in projection.phases:
        rates = (f"{rate:,.0f}" for rate in (phase.device_ips, phase.loader_ips, phase.ips))
        bound = "loader" if phase.is_loader_bound else device
        table.add_row(f"{phase.name}, {phase.size} px", *rates, bound, f"{phase.minutes:,.1f}")
    console.print(table)
    scale, share = projection.scale, projection.loader_bound_share
    console.print(
        f"\nProjection, not a measured run: [bold]{projection.minutes:,.1f} minutes[/] for {scale.train_images:,} "
        f"training and {scale.val_images:,} validation images. The {'loader' if share > 0.5 else device} bounds it"
        + (f" (the loader for {share:.0%} of that time)." if 0 < share < 1 else "."),
        soft_wrap=True,
    )
    console.print(
        f"It counts each size's first step, but not checkpoints or start-up: {projection.setup_seconds:.0f} s "
        "here for choosing kernels and building the model. A dataset larger than memory may load more slowly."
    )


def _fitting_batch(overrides: list[str], given: set[str], world: DistributedContext) -> list[str]:
    """The recipes' batches are meant for a node of eight cards."""
    config = load_config(overrides)
    if given & {"train.batch_size", "train.accumulate"} and config.train.accumulate != "auto":
        return []
    if world.device.type != "cuda":
        batch = [] if "train.batch_size" in given else [f"train.batch_size={BATCH_SIZES['cpu'] * world.size}"]
        return [*batch, "train.accumulate=1"] if "train.accumulate" in given else batch
    free = min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
    share = config.train.batch_size // world.size
    fitting = batch_size_within(free, config.model.name, config.precision.name, config.data.image_size, most=share)
    parts = next(count for count in range(1, share + 1) if share % count == 0 and share // count <= fitting)
    return [f"train.accumulate={parts}"]


def _write_stand_in(folder: Path) -> None:
    """Blurred noise of 500×375, which as a JPEG has about a photo's bytes."""
    rng = np.random.default_rng(0)
    for split, count in STAND_IN.items():
        for number in range(count):
            path = folder / "files" / split / str(number % 2) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            noise = Image.fromarray(rng.integers(256, size=(94, 125, 3), dtype=np.uint8))
            noise.resize((500, 375), Image.Resampling.BILINEAR).save(path, quality=90)
    pack(open_index(folder / "files", cache=folder / "cache"), folder / "shards", max_short_side=256, raw=True)


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "recipe",
        "Times a few steps at each of a recipe's sizes with the real loader, and projects the whole run's time. "
        "Without data=, it loads generated raw shards and projects a run on ImageNet.",
        device="auto",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a run's settings, or a recipe's name (default: sprint)")
    add("--steps", type=at_least(1), default=8, metavar="N", help="the fewest to time a size (default: %(default)s)")
    add("--imagenet", action="store_true", help="project to ImageNet's images and classes, whatever data is loaded")
    return parser

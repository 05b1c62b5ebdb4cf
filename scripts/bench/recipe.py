"""`halfstep bench recipe`: times a few steps at each of a recipe's sizes, and projects the whole run from them."""

import argparse
import dataclasses
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console

from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.engine.config import SyntheticConfig
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.overrides import as_override, with_files_read
from halfstep.engine.evaluation.settings import given_keys
from halfstep.engine.job import Job, explained_failures
from halfstep.engine.loading.datasets import cache_folder
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.text import counted, in_binary_units
from halfstep.scripts.bench.harness import Report, bench_parser, table_of
from halfstep.scripts.bench.phases import Phase, Projection, Scale
from halfstep.scripts.bench.projection import process_seconds, project
from halfstep.scripts.bench.workload import BATCH_SIZES, LOSS_SCALE
from halfstep.scripts.options import at_least

IMAGENET = Scale(SyntheticConfig.train_images, 50_000, SyntheticConfig.num_classes)
H100_TARGET_MINUTES = {"sprint": 25}  # for ImageNet
STAND_IN = {"train": 512, "val": 64}  # images
STAND_IN_SIDES = (160, 256)  # of the pack that docs/reference/datasets.md recommends for ImageNet


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    asked = [each if "=" in each else f"recipe={each}" for each in with_files_read(options.overrides)]
    given = given_keys(asked)
    # A low loss scale, since a step that overflows skips its update and so is shorter.
    defaults = {"recipe": "sprint", "device": options.device, "precision.initial_scale": LOSS_SCALE}
    overrides = [f"{key}={value}" for key, value in defaults.items() if key not in given] + asked
    has_data = bool(given & {"data", "data.root"})
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:  # on a disk, which /tmp may not be
        stand_in = [] if has_data else ["data=folder", as_override("data.root", f"{folder}/shards")]
        world = join_world(load_config([*overrides, *stand_in]).device)
        overrides += _fitting_batch(given, world)
        config, launch_seconds = load_config([*overrides, *stand_in]), process_seconds()
        report = Report(options, world.device, is_main=world.is_main)
        report.settings["overrides"] = overrides
        with world.left_cleanly(), explained_failures(Job(config, world)), report.measuring():
            if stand_in:
                _write_stand_in(Path(folder))
            scale = IMAGENET if options.imagenet or stand_in else None
            projection = project(config, given, world, options.steps, scale, launch_seconds)
    console, sides = report.console, " and ".join(map(str, STAND_IN_SIDES))
    source = projection.data if has_data else f"generated photos in {cache_folder()}, packed at {sides} px"
    lines = [
        f"\n{' '.join(overrides)}",
        f"Data: {source}. Loader workers on each rank: {projection.training[0].workers}.",
        f"Validation is {projection.validation_cache}.",
    ]
    if config.train.accumulate == "auto":
        lines.append(f"The run would take train.accumulate={projection.accumulate}.")
    console.print("\n".join(lines) + "\n", markup=False, soft_wrap=True)
    print_projection(projection, console)
    if config.recipe.name in H100_TARGET_MINUTES and projection.scale == IMAGENET:
        console.print(f"The target on one H100 is {H100_TARGET_MINUTES[config.recipe.name]} minutes.")
    report.add(_as_json(projection))
    return 0


def print_projection(projection: Projection, console: Console) -> None:
    names = {"device": "card" if projection.device == "cuda" else "model", "cores": "cores", "disk": "disk"}
    table = table_of(
        "", f"{names['device']}\nalone", "loader\nalone", "together", "loader,\nuncached", "bound\nby", "minutes"
    )
    table.title = "Images/s measured, and minutes projected"
    for phase in projection.phases:
        rates = (phase.device_ips, phase.loader_ips, phase.ips, phase.disk and phase.disk.uncached_ips)
        cells = (f"{rate:,.0f}" if rate else "" for rate in rates)
        table.add_row(_label(phase), *cells, names[phase.bound], f"{phase.minutes:,.1f}")
    table.add_row("Start-up", *[""] * 5, f"{projection.startup_seconds / 60:,.1f}")
    saving = projection.saves * projection.save_seconds / 60
    table.add_row(counted(projection.saves, "checkpoint"), *[""] * 5, f"{saving:,.1f}")
    console.print(table)
    scale = projection.scale
    console.print(
        f"\nProjection, not a measured run: [bold]{projection.minutes:,.1f} minutes[/] for {scale.train_images:,} "
        f"training and {scale.val_images:,} validation images.",
        soft_wrap=True,
    )
    for line in _verdict(projection, names):
        console.print(line, markup=False, soft_wrap=True)


def _verdict(projection: Projection, names: dict[str, str]) -> Iterator[str]:
    if disks := [phase.disk for phase in projection.training if phase.disk]:
        stored, cached = map(in_binary_units, (disks[-1].stored_bytes, disks[-1].cached_bytes))
        yield f"The training images do not fit in memory: they take {stored}, and it has room for {cached}."
        if not disks[-1].uncached_ips:
            yield "They cannot be read uncached, so the disk is not counted, and the run may take much longer."
    for bound, name in names.items():
        phases = [phase for phase in projection.phases if phase.bound == bound]
        share = sum(phase.minutes for phase in phases) / projection.minutes
        if share >= 0.01:
            advice = _advice(max(phases, key=lambda phase: phase.minutes), projection)
            yield f"The {name} {'are' if bound == 'cores' else 'is'} the limit for {share:.0%} of that time. {advice}"


def _label(phase: Phase) -> str:
    return f"{phase.name}, {phase.size} px"


def _advice(phase: Phase, projection: Projection) -> str:
    """What would shorten `phase`."""
    if phase.bound == "device":
        if projection.device != "cuda":
            return "A GPU would help."
        graph = "" if projection.cuda_graph else ", and so may the CUDA graph, which these steps ran without"
        return f"A faster card or more cards would help{graph}."
    if phase.bound == "disk":
        return "More memory would help, or smaller JPEG shards from halfstep pack --max-short-side, or a faster disk."
    if phase not in projection.training:
        return "More of them would load the validation images sooner."
    needed = math.ceil(max(1, phase.workers) * phase.device_ips / phase.loader_ips)
    return f"At {phase.size} px a rank needs about {counted(needed, 'worker')}. {projection.loader_advice}"


def _as_json(projection: Projection) -> dict[str, object]:
    facts = {key: value for key, value in vars(projection).items() if key not in ("training", "validation")}
    phases = [dataclasses.asdict(each) | {"bound": each.bound, "minutes": each.minutes} for each in projection.phases]
    return {"minutes": projection.minutes, "phases": phases, **facts}


def _fitting_batch(given: set[str], world: DistributedContext) -> list[str]:
    """The recipes' batches are meant for a node of eight cards."""
    if given & {"train.batch_size", "train.accumulate"}:
        return []
    if world.device.type == "cuda":
        return ["train.accumulate=auto"]
    return [f"train.batch_size={BATCH_SIZES['cpu'] * world.size}"]


def _write_stand_in(folder: Path) -> None:
    """Blotches with grain, of 500×375. As JPEGs they have about a photo's bytes, both whole and shrunk."""
    rng = np.random.default_rng(0)
    for split, count in STAND_IN.items():
        for number in range(count):
            path = folder / "files" / split / str(number % 2) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            blotches = Image.fromarray(rng.integers(40, 216, size=(33, 44, 3), dtype=np.uint8))
            grain = rng.integers(-13, 14, size=(375, 500, 1))
            pixels = np.asarray(blotches.resize((500, 375), Image.Resampling.BILINEAR)) + grain
            Image.fromarray(pixels.astype(np.uint8)).save(path, quality=90)
    pack(open_index(folder / "files", cache=folder / "cache"), folder / "shards", max_short_side=STAND_IN_SIDES)


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "recipe",
        "Times a few steps at each of a recipe's sizes with the real loader, and projects the whole run's time. "
        "Without data=, it loads generated shards and projects a run on ImageNet.",
        device="auto",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a run's settings, or a recipe's name (default: sprint)")
    add("--steps", type=at_least(1), default=8, metavar="N", help="the fewest to time a size (default: %(default)s)")
    add("--imagenet", action="store_true", help="project to ImageNet's images and classes, whatever data is loaded")
    return parser

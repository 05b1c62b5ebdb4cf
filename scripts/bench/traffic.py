"""`halfstep bench traffic`: counts the bytes, launches and host reads of each path's step, with no GPU."""

import argparse
import importlib.util
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from rich.console import Console

from halfstep import ops
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.updater import make_updater
from halfstep.scripts.bench.harness import MODELS, Report, Result, bench_parser, print_table, table_of
from halfstep.scripts.bench.traffic_counter import CATEGORIES, LAYERS, count_step
from halfstep.scripts.bench.workload import Workload
from halfstep.scripts.options import at_least

PATHS = {"reference": "ops=reference", "unfolded": "ops.conv=reference", "fused": "ops.conv=fused"}
METHOD = (
    "Counted, not timed, from the torch ops and Triton launches of a real step on the meta device: each operand once "
    "per pass, with two passes each way for stock BatchNorm, two for a convolution's backward, and no caches. Partial "
    "sums count where they are written and where they are read. A pass of a torch op is one launch, though a library "
    "may make several of it. unfolded is ops.conv=reference, and fused is ops.conv=fused. A fused op is counted whole: "
    "a folded convolution includes its norm, and a fused norm its ReLU and adds."
)


def use_torchvision(train_step: Any, fuse: bool) -> None:
    """Puts torchvision's model in the step, on the same parameters in its own layout, and with three input channels."""
    import torchvision

    name = train_step.config.model.name
    if name not in torchvision.models.list_models():
        raise UserError(f"torchvision has no {name}.")
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    model.load_state_dict(train_step.model.state_dict(keep_vars=True), assign=True)
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    train_step.model = train_step.objective.model = ops.fuse(model) if fuse else model
    train_step.updater = make_updater(model, train_step.ops, train_step.config)
    constants = {"mean": train_step.normalize.mean, "std": train_step.normalize.std, "dtype": train_step.dtype}
    train_step.objective.normalize = lambda pixels, _mix: ops.normalize_images(pixels, **constants, channels=3)


def _print_result(result: Result, console: Console) -> None:
    workload, paths = result["workload"], result["paths"]
    table = table_of("", *(f"{heading}\n{path}" for heading in ("MB", "launches") for path in paths))

    def add_row(label: str, categories: Iterable[str], style: str | None = None) -> None:
        costs = [traffic.total(categories) for traffic in paths.values()]
        megabytes = [f"{cost.bytes / workload.batch_size / 1e6:,.1f}" for cost in costs]
        table.add_row(label, *megabytes, *(f"{cost.launches:,}" for cost in costs), style=style)

    for category in LAYERS:
        add_row(category, [category])
    add_row("these layers", LAYERS, "bold")
    table.add_section()
    for category in CATEGORIES[len(LAYERS) :]:
        add_row(category, [category])
    add_row("whole step", CATEGORIES, "bold")
    reads = ", ".join(f"{path} {traffic.host_reads}" for path, traffic in paths.items())
    print_table(f"{workload}: MB an image, and launches a step", table, [f"Host reads a step: {reads}"], console)


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if importlib.util.find_spec("triton") is None:
        raise UserError("counting the fused path needs Triton, which comes with torch's CUDA and ROCm builds.")
    report = Report(options, torch.device("meta"))
    report.settings["method"] = METHOD
    for model in options.models:
        workload = Workload(model, options.precision, options.batch_size, options.image_size)
        if options.torchvision:
            paths = {
                "fused": count_step(workload, PATHS["fused"]),
                "torchvision": count_step(workload, alter=partial(use_torchvision, fuse=False)),
                "ops.fuse": count_step(workload, alter=partial(use_torchvision, fuse=True)),
            }
        else:
            paths = {path: count_step(workload, override) for path, override in PATHS.items()}
        if options.crop_side:
            paths["resizing"] = count_step(workload, PATHS["fused"], crop_side=options.crop_side)
        result = {"workload": workload, "paths": paths}
        _print_result(result, report.console)
        report.add(result)
    report.console.print(f"\n{METHOD}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser("traffic", __doc__, models=MODELS, image_size=224, precision="fp16")
    parser.add_argument("--batch-size", type=at_least(2), default=256, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--crop-side", type=at_least(1), metavar="PX", help="add the fused step as it resizes crops of this side"
    )
    parser.add_argument(
        "--torchvision",
        action="store_true",
        help="compare our fused model with torchvision's, before and after ops.fuse",
    )
    return parser

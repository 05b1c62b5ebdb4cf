"""`halfstep bench conv`: what `ops.conv=auto` chooses on this GPU, with both timings of every layer shape."""

import argparse
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from halfstep.engine.job import choose_convs, tune_process
from halfstep.engine.runtime.distributed import join_world
from halfstep.scripts.bench.harness import describe_environment, print_environment, table_of, write_json
from halfstep.scripts.bench.workload import Workload, default_batch_size
from halfstep.scripts.options import at_least, bench_parser
from halfstep.scripts.processes import SKIPPED_EXIT_CODE

METHOD = (
    "Milliseconds for one layer with its norm, forward and backward, as a graph's replay. A block's conv1, conv3 and "
    "shortcut are chosen together, by their sum: a fused conv1 takes over the add and the ReLU of conv3's backward."
)


@dataclass(frozen=True)
class Result:
    workload: Workload
    summary: str
    shapes: list[dict[str, Any]]


def print_result(result: Result, console: Console) -> None:
    table = table_of("reference", "fused", "tiles", "layers fused")
    for row in result.shapes:
        times = [f"{row[key]:.3f}" if row[key] else "dropped" for key in ("reference_ms", "fused_ms")]
        table.add_row(row["shape"], *times, row["tiles"], f"{len(row['fused_layers'])} of {row['layers']}")
    console.print(Text(f"\n{result.workload}; {result.summary}", style="bold"), table)
    for row in result.shapes:
        for tiles, why in row["dropped"].items():
            console.print(Text(f"{row['shape']}, tiles {tiles}: {why}"))


def main(argv: list[str]) -> int:
    """Exits with 1 if a kernel was dropped."""
    args = _parser().parse_args(argv)
    world, console, results = join_world(args.device), Console(highlight=False), list[Result]()
    environment = describe_environment(world.device)
    print_environment(environment, console)
    for model in dict.fromkeys(args.models):
        batch_size = args.batch_size or default_batch_size(model, args.precision, args.image_size, world)
        workload = Workload(model, args.precision, batch_size, args.image_size)
        config = workload.config()
        tune_process(config, world.device)
        if not (plan := choose_convs(config, world, batch_size, [args.image_size])):
            console.print("ops.conv=auto times nothing here: that needs a GPU with Triton")
            return SKIPPED_EXIT_CODE
        results.append(Result(workload, plan.summary, plan.table))
        print_result(results[-1], console)
        if args.json:
            write_json(args.json, environment, {"method": METHOD}, results)
    console.print(f"\n{METHOD}")
    return int(any(row["dropped"] for result in results for row in result.shapes))


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser("conv", __doc__, "--models", "--image-size", "--device")
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="fp16", help="default: %(default)s")
    parser.add_argument("--batch-size", type=at_least(2), metavar="N", help="default: that of bench step")
    return parser

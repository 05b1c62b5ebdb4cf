"""`halfstep bench conv`: what `ops.conv=auto` chooses on this GPU, with both timings of every layer shape."""

import argparse

from rich.console import Console

from halfstep.engine.job import choose_convs, tune_process
from halfstep.engine.runtime.distributed import join_world
from halfstep.scripts.bench.harness import MODELS, Report, Result, bench_parser, print_table, table_of
from halfstep.scripts.bench.workload import workloads_of
from halfstep.scripts.options import at_least
from halfstep.scripts.processes import SKIPPED_EXIT_CODE

METHOD = (
    "Milliseconds for one layer with its norm, forward and backward, as a graph's replay. conv3 includes the norm "
    "before it. A block's conv1 and conv3 are chosen by their sum: a fused conv1 takes over the add and the ReLU of "
    "conv3's backward. A junction is a conv3 with the next conv1, and must beat the sum of their fused times."
)


def main(argv: list[str]) -> int:
    """Exits with 1 if a kernel was dropped."""
    options = _parser().parse_args(argv)
    world = join_world(options.device)
    report = Report(options, world.device)
    report.settings["method"] = METHOD
    with report.measuring():
        for workload in workloads_of(options, world):
            config = workload.config()
            tune_process(config, world.device)
            plan = choose_convs(config, world, workload.batch_size, [workload.image_size])
            if not plan:
                report.console.print("ops.conv=auto times nothing here: that needs a GPU with Triton")
                return SKIPPED_EXIT_CODE
            result = {"workload": workload, "summary": plan.summary, "shapes": plan.table}
            _print_result(result, report.console)
            report.add(result)
    report.console.print(f"\n{METHOD}")
    return int(any(row["dropped"] for result in report.results for row in result["shapes"]))


def _print_result(result: Result, console: Console) -> None:
    table, footnotes = table_of("", "reference", "fused", "tiles", "layers fused"), []
    for row in result["shapes"]:
        times = [f"{row[key]:.3f}" if row[key] else "dropped" for key in ("reference_ms", "fused_ms")]
        table.add_row(row["shape"], *times, row["tiles"], f"{len(row['fused_layers'])} of {row['layers']}")
        footnotes += [f"{row['shape']}, tiles {tiles}: {why}" for tiles, why in row["dropped"].items()]
    print_table(f"{result['workload']}; {result['summary']}", table, footnotes, console)


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser("conv", __doc__, models=MODELS, image_size=224, device="auto")
    parser.add_argument("--precision", choices=("fp16", "bf16"), default="fp16", help="default: %(default)s")
    parser.add_argument("--batch-size", type=at_least(2), metavar="N", help="default: that of bench step")
    return parser

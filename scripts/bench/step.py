"""`halfstep bench step`: images a second and peak memory of a whole training step, beside the alternatives."""

import argparse
import time
from collections.abc import Sequence
from functools import partial

import torch

from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.precision import DTYPES
from halfstep.ops.runtime.precision import is_emulated
from halfstep.scripts.bench.harness import MODELS, Report, Result, bench_parser
from halfstep.scripts.bench.step_groups import Outcome, Rounds, time_in_groups
from halfstep.scripts.bench.step_loops import ABLATIONS, OURS, RIVALS, ROWS, why_unavailable
from halfstep.scripts.bench.step_tables import describe_method, print_result
from halfstep.scripts.bench.step_worker import Trial, Worker
from halfstep.scripts.bench.timing import Untimed
from halfstep.scripts.bench.workload import BATCH_SIZES, Workload, workloads_of
from halfstep.scripts.options import at_least

ROW_GROUPS = {"rivals": tuple(RIVALS), "ablations": tuple(ABLATIONS)}


def main(argv: list[str]) -> int:
    """Exits with 1 if one of halfstep's own rows failed."""
    options = _parser().parse_args(argv)
    join_world("cpu")  # the ranks talk over gloo, since one that waited in NCCL would keep its GPU busy
    world = join_world(options.device)
    workloads = workloads_of(options, world)
    rows = _expand(options.rows or (list(ROW_GROUPS) if world.size == 1 else ["rivals"]), world.device)

    report = Report(options, world.device, is_main=world.is_main)
    report.settings |= {"workloads": workloads, "rows": rows, "ranks": world.size}
    if is_emulated(world.device, DTYPES[options.precision]):
        report.environment[options.precision] = "emulated in every row: rounded operands, fp32 arithmetic"
    with report.measuring():
        began = time.monotonic()
        for position, workload in enumerate(workloads, 1):
            deadline = began + options.time_limit * position / len(workloads) if options.time_limit else None
            result = _measure(workload, rows, Rounds(options.rounds, options.turn_seconds, deadline), world)
            print_result(result, world, report.console)
            report.add(result)
    report.console.print(f"\n{describe_method(options.rounds, world)}")
    tables = [result[key] for result in report.results for key in ("rows", "on_one_rank")]
    ours = [outcome.timing for table in tables for row, outcome in table.items() if row not in RIVALS]
    return int(any(isinstance(timing, Untimed) and timing.failed for timing in ours))


def _measure(workload: Workload, rows: list[str], rounds: Rounds, world: DistributedContext) -> Result:
    """Every rank must take part. Under torchrun, each row's baseline is the same row on one rank."""
    start = partial(Worker, device=world.device, peers=world)
    outcomes, on_one_rank = {}, {}
    for row in rows:
        if reason := why_unavailable(row, world.device.type, world.size):
            outcomes[row] = Outcome(Untimed(reason, failed=False))
    runnable = [row for row in rows if row not in outcomes]
    if world.size == 1:
        timed = time_in_groups([Trial(row, workload) for row in runnable], start, rounds)
        outcomes |= {trial.row: outcome for trial, outcome in timed.items()}
    else:
        for row in runnable:
            trials = [Trial(row, workload), Trial(row, workload, world.size)]
            on_one_rank[row], outcomes[row] = time_in_groups(trials, start, rounds).values()
    return {"workload": workload, "rows": {row: outcomes[row] for row in rows}, "on_one_rank": on_one_rank}


def _expand(asked: Sequence[str], device: torch.device) -> list[str]:
    rows = [OURS, *(row for name in asked for row in ROW_GROUPS.get(name, [name]))]
    if device.type == "cuda":  # its table has no use for a note on the CPU's allocator, unless that row was named
        rows = [row for row in rows if row in asked or ROWS[row].only_on != "cpu"]
    return list(dict.fromkeys(rows))


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "step",
        "Times halfstep's training step beside stock loops, and with each fusion switched off. "
        "Under torchrun it times each row on all ranks and on one.",
        models=MODELS,
        image_size=224,
        device="auto",
        precision="fp16",
        rounds=9,
        turn_seconds=0.5,
    )
    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        choices=[*ROW_GROUPS, *ROWS],
        metavar="ROW",
        help=f"what to time beside {OURS}: rivals ({', '.join(RIVALS)}), ablations ({', '.join(ABLATIONS)}), or any "
        "of those rows (default: all, and under torchrun the rivals)",
    )
    sizes = f"on a GPU, {BATCH_SIZES['cuda']} or as many as its free memory holds; on a CPU, {BATCH_SIZES['cpu']}"
    add("--batch-size", type=at_least(2), metavar="N", help=f"images on each rank (default: {sizes})")
    add("--time-limit", type=at_least(1.0), metavar="S", help="drop the rows that would not be timed by then")
    return parser

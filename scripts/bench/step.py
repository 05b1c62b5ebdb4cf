"""`halfstep bench step`: images a second and peak memory of a whole training step, beside the alternatives."""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from rich.console import Console

from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.precision import DTYPES, is_emulated
from halfstep.scripts.bench.harness import describe_environment, print_environment, write_json
from halfstep.scripts.bench.step_groups import Outcome, Schedule, run_heats
from halfstep.scripts.bench.step_loops import ABLATIONS, OURS, RIVALS, ROWS, why_unavailable
from halfstep.scripts.bench.step_tables import Result, describe_method, print_result
from halfstep.scripts.bench.step_worker import Job, Worker
from halfstep.scripts.bench.timing import Untimed
from halfstep.scripts.bench.workload import BATCH_SIZES, Workload, default_batch_size
from halfstep.scripts.options import at_least, bench_parser

ROW_GROUPS = {"rivals": tuple(RIVALS), "ablations": tuple(ABLATIONS)}


@dataclass(frozen=True)
class Settings:
    workloads: list[Workload]
    rows: list[str]  # halfstep's is the first
    ranks: int
    rounds: int
    turn_seconds: float
    time_limit: float | None


def measure(settings: Settings, world: DistributedContext) -> Iterator[Result]:
    """Yields each workload's result as it is ready. Every rank must take part."""
    began = time.monotonic()
    start = partial(Worker, device=world.device, peers=world)
    reasons = {row: why_unavailable(row, world.device.type, world.size) for row in settings.rows}
    runnable = [row for row in settings.rows if not reasons[row]]
    for position, workload in enumerate(settings.workloads, 1):
        deadline = settings.time_limit and began + settings.time_limit * position / len(settings.workloads)
        schedule = Schedule(settings.rounds, settings.turn_seconds, deadline)
        rows = {row: Outcome(Untimed(reason or "", failed=False)) for row, reason in reasons.items()}
        on_one_rank = {}
        if world.size == 1:
            outcomes = run_heats([Job(row, workload) for row in runnable], start, schedule)
            rows |= {job.row: outcome for job, outcome in outcomes.items()}
        else:
            for row in runnable:
                jobs = [Job(row, workload), Job(row, workload, world.size)]
                on_one_rank[row], rows[row] = run_heats(jobs, start, schedule).values()
        yield Result(workload, rows, on_one_rank)


def main(argv: list[str]) -> int:
    """Exits with 1 if one of halfstep's own rows failed."""
    args = _parser().parse_args(argv)
    join_world("cpu")  # the ranks talk over gloo, since one that waited in NCCL would keep its GPU busy
    world = join_world(args.device)
    workloads = []
    for model in dict.fromkeys(args.models):
        batch_size = args.batch_size or default_batch_size(model, args.precision, args.image_size, world)
        workloads.append(Workload(model, args.precision, batch_size, args.image_size))
    rows = _expand(args.rows or (list(ROW_GROUPS) if world.size == 1 else ["rivals"]), world.device)
    settings = Settings(workloads, rows, world.size, args.rounds, args.turn_seconds, args.time_limit)

    console, environment = Console(highlight=False, quiet=not world.is_main), describe_environment(world.device)
    if is_emulated(world.device, DTYPES[args.precision]):
        environment[args.precision] = "emulated in every row: rounded operands, fp32 arithmetic"
    print_environment(environment, console)
    results = []
    with console.status("Timing", refresh_per_second=1):
        for result in measure(settings, world):
            print_result(result, world, console)
            results.append(result)
            if args.json and world.is_main:
                write_json(args.json, environment, settings, results)
    console.print(f"\n{describe_method(args.rounds, world)}")
    tables = [table for result in results for table in (result.rows, result.on_one_rank)]
    ours = [outcome.timing for table in tables for row, outcome in table.items() if row not in RIVALS]
    return int(any(isinstance(timing, Untimed) and timing.failed for timing in ours))


def _expand(asked: Sequence[str], device: torch.device) -> list[str]:
    rows = [OURS, *(row for name in asked for row in ROW_GROUPS.get(name, [name]))]
    # A GPU's table has no use for a note on the CPU's allocator, unless that row was asked for by name.
    return [row for row in dict.fromkeys(rows) if row in asked or (ROWS[row].only_on, device.type) != ("cpu", "cuda")]


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "step",
        "Times halfstep's training step beside stock loops, and with each fusion switched off. "
        "Under torchrun it times each row on all ranks and on one.",
        "--models",
        "--image-size",
        "--device",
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
    add("--precision", choices=DTYPES, default="fp16", help="default: %(default)s")
    sizes = f"on a GPU, {BATCH_SIZES['cuda']} or as many as its free memory holds; on a CPU, {BATCH_SIZES['cpu']}"
    add("--batch-size", type=at_least(2), metavar="N", help=f"images on each rank (default: {sizes})")
    add("--rounds", type=at_least(2), default=9, metavar="N", help="turns that each row takes (default: %(default)s)")
    add("--turn-seconds", type=at_least(0.0), default=0.5, metavar="S", help="a turn's length (default: %(default)s)")
    add("--time-limit", type=at_least(1.0), metavar="S", help="drop the rows that would not be timed by then")
    return parser

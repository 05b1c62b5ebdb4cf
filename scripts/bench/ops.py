"""`halfstep bench ops`: each fused op beside stock PyTorch, torch.compile, apex and Liger-Kernel."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from rich.console import Console

from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step import registry
from halfstep.ops.runtime.backend import backend_of
from halfstep.scripts.bench import layer_cases, op_cases
from halfstep.scripts.bench.harness import Report, Result, bench_parser, print_table, table_of
from halfstep.scripts.bench.op_cases import COMPILED, COPY, OURS, STOCK, Case
from halfstep.scripts.bench.timing import Mode, Timing, Untimed, modes_of, time_interleaved
from halfstep.scripts.bench.workload import default_batch_size
from halfstep.scripts.options import at_least

_ROWS = [*registry.OPS.values(), *registry.LOSSES.values(), *registry.OPTIMIZERS.values()]
OPS = tuple(dict.fromkeys(name for row in _ROWS for name in row.benchmarks))
CLASS_COUNTS = {"cuda": (10, 100, 1000, 21_841, 100_000), "cpu": (10, 1000, 21_841)}
CPU_SUM_ELEMENTS = 32_000_000  # three tensors of it overflow the caches of all but the largest CPUs
CPU_TARGETS = {STOCK: 1.0}  # no portable form should be slower than stock


@dataclass(frozen=True)
class Comparison:
    """One contender's time in one mode, beside halfstep's."""

    contender: str
    mode: Mode
    outcome: Timing | Untimed
    bytes_per_second: float | None
    lead: float | None  # halfstep's speed over this contender's; for the plain copy, our share of its bandwidth
    target: float | None  # the target for `lead`


def main(argv: list[str]) -> int:
    """Exits with 1 if one of halfstep's own ops failed to run. A missed target is reported, but is not a failure."""
    options = _parser().parse_args(argv)
    device = join_world(options.device).device
    report = Report(options, device)
    with report.measuring():
        for case in _cases(device, options):
            result = _measure(case, device, options)
            print_result(result, device, report.console)
            report.add(result)
    report.console.print(
        f"\nMedians of {options.rounds} interleaved rounds; the spread is the interquartile range over the median. "
        "Our lead is a rival's time over halfstep's, or halfstep's share of the plain copy's bandwidth. "
        "Every rival optimizer runs under GradScaler, and stock is torch's default SGD on this device."
    )
    ours = [row.outcome for result in report.results for row in result["rows"] if row.contender == OURS]
    return int(any(isinstance(outcome, Untimed) for outcome in ours))


def _measure(case: Case, device: torch.device, options: argparse.Namespace) -> Result:
    contenders = {name: each for name, each in case.contenders.items() if options.compile or name != COMPILED}
    outcomes = {}
    for mode in modes_of(device):
        if options.compile:
            torch.compiler.reset()  # after a few shapes of one function, Dynamo would give up and run it eagerly
        outcomes[mode] = time_interleaved(
            contenders, device, mode, rounds=options.rounds, turn_seconds=options.turn_seconds
        )
    targets = case.h100_targets if device.type == "cuda" else CPU_TARGETS
    rows = compare(outcomes, case.bytes_moved, targets)
    return {"op": case.op, "description": case.description, "backend": backend_of(case.op, device), "rows": rows}


def _cases(device: torch.device, options: argparse.Namespace) -> Iterator[Case]:
    dtype, class_counts = DTYPES[options.precision], options.classes or CLASS_COUNTS[device.type]
    workload = "resnet50", options.precision, layer_cases.IMAGE_SIZE
    images = options.images or default_batch_size(*workload, DistributedContext(device))
    cases: dict[str, Callable[[], Iterable[Case]]] = {
        "loss": lambda: (op_cases.loss_case(classes, dtype, device) for classes in class_counts),
        "bce": lambda: (op_cases.bce_case(classes, dtype, device) for classes in class_counts),
        "accuracy": lambda: (op_cases.accuracy_case(classes, dtype, device) for classes in class_counts),
        "weighted_sum": lambda: [op_cases.weighted_sum_case(options.elements or _sum_elements(device), device)],
        "optimizer": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device)],
        "adamw": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "adamw")],
        "lars": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "lars")],
        "lamb": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "lamb")],
        "input": lambda: (case(images, dtype, device) for case in (layer_cases.input_case, layer_cases.resize_case)),
        "norm": lambda: [layer_cases.norm_case(images, dtype, device)],
        "pool": lambda: [layer_cases.pool_case(images, dtype, device)],
        "conv": lambda: layer_cases.conv_cases(images, dtype, device),
    }
    return (case for op in OPS if op in options.ops for case in cases[op]())


def _sum_elements(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_SUM_ELEMENTS
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(op_cases.FULL_SUM_ELEMENTS, free_bytes // (4 * 4))  # room for three fp32 tensors, and one to spare


def compare(
    outcomes: dict[Mode, dict[str, Timing | Untimed]], bytes_moved: dict[str, int], targets: dict[str, float]
) -> list[Comparison]:
    """Compares each rival with halfstep in the same mode. One that cannot be graphed uses its eager time."""

    def speed(name: str, outcome: Timing | Untimed) -> float | None:
        return bytes_moved.get(name, 1) / outcome.median if isinstance(outcome, Timing) else None

    rows = []
    for mode, by_name in outcomes.items():
        ours = speed(OURS, by_name[OURS])
        for name, outcome in by_name.items():
            theirs = speed(name, outcome)
            ungraphable = isinstance(outcome, Untimed) and not outcome.failed  # a failure says nothing about speed
            rival = speed(name, outcomes["eager"][name]) if ungraphable else theirs
            lead = ours / rival if ours and rival and name != OURS else None
            rows.append(Comparison(name, mode, outcome, theirs if bytes_moved else None, lead, targets.get(name)))
    return rows


def print_result(result: Result, device: torch.device, console: Console) -> None:
    on_gpu = device.type == "cuda"
    table = table_of("", "median", "spread", "our lead", "H100 target" if on_gpu else "target")
    if any(row.bytes_per_second for row in result["rows"]):
        table.add_column("GB/s", justify="right")
    footnotes = []
    for mode, rows in itertools.groupby(result["rows"], lambda row: row.mode):
        if on_gpu:
            table.add_row(mode, style="italic")
        for row in rows:
            if isinstance(row.outcome, Timing) or row.lead:
                table.add_row(*_cells(row), style="bold" if row.contender == OURS else None)
            if isinstance(row.outcome, Untimed):
                footnotes.append(f"{row.contender}: {row.outcome.reason}")
        table.add_section()
    print_table(f"{result['description']} ({result['backend']})", table, footnotes, console)


def _cells(row: Comparison) -> list[str]:
    if isinstance(row.outcome, Timing):
        cells = [row.contender, _format_seconds(row.outcome.median), f"{row.outcome.spread:.0%}"]
    else:
        cells = [row.contender, "as eager", ""]
    ratio = "{:.0%}" if row.contender == COPY else "{:.2f}×"
    cells.append(ratio.format(row.lead) if row.lead else "")
    if row.lead and row.target:
        cells.append(f"{ratio.format(row.target)} {'met' if row.lead >= row.target else 'missed'}")
    else:
        cells.append("")
    if row.bytes_per_second:
        cells.append(f"{row.bytes_per_second / 1e9:,.1f}")
    return cells


def _format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "ops",
        "Times each fused op beside stock PyTorch, torch.compile and, where installed, apex and "
        "Liger-Kernel, interleaved in one run. On a GPU each is timed both eagerly and as a CUDA graph.",
        device="auto",
        precision="fp16",
        rounds=15,
        turn_seconds=0.03,
    )
    sweeps = "; ".join(f"on {device}, {' '.join(map(str, counts))}" for device, counts in CLASS_COUNTS.items())
    add = parser.add_argument
    add("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help=f"any of {', '.join(OPS)} (default: all)")
    add("--classes", nargs="+", type=at_least(1), metavar="N", help=f"class counts to sweep (default: {sweeps})")
    add(
        "--elements",
        type=at_least(1),
        metavar="N",
        help=f"floats in each tensor of the weighted sum (default: on cuda, {op_cases.FULL_SUM_ELEMENTS} if they fit; "
        f"on cpu, {CPU_SUM_ELEMENTS})",
    )
    add("--images", type=at_least(2), metavar="N", help="the batch of the layers (default: that of bench step)")
    add("--no-compile", dest="compile", action="store_false", help="leave out torch.compile, which is slow to start")
    return parser

"""`halfstep bench ops`: each fused op beside stock PyTorch, torch.compile, apex and Liger-Kernel."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.text import Text

from halfstep.engine.config import registry
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.precision import DTYPES
from halfstep.ops.runtime.backend import backend_of
from halfstep.scripts.bench import layer_cases, op_cases
from halfstep.scripts.bench.harness import describe_environment, format_seconds, print_environment, table_of, write_json
from halfstep.scripts.bench.op_cases import COMPILED, COPY, OURS, STOCK, Case
from halfstep.scripts.bench.timing import Mode, Timing, Untimed, modes_of, time_interleaved
from halfstep.scripts.bench.workload import default_batch_size
from halfstep.scripts.options import at_least, bench_parser

_ROWS = [*registry.OPS.values(), *registry.LOSSES.values(), *registry.OPTIMIZERS.values()]
OPS = tuple(dict.fromkeys(name for row in _ROWS for name in row.benchmarks))
CLASS_COUNTS = {"cuda": (10, 100, 1000, 21_841, 100_000), "cpu": (10, 1000, 21_841)}
CPU_SUM_ELEMENTS = 32_000_000  # three tensors of it overflow the caches of all but the largest CPUs
CPU_TARGETS = {STOCK: 1.0}  # no portable form should be slower than stock


@dataclass(frozen=True)
class Settings:
    ops: tuple[str, ...] = OPS
    classes: tuple[int, ...] | None = None  # None: chosen for the device
    elements: int | None = None  # likewise
    precision: str = "fp16"
    compile: bool = True
    rounds: int = 15
    turn_seconds: float = 0.03
    images: int | None = None  # for the layers. None: chosen for the device


@dataclass(frozen=True)
class Row:
    contender: str
    mode: Mode
    outcome: Timing | Untimed
    bytes_per_second: float | None
    lead: float | None  # halfstep's speed over this contender's; for the plain copy, our share of its bandwidth
    target: float | None  # the target for `lead`


@dataclass(frozen=True)
class Result:
    op: str
    description: str
    backend: str
    rows: list[Row]


def measure(device: torch.device, settings: Settings) -> Iterator[Result]:
    """Runs the benchmark, and yields each case's result as it is ready. A GPU must be the current one."""
    for case in _cases(device, settings):
        contenders = {
            name: contender for name, contender in case.contenders.items() if settings.compile or name != COMPILED
        }
        outcomes = {}
        for mode in modes_of(device):
            if settings.compile:
                torch.compiler.reset()  # after a few shapes of one function, Dynamo would give up and run it eagerly
            outcomes[mode] = time_interleaved(
                contenders, device, mode, rounds=settings.rounds, turn_seconds=settings.turn_seconds
            )
        targets = case.h100_targets if device.type == "cuda" else CPU_TARGETS
        rows = compare(outcomes, case.bytes_moved, targets)
        yield Result(case.op, case.description, backend_of(case.op, device), rows)


def _cases(device: torch.device, settings: Settings) -> Iterator[Case]:
    dtype, class_counts = DTYPES[settings.precision], settings.classes or CLASS_COUNTS[device.type]
    workload = "resnet50", settings.precision, layer_cases.IMAGE_SIZE
    images = settings.images or default_batch_size(*workload, DistributedContext(device))
    cases: dict[str, Callable[[], Iterable[Case]]] = {
        "loss": lambda: (op_cases.loss_case(classes, dtype, device) for classes in class_counts),
        "bce": lambda: (op_cases.bce_case(classes, dtype, device) for classes in class_counts),
        "accuracy": lambda: (op_cases.accuracy_case(classes, dtype, device) for classes in class_counts),
        "weighted_sum": lambda: [op_cases.weighted_sum_case(settings.elements or _sum_elements(device), device)],
        "optimizer": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device)],
        "adamw": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "adamw")],
        "lars": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "lars")],
        "lamb": lambda: [op_cases.optimizer_case(op_cases.resnet50_shapes(), device, "lamb")],
        "input": lambda: [layer_cases.input_case(images, dtype, device)],
        "norm": lambda: [layer_cases.norm_case(images, dtype, device)],
        "pool": lambda: [layer_cases.pool_case(images, dtype, device)],
        "conv": lambda: layer_cases.conv_cases(images, dtype, device),
    }
    return (case for op in OPS if op in settings.ops for case in cases[op]())


def _sum_elements(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_SUM_ELEMENTS
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(op_cases.FULL_SUM_ELEMENTS, free_bytes // (4 * 4))  # room for three fp32 tensors, and one to spare


def compare(
    outcomes: dict[Mode, dict[str, Timing | Untimed]], bytes_moved: dict[str, int], targets: dict[str, float]
) -> list[Row]:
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
            rows.append(Row(name, mode, outcome, theirs if bytes_moved else None, lead, targets.get(name)))
    return rows


def print_result(result: Result, device: torch.device, console: Console) -> None:
    on_gpu = device.type == "cuda"
    bandwidth = ["GB/s"] * any(row.bytes_per_second for row in result.rows)
    table = table_of("median", "spread", "our lead", "H100 target" if on_gpu else "target", *bandwidth)

    footnotes = []
    for mode, rows in itertools.groupby(result.rows, lambda row: row.mode):
        if on_gpu:
            table.add_row(mode, style="italic")
        for row in rows:
            if isinstance(row.outcome, Timing) or row.lead:
                table.add_row(*_cells(row), style="bold" if row.contender == OURS else None)
            if isinstance(row.outcome, Untimed):
                footnotes.append(f"{row.contender}: {row.outcome.reason}")
        table.add_section()

    console.print(Text(f"\n{result.description} ({result.backend})", style="bold"), soft_wrap=True)
    console.print(table)
    for footnote in dict.fromkeys(footnotes):
        console.print(Text(footnote, style="dim"))


def _cells(row: Row) -> list[str]:
    if isinstance(row.outcome, Timing):
        cells = [row.contender, format_seconds(row.outcome.median), f"{row.outcome.spread:.0%}"]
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


def main(argv: list[str]) -> int:
    """Exits with 1 if one of halfstep's own ops failed to run. A missed target is reported, but is not a failure."""
    args = _parser().parse_args(argv)
    device = join_world(args.device).device
    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})

    console, environment, results = Console(), describe_environment(device), []
    print_environment(environment, console)
    with console.status("Timing", refresh_per_second=1):
        for result in measure(device, settings):
            print_result(result, device, console)
            results.append(result)
            if args.json:  # each time, so that a crash or a time limit keeps the cases before it
                write_json(args.json, environment, settings, results)
    console.print(
        f"\nMedians of {settings.rounds} interleaved rounds; the spread is the interquartile range over the median. "
        "Our lead is a rival's time over halfstep's, or halfstep's share of the plain copy's bandwidth. "
        "Every rival optimizer runs under GradScaler, and stock is torch's default SGD on this device.",
        highlight=False,
    )
    ours = [row.outcome for result in results for row in result.rows if row.contender == OURS]
    return int(any(isinstance(outcome, Untimed) for outcome in ours))


def _parser() -> argparse.ArgumentParser:
    parser = bench_parser(
        "ops",
        "Times each fused op beside stock PyTorch, torch.compile and, where installed, apex and "
        "Liger-Kernel, interleaved in one run. On a GPU each is timed both eagerly and as a CUDA graph.",
        "--device",
    )
    sweeps = "; ".join(f"on {device}, {' '.join(map(str, counts))}" for device, counts in CLASS_COUNTS.items())
    add = parser.add_argument
    add("--ops", nargs="+", choices=OPS, metavar="OP", help=f"any of {', '.join(OPS)} (default: all)")
    add("--classes", nargs="+", type=at_least(1), metavar="N", help=f"class counts to sweep (default: {sweeps})")
    add(
        "--elements",
        type=at_least(1),
        metavar="N",
        help=f"floats in each tensor of the weighted sum (default: on cuda, {op_cases.FULL_SUM_ELEMENTS} if they fit; "
        f"on cpu, {CPU_SUM_ELEMENTS})",
    )
    add("--images", type=at_least(2), metavar="N", help="the batch of the layers (default: that of bench step)")
    add("--precision", choices=DTYPES, help="the type of the logits and activations (default: %(default)s)")
    add("--no-compile", dest="compile", action="store_false", help="leave out torch.compile, which is slow to start")
    add("--rounds", type=at_least(2), metavar="N", help="turns that each contender takes (default: %(default)s)")
    add("--turn-seconds", type=at_least(0.0), metavar="S", help="how long a turn lasts (default: %(default)s)")
    parser.set_defaults(**dataclasses.asdict(Settings()))
    return parser

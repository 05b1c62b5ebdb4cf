"""How `halfstep bench step` shows its results."""

from collections.abc import Sequence

from rich.console import Console

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.scripts.bench.harness import Result, print_table, table_of
from halfstep.scripts.bench.step_groups import Outcome
from halfstep.scripts.bench.step_loops import ABLATIONS, OURS, RIVALS, ROWS
from halfstep.scripts.bench.timing import Timing, Untimed


def print_result(result: Result, world: DistributedContext, console: Console) -> None:
    rivals = [row for row in result["rows"] if row in RIVALS]
    ablations = [row for row in result["rows"] if row in ABLATIONS]
    title = str(result["workload"])
    if world.size > 1:
        title += f", on each of {world.size} ranks"
    if rivals or not ablations:
        _print_rows(title, [OURS, *rivals], result, world, console)
    if ablations:
        _print_rows(f"{title}: one fusion off at a time", [OURS, *ablations], result, world, console)


def describe_method(rounds: int, world: DistributedContext) -> str:
    ratio = (
        "Scaling is the speed of each rank over that of one rank alone."
        if world.size > 1
        else "Our lead is halfstep's speed over the row's in the same rounds."
    )
    memory = (
        "Memory is the peak after warm-up; compare what is reserved, since allocated misses what a graph holds."
        if world.device.type == "cuda"
        else "Memory is the process's peak."
    )
    return (
        f"Each row has its own process and one uint8 batch on the device. Rows that fit in memory together take turns "
        f"for {rounds} rounds: medians, with the interquartile range over the median as the spread. {ratio} {memory} "
        "Rivals use torchvision's model, channels-last and autocast; compiled ones also torch's fused SGD."
    )


def _print_rows(title: str, rows: Sequence[str], result: Result, world: DistributedContext, console: Console) -> None:
    comparison = ["one rank", "scaling"] if world.size > 1 else ["our lead"]
    memory = ["reserved\nGiB", "allocated\nGiB"] if world.device.type == "cuda" else ["resident\nGiB"]
    table = table_of("", "images/s", "spread", *comparison, *memory, collapse_padding=True)

    footnotes = []
    for row in rows:
        label, outcome, alone = ROWS[row].label, result["rows"][row], result["on_one_rank"].get(row)
        if isinstance(outcome.timing, Timing):
            cells = [_format_speed(outcome), f"{outcome.timing.spread:.0%}", *_compare(row, outcome, alone, world.size)]
            cells += [f"{gib:.1f}" for gib in (outcome.held_gib, outcome.allocated_gib) if gib is not None]
            table.add_row(label, *cells, style="bold" if row == OURS else None)
        else:
            footnotes.append(f"{label}: {outcome.timing.reason}")
        if alone and isinstance(alone.timing, Untimed):
            footnotes.append(f"{label}, on one rank: {alone.timing.reason}")
        if outcome.ran:
            footnotes.append(f"{label} ran {outcome.ran}")

    print_table(title, table, footnotes, console)


def _compare(row: str, outcome: Outcome, alone: Outcome | None, ranks: int) -> list[str]:
    relative = outcome.relative_speed
    if alone:
        return [_format_speed(alone), f"{relative / ranks:.0%}" if relative else ""]
    return [f"{1 / relative:.2f}×" if relative and row != OURS else ""]


def _format_speed(outcome: Outcome) -> str:
    speed = outcome.images_per_second
    if speed is None:
        return ""
    if speed >= 1000:
        return f"{speed:,.0f}"
    return f"{speed:.1f}" if speed >= 10 else f"{speed:.2f}"

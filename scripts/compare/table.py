"""The comparison as a table of text, for a terminal and for Markdown."""

import statistics
import textwrap
from collections.abc import Callable
from typing import Any

from halfstep.engine.runtime.text import markdown_code, markdown_table, printable, shows_top5
from halfstep.scripts.compare.comparison import Comparison
from halfstep.scripts.compare.groups import Group, known_values, label_of
from halfstep.scripts.compare.summaries import Summary
from halfstep.scripts.compare.terminal import Column, fitted

# Each figure's heading and format.
_OF_A_RUN = {
    "top1": ("top-1", "{:.2f}"),
    "best_top1": ("best", "{:.2f}"),
    "ema_top1": ("EMA", "{:.2f}"),
    "ips": ("images/s", "{:,.1f}"),
    "speedup": ("speed-up", ""),
    "train_seconds": ("time", ""),
    "peak_memory": ("GiB", "{:.1f}"),
    "skipped_steps": ("skipped", "{:,.0f}"),
}
_OF_AN_EVALUATION = {
    "val_images": ("images", "{:,.0f}"),
    "top1": ("top-1", "{:.2f}"),
    "top5": ("top-5", "{:.2f}"),
    "balanced_top1": ("balanced", "{:.2f}"),
    "loss": ("loss", "{:.3f}"),
}
_WITH_SPREAD = ("top1", "best_top1", "ema_top1", "ips")
_ONLY_IF_KNOWN = ("ema_top1", "speedup", "balanced_top1")


def for_terminal(comparison: Comparison, width: int) -> str:
    notes = [line for note in _notes(comparison) for line in textwrap.wrap(note, width, break_on_hyphens=False)]
    return "\n".join([*fitted(_columns(comparison, printable), width), *notes])


def as_markdown(comparison: Comparison) -> str:
    columns = _columns(comparison, markdown_code)
    table = markdown_table([column.heading for column in columns], zip(*(each.cells for each in columns), strict=True))
    warnings = [f"Warning: {markdown_code(warning)}" for warning in comparison.warnings]
    return "\n\n".join([table, *_notes(comparison), *warnings]) + "\n"


def differences_of(comparison: Comparison) -> dict[str, list[str]]:
    """Each group's value for the settings, ranks and hardware in which the groups differ."""
    firsts = [group[0] for group in comparison.groups]
    differences = {key: [_format_setting(first.settings[key]) for first in firsts] for key in firsts[0].settings}
    ranks = [first.figures["ranks"] for first in firsts]
    for heading, values in {"ranks": ranks, "hardware": list(map(_hardware_of_a_rank, firsts))}.items():
        if len(set(values) - {None}) > 1:
            differences[heading] = [str(value or "unknown") for value in values]
    return differences


def format_speedup(group: Group) -> str | None:
    if group[0].figures["is_baseline"]:
        return "baseline"
    speedups = known_values(group, "speedup")
    return f"{statistics.fmean(speedups):.2f}×" if speedups else None


def _hardware_of_a_rank(summary: Summary) -> str | None:
    hardware = summary.figures["hardware"]
    return hardware and hardware.removeprefix(f"{summary.figures['ranks']} × ")


def _format_setting(value: Any) -> str:
    if value is None:
        return "unset"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _columns(comparison: Comparison, escape: Callable[[str], str]) -> list[Column]:
    """Whatever a user wrote goes through `escape`."""
    groups, summaries = comparison.groups, comparison.summaries
    texts = {"evaluation" if comparison.is_of_evaluations else "run": list(map(label_of, groups))}
    texts |= differences_of(comparison)
    columns = [Column(heading, list(map(escape, cells)), "left") for heading, cells in texts.items()]
    if not comparison.is_of_evaluations:
        if len(set(known_values(summaries, "seed"))) > 1:
            columns.append(Column("seed", [",".join(map(str, known_values(group, "seed"))) for group in groups]))
        columns.append(Column("epochs", list(map(_format_epochs, groups))))
    for key, (heading, style) in _shown_figures(comparison).items():
        cells = [format_speedup(group) if key == "speedup" else _format_figure(group, key, style) for group in groups]
        if any(cells) or key not in _ONLY_IF_KNOWN:
            columns.append(Column(heading, [cell or "-" for cell in cells]))
    return columns


def _shown_figures(comparison: Comparison) -> dict[str, tuple[str, str]]:
    if not comparison.is_of_evaluations:
        return _OF_A_RUN
    results = [summary.run.result for summary in comparison.summaries]
    most_classes = max(result.get("scored_classes", result["num_classes"]) for result in results)
    return {key: shown for key, shown in _OF_AN_EVALUATION.items() if key != "top5" or shows_top5(most_classes)}


def _format_epochs(group: Group) -> str:
    epochs = f"{statistics.fmean(known_values(group, 'epochs')):.4g}"
    return epochs if group[0].run.finished else f"{epochs} of {group[0].config['train.epochs']}, unfinished"


def _format_figure(group: Group, key: str, style: str) -> str | None:
    values = known_values(group, key)
    if not values:
        return None
    mean = statistics.fmean(values)
    if key == "train_seconds":
        minutes, seconds = divmod(round(mean), 60)
        clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        return f"~{clock}" if any(known_values(group, "time_is_estimated")) else clock
    if len(values) > 1 and key in _WITH_SPREAD:
        return f"{style.format(mean)} ± {style.format(statistics.stdev(values))}"
    return style.format(mean)


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    if any(len(group) > 1 for group in comparison.groups):
        notes.append("± is the standard deviation between seeds.")
    if any(known_values(comparison.summaries, "time_is_estimated")):
        notes.append("~ is the sum of the steps' times, for a run that logged no clock.")
    return notes + comparison.notes

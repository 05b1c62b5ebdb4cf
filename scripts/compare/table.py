"""The comparison as a table, for a terminal and for Markdown."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len

from halfstep.engine.runtime.text import markdown_code, markdown_table, printable
from halfstep.scripts.compare.summaries import Summary, known_values

Groups = Sequence[Sequence[Summary]]

_FIGURES = {
    "top1": ("top-1", "{:.2f}"),
    "best_top1": ("best", "{:.2f}"),
    "ema_top1": ("EMA", "{:.2f}"),
    "ips": ("images/s", "{:,.1f}"),
    "speedup": ("speed-up", "{:.2f}×"),
    "train_seconds": ("time", ""),
    "peak_memory": ("GiB", "{:.1f}"),
    "skipped_steps": ("skipped", "{:,.0f}"),
}
_WITH_SPREAD = ("top1", "best_top1", "ema_top1", "ips")


def label_of(group: Sequence[Summary]) -> str:
    folders = known_values(group, "run")
    if len(folders) == 1:
        return folders[0]
    parent = folders[0].rpartition("/")[0] + "/"
    if not all(folder.startswith(parent) for folder in folders):
        return ", ".join(folders)
    return parent + "{" + ",".join(folder.removeprefix(parent) for folder in folders) + "}"


def format_setting(value: Any) -> str:
    if value is None:
        return "unset"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _cells(groups: Groups, escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows. Whatever a user wrote goes through `escape`."""
    summaries = [summary for group in groups for summary in group]
    figures = [key for key in _FIGURES if key != "ema_top1" or known_values(summaries, key)]
    has_seeds = len(set(known_values(summaries, "seed"))) > 1
    rows = []
    for group in groups:
        row = {"run": escape(label_of(group))}
        row |= {key: escape(format_setting(value)) for key, value in group[0].settings.items()}
        if has_seeds:
            row["seed"] = ",".join(map(str, known_values(group, "seed")))
        row["epochs"] = f"{statistics.fmean(known_values(group, 'epochs')):.4g}"
        if not group[0].run.finished:
            row["epochs"] += f" of {group[0].config['train.epochs']}, unfinished"
        row |= {_FIGURES[key][0]: _format_figure(group, key) for key in figures}
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _format_figure(group: Sequence[Summary], key: str) -> str:
    values = known_values(group, key)
    if not values:
        return "-"
    mean, style = statistics.fmean(values), _FIGURES[key][1]
    if key == "train_seconds":
        minutes, seconds = divmod(round(mean), 60)
        clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        return f"~{clock}" if any(known_values(group, "time_is_estimated")) else clock
    if len(values) > 1 and key in _WITH_SPREAD:
        return f"{style.format(mean)} ± {style.format(statistics.stdev(values))}"
    return style.format(mean)


def notes_on(groups: Groups) -> list[str]:
    notes = []
    if any(len(group) > 1 for group in groups):
        notes.append("± is the standard deviation between seeds.")
    if any(summary.figures["time_is_estimated"] for group in groups for summary in group):
        notes.append("~ is the sum of the steps' times, for a run that logged no clock.")
    return notes


def for_terminal(groups: Groups) -> str:
    """Never wrapped or cut to the terminal's width, so that it can be searched and pasted."""
    lines = _cells(groups, printable)
    text_columns = 1 + len(groups[0][0].settings)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < text_columns else padding + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(line)) for line in lines)


def as_markdown(groups: Groups, warnings: Sequence[str]) -> str:
    header, *lines = _cells(groups, markdown_code)
    remarks = [*notes_on(groups), *(f"Warning: {markdown_code(warning)}" for warning in warnings)]
    return "\n\n".join([markdown_table(header, lines), *remarks]) + "\n"

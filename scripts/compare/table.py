"""The comparison as a table, for a terminal and for Markdown."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len

from halfstep.engine.runtime.text import markdown_code, markdown_table, printable
from halfstep.scripts.compare.summaries import Run
from halfstep.scripts.parity.statistics import Sample

Groups = Sequence[Sequence[Run]]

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


def label_of(group: Sequence[Run]) -> str:
    folders = [run.row.run for run in group]
    if len(folders) == 1:
        return folders[0]
    parent = folders[0].rpartition("/")[0] + "/"
    if not all(folder.startswith(parent) for folder in folders):
        return ", ".join(folders)
    return parent + "{" + ",".join(folder.removeprefix(parent) for folder in folders) + "}"


def shown(value: Any) -> str:
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _cells(groups: Groups, as_text: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows. Whatever a user wrote goes through `as_text`."""
    rows = [run.row for group in groups for run in group]
    figures = [key for key in _FIGURES if key != "ema_top1" or any(row.ema_top1 is not None for row in rows)]
    has_seeds = len({row.seed for row in rows}) > 1
    lines = [["run", *rows[0].settings, *["seed"] * has_seeds, "epochs", *(_FIGURES[key][0] for key in figures)]]
    for group in groups:
        first, epochs = group[0].row, Sample.of([run.row.epochs for run in group]).mean
        lines.append(
            [
                as_text(label_of(group)),
                *(as_text(shown(value)) for value in first.settings.values()),
                *[",".join(str(run.row.seed) for run in group)] * has_seeds,
                f"{epochs:.4g}" + f" of {group[0].config['train.epochs']}, unfinished" * (not first.finished),
                *(_figure(group, key) for key in figures),
            ]
        )
    return lines


def _figure(group: Sequence[Run], key: str) -> str:
    values = [value for run in group if (value := getattr(run.row, key)) is not None]
    if not values:
        return "-"
    sample, style = Sample.of(values), _FIGURES[key][1]
    if key == "train_seconds":
        minutes, seconds = divmod(round(sample.mean), 60)
        return "~" * any(run.row.time_is_estimated for run in group) + f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    spread = f" ± {style.format(sample.spread)}" if sample.count > 1 and key in _WITH_SPREAD else ""
    return style.format(sample.mean) + spread


def notes_on(groups: Groups) -> list[str]:
    runs = [run for group in groups for run in group]
    notes = ["± is the standard deviation between seeds."] * any(len(group) > 1 for group in groups)
    notes += ["~ is the sum of the steps' times, for a run that logged no clock."] * any(
        run.row.time_is_estimated for run in runs
    )
    return notes


def for_terminal(groups: Groups) -> str:
    """Never wrapped or cut to the terminal's width, so that it can be searched and pasted."""
    lines, texts = _cells(groups, printable), 1 + len(groups[0][0].row.settings)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < texts else padding + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(line)) for line in lines)


def as_markdown(groups: Groups, warnings: Sequence[str]) -> str:
    header, *lines = _cells(groups, markdown_code)
    remarks = [*notes_on(groups), *(f"Warning: {markdown_code(warning)}" for warning in warnings)]
    return "\n\n".join([markdown_table(header, lines), *remarks]) + "\n"

"""The comparison as a picture: the runs' top-1 by epoch and by time beside their throughput, and evaluations' top-1."""

import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure, SubFigure

from halfstep.engine.runtime.files import atomic_write
from halfstep.engine.runtime.text import printable
from halfstep.scripts.compare.comparison import Comparison
from halfstep.scripts.compare.groups import known_values, label_of
from halfstep.scripts.compare.table import differences_of, format_speedup


def save_plot(comparisons: Sequence[Comparison], path: Path) -> None:
    heights = [(3 if each.is_of_evaluations else 4.2) + 0.22 * len(each.groups) for each in comparisons]
    figure = Figure(figsize=(13, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(comparisons), height_ratios=heights, squeeze=False)
    for part, comparison in zip(parts.flat, comparisons, strict=True):
        draw = _draw_evaluations if comparison.is_of_evaluations else _draw_runs
        draw(part, comparison)
        for axes in part.axes:
            axes.spines[["top", "right"]].set_visible(False)
        for label in part.legend(loc="outside lower left", frameon=False).get_texts():
            label.set_parse_math(False)  # do not read a $ in a name as mathtext
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


def _draw_runs(figure: SubFigure, comparison: Comparison) -> None:
    groups = comparison.groups
    by_epoch, by_time, speed = figure.subplots(1, 3)
    by_epoch.set(xlabel="epoch", ylabel="top-1, %")
    by_time.set(xlabel="minutes of training", ylabel="top-1, %")
    speed.set(ylabel="images/s", xticks=range(1, len(groups) + 1), ymargin=0.1)
    for place, (group, label) in enumerate(zip(groups, _labels(comparison), strict=True)):
        style = {"color": f"C{place % 10}", "linestyle": ("-", "--", ":")[place // 10 % 3], "marker": "."}
        for summary in group:
            epochs, seconds, top1 = zip(*summary.top1_curve, strict=True) if summary.top1_curve else ((), (), ())
            (line,) = by_epoch.plot(epochs, top1, **style)
            by_time.plot([each / 60 for each in seconds], top1, **style)
        line.set_label(label)
        if rates := known_values(group, "ips"):
            bar = speed.bar(place + 1, statistics.fmean(rates), color=style["color"])
            speed.bar_label(bar, [format_speedup(group) or ""], fontsize="small")


def _draw_evaluations(figure: SubFigure, comparison: Comparison) -> None:
    axes = figure.subplots()
    axes.set(ylabel="top-1, %", xticks=range(1, len(comparison.groups) + 1), ymargin=0.1)
    for place, (group, label) in enumerate(zip(comparison.groups, _labels(comparison), strict=True)):
        bar = axes.bar(place + 1, known_values(group, "top1"), color=f"C{place % 10}", label=label)
        axes.bar_label(bar, fmt="%.2f", fontsize="small")


def _labels(comparison: Comparison) -> list[str]:
    """The hardware comes before the settings, which a label that is too long loses."""
    differences = differences_of(comparison)
    keys = sorted(differences, key=lambda key: key not in ("ranks", "hardware"))
    labels = []
    for place, group in enumerate(comparison.groups):
        values = " ".join(f"{key}={differences[key][place]}" for key in keys)
        labels.append(textwrap.shorten(printable(f"{place + 1}. {label_of(group)}  {values}"), 170))
    return labels

"""The comparison as a picture: top-1 by epoch and by training time, and throughput."""

import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from halfstep.engine.runtime.files import atomic_write
from halfstep.engine.runtime.text import printable
from halfstep.scripts.compare.summaries import known_values
from halfstep.scripts.compare.table import Groups, format_setting, label_of


def save_plot(groups: Groups, path: Path) -> None:
    figure = Figure(figsize=(13, 4.2 + 0.22 * len(groups)), layout="constrained")
    by_epoch, by_time, speed = panels = figure.subplots(1, 3)
    by_epoch.set(xlabel="epoch", ylabel="top-1, %")
    by_time.set(xlabel="minutes of training", ylabel="top-1, %")
    speed.set(ylabel="images/s", xticks=range(len(groups)), xticklabels=range(1, len(groups) + 1))
    for place, group in enumerate(groups):
        style = {"color": f"C{place % 10}", "linestyle": ("-", "--", ":")[place // 10 % 3], "marker": "."}
        for summary in group:
            epochs, seconds, top1 = zip(*summary.evaluations, strict=True) if summary.evaluations else ((), (), ())
            (line,) = by_epoch.plot(epochs, top1, **style)
            by_time.plot([each / 60 for each in seconds], top1, **style)
        settings = " ".join(f"{key}={format_setting(value)}" for key, value in group[0].settings.items())
        line.set_label(textwrap.shorten(printable(f"{place + 1}. {label_of(group)}  {settings}"), 170))
        if rates := known_values(group, "ips"):
            speed.bar(place, sum(rates) / len(rates), color=style["color"])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    for label in figure.legend(loc="outside lower left", frameon=False).get_texts():
        label.set_parse_math(False)  # do not read a $ in a name as mathtext
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)

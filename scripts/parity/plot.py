"""The findings as a picture, and the runs' curves for TensorBoard."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch.utils.tensorboard import SummaryWriter

from halfstep.engine.runtime.files import atomic_write
from halfstep.scripts.parity.arms import Arm
from halfstep.scripts.parity.findings import ArmFindings, Findings
from halfstep.scripts.parity.matching import Pair

_COLOURS = {"baseline": "#0072b2", "candidate": "#d55e00"}  # colour-blind safe
_MARGIN_COLOUR = "#009e73"
_SUFFIX = ".parity"


def save_plot(findings: Findings, path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(f"Parity at ±{findings.margin:g} points: {findings.verdict}", fontweight="bold")
    panels = (_accuracy, _gap_by_epoch, _final_gap, _throughput)
    for axes, draw in zip(figure.subplots(2, 2).flat, panels, strict=True):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, findings)
        for label in axes.legend(fontsize="small").get_texts():
            label.set_parse_math(False)  # do not read a $ in a variant as mathtext
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


def _accuracy(axes: Axes, findings: Findings) -> None:
    axes.set(title="Each run's own evaluations", xlabel="epoch", ylabel="top-1, %")
    for arm in (findings.baseline, findings.candidate):
        for run in arm.runs:
            curve = run.own_top1_by_epoch
            (line,) = axes.plot([*curve], [*curve.values()], ".-", color=_COLOURS[arm.role], alpha=0.6, linewidth=1)
        line.set_label(_label(arm))


def _gap_by_epoch(axes: Axes, findings: Findings) -> None:
    axes.set(title="The gap by epoch, from those evaluations", xlabel="epoch", ylabel="candidate − baseline, points")
    _margin(axes, findings.margin)
    epochs, gaps = [*findings.top1_gap_by_epoch], findings.top1_gap_by_epoch.values()
    axes.plot(epochs, [gap.mean for gap in gaps], ".-", color="black", label="mean")
    if math.isfinite(findings.top1_gap.high):
        lows, highs = [gap.low for gap in gaps], [gap.high for gap in gaps]
        axes.fill_between(epochs, lows, highs, color="black", alpha=0.12, linewidth=0, label=_interval(findings))


def _final_gap(axes: Axes, findings: Findings) -> None:
    axes.set(title="The final gap, from one evaluator", xlabel="seed", ylabel="candidate − baseline, points")
    _margin(axes, findings.margin)
    gap, pairs = findings.top1_gap, zip(findings.baseline.runs, findings.candidate.runs, strict=True)
    axes.plot([new.top1 - old.top1 for old, new in pairs], "o", color="black", markerfacecolor="white")
    axes.axhline(gap.mean, color="black", label="mean")
    if math.isfinite(gap.high):
        axes.axhspan(gap.low, gap.high, color="black", alpha=0.12, linewidth=0, label=_interval(findings))
    _name_seeds(axes, findings.seeds)


def _throughput(axes: Axes, findings: Findings) -> None:
    axes.set(title=f"Throughput: {findings.throughput_ratio.mean:.3f}×", xlabel="seed", ylabel="images/s")
    for arm, offset in ((findings.baseline, -0.2), (findings.candidate, 0.2)):
        places = [place + offset for place in range(len(arm.runs))]
        axes.bar(places, [run.ips for run in arm.runs], 0.38, color=_COLOURS[arm.role], label=_label(arm))
    axes.margins(y=0.25)  # room for the legend
    _name_seeds(axes, findings.seeds)


def _margin(axes: Axes, margin: float) -> None:
    axes.use_sticky_edges = False
    axes.axhspan(-margin, margin, color=_MARGIN_COLOUR, alpha=0.2, linewidth=0, label="margin")
    axes.axhline(0, color=_MARGIN_COLOUR, linewidth=0.8)


def _name_seeds(axes: Axes, seeds: list[int]) -> None:
    places = range(0, len(seeds), math.ceil(len(seeds) / 12))
    axes.set_xticks(places, [str(seeds[place]) for place in places])
    axes.set_xlim(-0.6, len(seeds) - 0.4)


def _label(arm: ArmFindings) -> str:
    return textwrap.fill(f"{arm.role}: {arm.variant}", 50, max_lines=2)


def _interval(findings: Findings) -> str:
    return f"{100 * findings.confidence:.4g}% interval"


def gather_curves(folder: Path, arms: Sequence[Arm], pairs: Sequence[Pair]) -> None:
    """Copies the curves of runs trained elsewhere, so that TensorBoard shows them like a study's own."""
    for stale in folder.glob(f"*/seed_*/*tfevents*{_SUFFIX}"):
        stale.unlink()
    for pair in pairs:
        for arm, run in zip(arms, pair, strict=True):
            with SummaryWriter(str(arm.run_folder(folder, run.seed)), filename_suffix=_SUFFIX) as board:
                for line in run.metrics:
                    for tag, value in line.items():
                        if "/" in tag and value is not None:
                            board.add_scalar(tag, value, line["images"])

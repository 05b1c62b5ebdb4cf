"""What a run prints."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from halfstep.engine.audit import Report
from halfstep.engine.reporting.callbacks import Run
from halfstep.engine.reporting.reporters import Reporter
from halfstep.engine.runtime.text import Unfailing, printable_lines, shows_top5

_SCORES = {"val/top1": "top-1", "val/top5": "top-5", "val_ema/top1": "EMA top-1", "val/balanced_top1": "balanced"}


class ConsoleReporter(Reporter):
    """A bar on a terminal, and plain lines in a log."""

    def __init__(
        self, steps: range, epoch_of: Callable[[int], str], num_classes: int, on_closed: Callable[[], object] = bool
    ) -> None:
        """`epoch_of` names the epoch of a step, counted from 1."""
        self._steps, self._epoch_of, self._done = steps, epoch_of, steps.start
        self._scores = {tag: name for tag, name in _SCORES.items() if tag != "val/top5" or shows_top5(num_classes)}
        self._started = time.monotonic()
        output: Any = Unfailing(sys.stdout, on_closed)
        self._console = Console(file=output, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._on_terminal = sys.stdout.isatty() and self._console.is_interactive
        self._bar = Progress(
            TextColumn("{task.fields[epoch]}", markup=False),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("starting", total=steps.stop, completed=steps.start, epoch=self._under_way())
        if self._on_terminal:
            self._bar.start()

    def on_message(self, run: Run, line: str) -> None:
        self._say(line)

    def on_step(self, run: Run) -> None:
        if self._on_terminal:
            self._done += 1
            self._bar.update(self._task, completed=self._done, epoch=self._under_way())

    def _under_way(self) -> str:
        return self._epoch_of(min(self._done + 1, self._steps.stop))

    def on_log(self, run: Run, scalars: dict[str, float]) -> None:
        loss, top1, ips = (scalars[tag] for tag in ("train/loss", "train/top1", "perf/ips"))
        skips = scalars.get("optim/skipped_steps")
        skipped = f"  {skips:,.0f} skipped" if skips else ""
        self._show(run.step, f"loss {loss:.3f}  top-1 {top1:.1f}%  {ips:,.0f} images/s{skipped}")

    def on_evaluation(self, run: Run, scalars: dict[str, float]) -> None:
        line = f"{self._epoch_of(run.step)}  validation: loss {scalars['val/loss']:.3f}"
        scores = [f"{name} {scalars[tag]:.2f}%" for tag, name in self._scores.items() if tag in scalars]
        self._say("  ".join([line, *scores]))

    def on_audit(self, run: Run, report: Report, is_first: bool) -> None:
        if report.unproven:
            self._say(
                f"audit  inconclusive at step {run.step}: only zeros or overflows for {', '.join(report.unproven)}"
            )
        elif is_first:
            shares = ", ".join(f"{op} {worst.load:.0%}" for op, worst in sorted(report.worst().items()))
            self._say(f"audit  passed {len(report.findings)} comparisons with fp64. Share of each limit used: {shares}")

    def _say(self, line: str) -> None:
        self._console.print(printable_lines(line))

    def _show(self, step: int, status: str) -> None:
        if self._on_terminal:
            self._bar.update(self._task, description=status)
        else:
            per_step = (time.monotonic() - self._started) / (step - self._steps.start)
            left = timedelta(seconds=round(per_step * (self._steps.stop - step)))
            self._say(f"step {step}/{self._steps.stop}  {self._epoch_of(step)}  {status}  {left} left")

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()

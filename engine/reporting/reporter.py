"""Everything that a run tells its user. Only rank 0 reports."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from halfstep.engine.audit import Report
from halfstep.engine.reporting.callbacks import Callback, Run
from halfstep.engine.reporting.records import Records
from halfstep.engine.runtime.meter import Score
from halfstep.engine.runtime.text import Unfailing, printable_lines
from halfstep.engine.train_step.modes import keeping_modes


class RunProgress(Callback):
    """A bar on a terminal, and plain lines in a log."""

    def __init__(
        self, steps: range, epoch_of: Callable[[int], str] = lambda _: "", on_closed: Callable[[], object] = bool
    ) -> None:
        """`epoch_of` names the epoch of a step, counted from 1."""
        self._steps, self._epoch_of, self._done = steps, epoch_of, steps.start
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

    def say(self, line: str) -> None:
        self._console.print(printable_lines(line))

    def advance(self) -> None:
        if self._on_terminal:
            self._done += 1
            self._bar.update(self._task, completed=self._done, epoch=self._under_way())

    def _under_way(self) -> str:
        return self._epoch_of(min(self._done + 1, self._steps.stop))

    def on_log(self, run: Run, scalars: dict[str, float]) -> None:
        loss, top1, ips = (scalars[tag] for tag in ("train/loss", "train/top1", "perf/ips"))
        skipped = f"  {skips:,.0f} skipped" if (skips := scalars.get("optim/skipped_steps")) else ""
        self.show(run.step, f"loss {loss:.3f}  top-1 {top1:.1f}%  {ips:,.0f} images/s{skipped}")

    def on_evaluation(self, run: Run, scalars: dict[str, float]) -> None:
        line = f"{self._epoch_of(run.step)}  validation: loss {scalars['val/loss']:.3f}"
        names = {"val/top1": "top-1", "val/top5": "top-5", "val_ema/top1": "EMA top-1", "val/balanced_top1": "balanced"}
        self.say("  ".join([line, *(f"{name} {scalars[tag]:.2f}%" for tag, name in names.items() if tag in scalars)]))

    def show(self, step: int, status: str) -> None:
        if self._on_terminal:
            self._bar.update(self._task, description=status)
        else:
            per_step = (time.monotonic() - self._started) / (step - self._steps.start)
            left = timedelta(seconds=round(per_step * (self._steps.stop - step)))
            self.say(f"step {step}/{self._steps.stop}  {self._epoch_of(step)}  {status}  {left} left")

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()


class Reporter:
    """The silent reporter of the other ranks."""

    def __init__(self) -> None:
        self.run = Run()
        self.failure: BaseException | None = None  # the first that a callback raised

    def notify(self, point: str, step: int, *arguments: object) -> None: ...

    def say(self, line: str) -> None: ...

    def first_batch(self, pixels: Tensor) -> None: ...

    def step_done(self) -> None: ...

    def trained(self, step: int, scalars: dict[str, float]) -> None:
        self.notify("on_log", step, scalars)

    def evaluated(self, step: int, score: Score, ema: Score | None) -> None:
        self.notify("on_evaluation", step, score.scalars("val") | (ema.scalars("val_ema") if ema else {}))

    def saved(self, step: int) -> None:
        self.notify("on_save", step, self.run.folder / "checkpoints" / "last.pt")

    def confused(self, step: int, counts: Tensor, classes: list[str]) -> None: ...

    def audited(self, step: int, report: Report, *, is_first: bool = False) -> None: ...

    def damaged(self, faults: list[str], outcome: str) -> None: ...

    def curve_lengths(self) -> dict[str, int]:
        return {}

    def close(self) -> None: ...


class MainReporter(Reporter):
    """Tells the records, the console and then the user's callbacks."""

    def __init__(
        self,
        records: Records,
        steps: range,
        epochs: int,
        steps_per_epoch: int,
        callbacks: Sequence[Callback] = (),
        on_closed: Callable[[], object] = bool,
    ) -> None:
        super().__init__()
        self._records, self._epochs, self._steps_per_epoch = records, epochs, steps_per_epoch
        self._progress, self._callbacks = RunProgress(steps, self._epoch, on_closed), callbacks

    def notify(self, point: str, step: int, *arguments: object) -> None:
        self.run.step, self.run.epoch = step, step / self._steps_per_epoch
        for built_in in (self._records, self._progress):
            getattr(built_in, point)(self.run, *arguments)
        for callback in self._callbacks:
            try:
                with keeping_modes(self.run.model):  # a callback that tries the model will call eval()
                    getattr(callback, point)(self.run, *arguments)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # sys.exit() too. It is raised once the run has saved
                self.failure = self.failure or error
                self.run.stop()

    def say(self, line: str) -> None:
        self._progress.say(line)

    def first_batch(self, pixels: Tensor) -> None:
        self._records.add_images(pixels)

    def step_done(self) -> None:
        self._progress.advance()

    def confused(self, step: int, counts: Tensor, classes: list[str]) -> None:
        self._records.add_confusion(step, counts, classes)

    def audited(self, step: int, report: Report, *, is_first: bool = False) -> None:
        if step == 0 or not is_first:  # the step that a run resumes at may be logged already
            self._records.add_scalars(step, step / self._steps_per_epoch, report.scalars())
        if report.unproven:
            self.say(f"audit  inconclusive at step {step}: only zeros or overflows for {', '.join(report.unproven)}")
        elif is_first:
            shares = ", ".join(f"{op} {worst.load:.0%}" for op, worst in sorted(report.worst().items()))
            self.say(f"audit  passed {len(report.findings)} comparisons with fp64. Share of each limit used: {shares}")

    def damaged(self, faults: list[str], outcome: str) -> None:
        for fault in faults:
            self.say(f"warning: damaged and {outcome}: {fault}")

    def curve_lengths(self) -> dict[str, int]:
        return self._records.lengths()

    def close(self) -> None:
        self._progress.close()
        self._records.close()

    def _epoch(self, step: int) -> str:
        return f"epoch {(step - 1) // self._steps_per_epoch + 1}/{self._epochs}"

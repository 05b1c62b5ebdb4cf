"""Progress for a person: a bar on a terminal, plain lines in a log."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from halfstep.engine.runtime.text import printable_lines


class RunProgress:
    def __init__(self, steps: range) -> None:
        self._steps = steps
        self._started = time.monotonic()
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._on_terminal = sys.stdout.isatty() and self._console.is_interactive
        self._bar = Progress(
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
        self._task = self._bar.add_task("starting", total=steps.stop, completed=steps.start)
        if self._on_terminal:
            self._bar.start()

    def say(self, line: str) -> None:
        self._console.print(printable_lines(line))

    def advance(self) -> None:
        if self._on_terminal:
            self._bar.advance(self._task)

    def show(self, step: int, status: str) -> None:
        if self._on_terminal:
            self._bar.update(self._task, description=status)
        else:
            per_step = (time.monotonic() - self._started) / (step - self._steps.start)
            left = timedelta(seconds=round(per_step * (self._steps.stop - step)))
            self.say(f"step {step}/{self._steps.stop}  {status}  {left} left")

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()

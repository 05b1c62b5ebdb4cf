"""Runs each task in its own process, so that a crash or a hang affects only that task."""

import re
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from halfstep.scripts.processes import ROOT, SKIPPED_EXIT_CODE, Process

LEAST_SHARE = 0.25  # a task is not started with less of its budget than this
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Failure): .+", re.MULTILINE)

Status = Literal["passed", "failed", "skipped", "incomplete"]


@dataclass(frozen=True)
class Task:
    name: str
    command: Callable[[float], Sequence[str]]  # given the seconds that it may take
    budget: float  # seconds
    is_timed: bool = False  # a benchmark, which needs the machine to itself
    is_essential: bool = False  # it gets its budget, even past the deadline


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Status
    summary: str
    seconds: float = 0.0
    output: str = ""


def run_tasks(tasks: Sequence[Task], folder: Path, deadline: float, side_by_side: int) -> Generator[Verdict]:
    """Starts the tasks in order, and yields their verdicts as they come. `deadline` is on time.monotonic()."""
    waiting = deque(tasks)
    running: list[_Running] = []

    def has_room_for(task: Task) -> bool:
        alone = task.is_timed or any(each.task.is_timed for each in running)
        return len(running) < (1 if alone else side_by_side)

    try:
        while waiting or running:
            while waiting and has_room_for(waiting[0]):
                task = waiting.popleft()
                seconds = task.budget if task.is_essential else min(task.budget, deadline - time.monotonic())
                if seconds < LEAST_SHARE * task.budget:
                    yield Verdict(task.name, "incomplete", "not started: no time was left")
                else:
                    running.append(_Running(task, seconds, folder / f"{task.name}.log"))
            time.sleep(0.05)
            for each in list(running):
                if verdict := each.poll():
                    running.remove(each)
                    yield verdict
    finally:
        for each in running:
            each.process.kill()


class _Running:
    def __init__(self, task: Task, seconds: float, log: Path) -> None:
        self.task, self._seconds, self._log = task, seconds, log
        self._began = time.monotonic()
        env = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUTF8": "1", "COLUMNS": "100"}
        with log.open("wb") as output:
            self.process = Process(task.command(seconds), env=env, cwd=ROOT, stdout=output, stderr=output)

    def poll(self) -> Verdict | None:
        code, elapsed = self.process.poll(), time.monotonic() - self._began
        if code is None and elapsed < self._seconds:
            return None
        self.process.kill()
        output = self._log.read_text("utf-8", errors="replace").rstrip()
        return Verdict(self.task.name, *self._judge(code, output), round(elapsed, 1), output)

    def _judge(self, code: int | None, output: str) -> tuple[Status, str]:
        last_line = output.rpartition("\n")[2]
        if code is None and self._seconds < self.task.budget:
            return "incomplete", "stopped: no time was left"
        if code is None:
            return "failed", f"still running after its {self._seconds:.0f} s"
        if code < 0:
            return "failed", f"killed by signal {-code} ({signal.strsignal(-code)})"
        if code == SKIPPED_EXIT_CODE:
            return "skipped", last_line
        if code and self.task.is_timed:  # its output ends in a table's notes, not in a verdict
            return "failed", f"ended with code {code}"
        if code:  # CUDA's errors end in lines of general advice
            exceptions = _EXCEPTION.findall(output)
            return "failed", exceptions[-1] if exceptions else last_line
        return "passed", last_line

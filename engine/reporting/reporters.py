"""Everything that a run tells goes to one list: its records, its console and the user's callbacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep.engine.audit import Report
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.reporting.callbacks import Callback, Run
from halfstep.engine.train_step.modes import keeping_modes


class Reporter(Callback):
    """A callback of halfstep's own, which hears more than a user's."""

    def on_message(self, run: Run, line: str) -> None: ...

    def on_step(self, run: Run) -> None: ...

    def on_first_batch(self, run: Run, pixels: Tensor) -> None: ...

    def on_confusion(self, run: Run, counts: Tensor, classes: Sequence[str]) -> None: ...

    def on_audit(self, run: Run, report: Report, is_first: bool) -> None: ...

    def close(self) -> None: ...


class UserCallback(Reporter):
    """Keeps a user's callback from costing the run anything. What it raises is raised once the run has saved."""

    def __init__(self, callback: Callback, failures: list[BaseException]) -> None:
        self._callback, self._failures = callback, failures

    def on_start(self, run: Run) -> None:
        self._call("on_start", run)

    def on_log(self, run: Run, scalars: dict[str, float]) -> None:
        self._call("on_log", run, scalars)

    def on_evaluation(self, run: Run, scalars: dict[str, float]) -> None:
        self._call("on_evaluation", run, scalars)

    def on_save(self, run: Run, path: Path) -> None:
        self._call("on_save", run, path)

    def on_end(self, run: Run, result: dict[str, Any] | None) -> None:
        self._call("on_end", run, result)

    def _call(self, hook: str, run: Run, *arguments: object) -> None:
        try:
            with keeping_modes(run.model):  # a callback that tries the model will call eval()
                getattr(self._callback, hook)(run, *arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() too
            self._failures.append(error)
            run.stop()


class Reporters:
    """The list is empty on every rank but the first."""

    def __init__(self, run: Run, state: RunState, steps_per_epoch: int, reporters: Sequence[Reporter]) -> None:
        self.run, self._state, self._steps_per_epoch, self._reporters = run, state, steps_per_epoch, reporters

    def notify(self, hook: str, *arguments: object) -> None:
        """`hook` is a method of Reporter."""
        self.run.step = self._state.step
        self.run.epoch = self._state.step / self._steps_per_epoch
        for reporter in self._reporters:
            getattr(reporter, hook)(self.run, *arguments)

    def say(self, line: str) -> None:
        self.notify("on_message", line)

    def warn_of_damage(self, faults: list[str], outcome: str) -> None:
        for fault in faults:
            self.say(f"warning: damaged and {outcome}: {fault}")

    def close(self) -> None:
        for reporter in reversed(self._reporters):
            reporter.close()

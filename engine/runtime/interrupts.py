"""Requests to stop: signals, a time limit, a closed output, and the death of the launcher."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from halfstep.data.waiting import STOP_SIGNALS

TIME_LIMIT = 1000  # a stop reason that cannot collide with a signal number
ORPHAN_GRACE_SECONDS = 30


@dataclass
class Interrupts:
    deadline: float | None  # on time.monotonic()
    received: int = 0
    _had_ctrl_c: bool = False

    def reason(self) -> int:
        """Why this rank wants to stop: a signal's number or TIME_LIMIT, or 0 if it does not."""
        return self.received or (TIME_LIMIT if self.deadline is not None and time.monotonic() >= self.deadline else 0)

    @contextmanager
    def caught(self, on_signal: Callable[[], object] = bool) -> Iterator[None]:
        """Inside, a signal only sets `received` and calls `on_signal`. A second Ctrl-C stops at once."""
        handler = partial(self._receive, on_signal)
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # under nohup
                        restore.callback(signal.signal, number, signal.signal(number, handler))
            if "TORCHELASTIC_RUN_ID" in os.environ:
                finished = threading.Event()
                restore.callback(finished.set)
                threading.Thread(target=self._watch_launcher, args=(finished,), daemon=True).start()
            yield

    def output_closed(self) -> None:
        self.received = self.received or signal.SIGPIPE

    def _receive(self, on_signal: Callable[[], object], number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                raise KeyboardInterrupt
            self._had_ctrl_c = True
        self.received = number
        on_signal()

    def _watch_launcher(self, finished: threading.Event) -> None:
        """Stops this rank if torchrun dies. Each rank has its own session, so it would otherwise keep training."""
        while os.getppid() == _LAUNCHER:
            if finished.wait(0.2):
                return
        self.received = signal.SIGHUP
        if not finished.wait(ORPHAN_GRACE_SECONDS):  # stuck in a collective with a rank that has gone
            os._exit(128 + signal.SIGHUP)


_LAUNCHER = os.getppid()


def describe(reason: int) -> str:
    if reason == TIME_LIMIT:
        return "run.time_limit_minutes"
    is_orphan = reason == signal.SIGHUP and "TORCHELASTIC_RUN_ID" in os.environ
    return "the launcher's death" if is_orphan else signal.Signals(reason).name

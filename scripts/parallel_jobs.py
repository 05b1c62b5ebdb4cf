"""Runs a sweep's jobs side by side, each in a process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import connection
from multiprocessing.process import BaseProcess

from joblib import cpu_count

from halfstep.data.waiting import POLL_SECONDS, STOP_SIGNALS
from halfstep.engine.config.cli import plain_errors
from halfstep.engine.runtime.interrupts import Interrupts
from halfstep.scripts.processes import end_with


class ParallelJobs:
    """A job's death ends no other. A signal to this process, or its death, makes them all save and stop."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._running: list[BaseProcess] = []
        self._interrupts, self._handlers = Interrupts(deadline=None), ExitStack()
        self._handlers.enter_context(self._interrupts.caught(self._stop_all))

    def start(self, job: Callable[[], object]) -> bool:
        """Waits for room. Returns False, with nothing started, once a signal has come."""
        self._wait_for(self._at_once - 1)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # so that none falls between check and start
        try:
            if self._interrupts.received:
                return False
            # Hydra's state cannot be sent to a new process, and this one has not loaded torch, so it is safe to fork.
            process = multiprocessing.get_context("fork").Process(target=self._run, args=(job, os.getpid(), mask))
            process.start()
            self._running.append(process)
            return True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def join(self) -> int:
        """Waits for every job. Returns the signal that stopped them, or 0."""
        with self._handlers:
            self._wait_for(0)
        return self._interrupts.received

    def _wait_for(self, at_most: int) -> None:
        while len(self._running) > at_most:
            connection.wait([process.sentinel for process in self._running], POLL_SECONDS)
            self._running = [process for process in self._running if process.is_alive()]

    def _stop_all(self) -> None:
        for process in self._running:
            process.terminate()  # never SIGINT: the terminal has sent them one, and a second would stop them unsaved

    def _run(self, job: Callable[[], object], parent: int, mask: set[int | signal.Signals]) -> None:
        self._handlers.close()
        end_with(parent)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cpu_count() // self._at_once)))
        with plain_errors():
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            job()

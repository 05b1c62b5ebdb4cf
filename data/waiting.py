"""Waits for data that may never come, such as a read from a stalled mount."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing.names import quoted

P = ParamSpec("P")
T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
POLL_SECONDS = 0.5
STOP_SECONDS = 3  # that a batch still gets once the run has been asked to stop
PROBE_SECONDS = 2

_applied: ContextVar["Timeout | None"] = ContextVar("timeout", default=None)
_running: ContextVar["Background[Any] | None"] = ContextVar("task", default=None)


class _Stalled(Exception):
    """Not a DataError until it leaves `applied`, so that no reader takes it for a reason to try something else."""


class _Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes a dataset's `except Exception`."""


@dataclass
class Timeout:
    seconds: float
    setting: str = "data.timeout_seconds"
    is_stopping: Callable[[], object] = bool
    _is_reading_here: bool = False

    def wait_for(self, poll: Callable[[], T | None], reader: str, culprit: Callable[[], str | None]) -> T:
        """`poll` waits for POLL_SECONDS. Polls are counted, not timed, so a suspended job has not waited."""
        waited = 0.0
        while (arrived := poll()) is None:
            waited += POLL_SECONDS
            if waited >= self.seconds or (waited >= STOP_SECONDS and self.is_stopping()):
                stuck = culprit()
                raise DataError(
                    f"{reader} has given nothing for {waited:g} seconds{f': reading {stuck} hangs' if stuck else ''}."
                    f"\nCheck the disk or the mount. If it is only slow, raise {self.setting}={self.seconds:g}."
                )
        return arrived

    def read(self, action: Callable[[], T], split: Split, samples: list[int]) -> T:
        """Calls `action`, which reads those samples, in this process."""
        task = Background(action)
        self.wait_for(lambda: task.ends_within(POLL_SECONDS) or None, "the loader", partial(stuck_file, split, samples))
        return task.future.result()

    def read_here(self, action: Callable[[], T]) -> T:
        """Calls `action` in this thread, where no limit can apply, but `interrupt` can end it."""
        try:
            try:
                self._is_reading_here = True
                return action()
            finally:
                self._is_reading_here = False
        except _Interrupted:
            raise DataError("the dataset was interrupted while it read an item.") from None

    def interrupt(self) -> None:
        """For the handler of a stop signal, after which Python would otherwise go back into a read that hangs."""
        if self._is_reading_here:
            self._is_reading_here = False
            raise _Interrupted

    def _watch(self, action: Callable[[], T]) -> T:
        """Calls `action`, which may take any time, as indexing does. The limit is on how long it stands still."""
        task = Background(action)
        try:
            while not task.future.done():
                self.wait_for(lambda: task.gets_on_within(POLL_SECONDS) or None, "the disk", task.path_in_use)
        except DataError as error:
            raise _Stalled(*error.args) from None
        except KeyboardInterrupt:
            task.is_cancelled = True
            task.ends_within(PROBE_SECONDS)  # Python aborts if it exits while a thread is in pyarrow
            raise
        return task.future.result()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, it watches the functions that are marked as `watched`."""
        token = _applied.set(self)
        try:
            yield
        except _Stalled as error:
            raise DataError(*error.args) from None
        finally:
            _applied.reset(token)


def watched(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that reads a dataset's files. It may be abandoned, so it must hold no lock."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        action = partial(function, *args, **kwargs)
        return timeout._watch(action) if (timeout := _applied.get()) else action()

    return call


def raise_if_cancelled() -> None:
    """Long `watched` work calls this between files, so that Ctrl-C ends it too."""
    task = _running.get()
    if task and task.is_cancelled:
        raise CancelledError


class Background(Generic[T]):
    """No signal handler can run in a thread that is stuck in a read. An executor would wait for that thread at exit."""

    def __init__(self, action: Callable[[], T]) -> None:
        self.future, self._clock = Future[T](), Future[int]()
        self.is_cancelled = False
        self._thread = threading.Thread(target=self._work, args=[action], daemon=True)
        self._thread.start()

    def _work(self, action: Callable[[], T]) -> None:
        _running.set(self)
        try:
            self._clock.set_result(time.pthread_getcpuclockid(threading.get_ident()))
            self.future.set_result(action())
        except BaseException as error:
            self.future.set_exception(error)

    def ends_within(self, seconds: float) -> bool:
        return bool(wait([self.future], seconds).done)

    def gets_on_within(self, seconds: float) -> bool:
        """A thread that waits in a read uses no processor time at all."""
        try:
            used = time.clock_gettime_ns(self._clock.result())
            return self.ends_within(seconds) or time.clock_gettime_ns(self._clock.result()) > used
        except OSError:  # the clock has ended with its thread
            return True

    def path_in_use(self) -> str | None:
        """The innermost path on its stack, which spares every reader from recording what it opens."""
        top = sys._current_frames().get(self._thread.ident or 0)
        for frame, _ in traceback.walk_stack(top) if top else ():
            variables = dict(frame.f_locals)
            if frame.f_code is Split.read.__code__:
                return str(variables["self"].name(variables["sample"]))
            if paths := [value for value in variables.values() if isinstance(value, Path)]:
                return quoted(str(paths[0]))
        return None


def stuck_file(split: Split | None, samples: list[int]) -> str | None:
    """Reads the late batch's files again, which spares the workers from recording each file that they open."""
    if not split:
        return None

    def read_all() -> None:
        for sample in samples:
            with suppress(OSError):
                split.read(sample)

    task = Background(read_all)
    return None if task.ends_within(PROBE_SECONDS) else task.path_in_use()

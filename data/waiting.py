"""Waits for data that may never come, such as a read from a stalled mount."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from halfstep.data.errors import DataError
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

    def wait_for(self, poll: Callable[[], T | None], reader: str, stuck_file: Callable[[], object]) -> T:
        """`poll` waits for POLL_SECONDS. Polls are counted, not timed, so a suspended job has not waited."""
        waited = 0.0
        while (arrived := poll()) is None:
            waited += POLL_SECONDS
            if waited >= self.seconds or (waited >= STOP_SECONDS and self.is_stopping()):
                path = stuck_file()
                cause = f": reading {quoted(str(path))} hangs" if path else ""
                raise DataError(
                    f"{reader} has given nothing for {waited:g} seconds{cause}."
                    f"\nCheck the disk or the mount. If it is only slow, raise {self.setting}={self.seconds:g}."
                )
        return arrived

    def read(self, action: Callable[[], T]) -> T:
        """Calls `action`, which reads a batch, in another thread of this process."""
        task = Background(action)
        self.wait_for(lambda: task.ends_within(POLL_SECONDS) or None, "the loader", lambda: task.path)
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

    def _watch(self, action: Callable[[], T], path: Path | None) -> T:
        """Calls `action`, which may take any time, as indexing does. The limit is on how long it stands still."""
        task = Background(action, path)
        try:
            while not task.future.done():
                self.wait_for(lambda: task.gets_on_within(POLL_SECONDS) or None, "the disk", lambda: task.path)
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
    """For a function that reads a dataset's files. It may be abandoned, so it must hold no lock.

    If it hangs, the message names the last path given to `note_reading`, or else the path that it was called on.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        timeout = _applied.get()
        if timeout is None:
            return function(*args, **kwargs)
        paths = (each for each in (getattr(function, "__self__", None), *args) if isinstance(each, Path))
        return timeout._watch(partial(function, *args, **kwargs), next(paths, None))

    return call


def note_reading(path: str | Path) -> None:
    """Call before touching a file, so that it can be named if that hangs."""
    if task := _running.get():
        task.path = path


def raise_if_cancelled() -> None:
    """Long `watched` work calls this between files, so that Ctrl-C ends it too."""
    task = _running.get()
    if task and task.is_cancelled:
        raise CancelledError


class Background(Generic[T]):
    """No signal handler can run in a thread that is stuck in a read. An executor would wait for that thread at exit."""

    def __init__(self, action: Callable[[], T], path: str | Path | None = None) -> None:
        self.future, self._clock = Future[T](), Future[int]()
        self.path = path  # the file that it is reading
        self.is_cancelled = False
        threading.Thread(target=self._work, args=[action], daemon=True).start()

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

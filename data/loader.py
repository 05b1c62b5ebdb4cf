"""Loads batches in worker processes, ahead of the step that needs them.

Each batch in flight has a slot of its own: shared memory for its pixels, and a pipe for the rest. Workers share no
queue and no lock, so one that dies or stops holds up nothing else. The caller's thread never touches a pipe: it waits,
with a limit, for a thread that does. A worker's slots form a ring, from which a GPU copies unresized crops directly.
"""

import atexit
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch

from halfstep.data.batches import BatchSource, Loaded, TrainImages
from halfstep.data.crop_buffer import capacity
from halfstep.data.errors import DataError, WorkerDied
from halfstep.data.sampler import Request
from halfstep.data.slot import Slot
from halfstep.data.waiting import POLL_SECONDS, PROBE_SECONDS, STOP_SIGNALS, Background, Timeout

PREFETCH = 2  # batches that each worker may be ahead

_FORK = multiprocessing.get_context("fork")  # so that workers share the index and the slots with this process


def load_batches(
    source: BatchSource,
    requests: Iterable[Request],
    batch_size: int,
    *,
    workers: int = 0,
    pinned: bool = False,
    copy_stream: torch.cuda.Stream | None = None,
    timeout: Timeout | None = None,
) -> Generator[Loaded]:
    """One batch of at most `batch_size` for each request, in order. The workers end when the generator does.

    With `copy_stream`, a CropBuffer is only lent: queue its copy on that stream before asking for the next batch.
    """
    if workers:
        timeout = timeout or Timeout(np.inf)
        yield from _from_workers(source, requests, batch_size, workers, pinned, copy_stream, timeout)
        return
    split = getattr(source, "split", None)
    for request in requests:
        load = partial(source.load, request)
        if not timeout:
            batch, damaged = load()
        elif split:
            batch, damaged = timeout.read(load)
        else:  # a user's dataset may hold a connection that is tied to this thread
            batch, damaged = timeout.read_here(load)
        yield Loaded(batch.pin_memory() if pinned else batch, damaged)


def _from_workers(
    source: BatchSource,
    requests: Iterable[Request],
    batch_size: int,
    count: int,
    pinned: bool,
    copy_stream: torch.cuda.Stream | None,
    timeout: Timeout,
) -> Generator[Loaded]:
    gpu = torch.cuda.current_device() if pinned else None
    with _started(source, batch_size, count, copy_stream) as workers:
        fetches = (
            (worker, request, *worker.fetch(request, gpu))
            for worker, request in zip(itertools.cycle(workers), requests)
        )
        in_flight = deque(itertools.islice(fetches, count * PREFETCH))
        while in_flight:
            worker, request, slot, task = in_flight.popleft()
            reader = f"loader worker {workers.index(worker)} (process {worker.process.pid})"
            loaded = timeout.wait_for(partial(worker.poll, task), reader, partial(_stuck_file, source, request))
            with slot.lending(loaded.batch):
                yield loaded
            in_flight.extend(itertools.islice(fetches, 1))  # into the slot that has just been emptied


def _stuck_file(source: BatchSource, request: Request) -> str | None:
    """Reads a late batch's files again in this process, since a worker that hangs cannot say which it is on."""
    split = source.split_for(request) if isinstance(source, TrainImages) else getattr(source, "split", None)
    if not split:
        return None

    def read_all() -> None:
        for sample in request.samples:
            with suppress(OSError):
                split.read(sample)

    task = Background(read_all)
    return None if task.ends_within(PROBE_SECONDS) else str(task.path)


@contextmanager
def _started(
    source: BatchSource, batch_size: int, count: int, copy_stream: torch.cuda.Stream | None
) -> Iterator[list["_Worker"]]:
    workers: list[_Worker] = []

    def stop() -> None:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.join()

    with ExitStack() as cleanup:
        cleanup.callback(atexit.unregister, stop)
        cleanup.callback(stop)
        atexit.register(stop)  # for a generator that is never closed
        # Workers keep these blocked: they reach every process of a job, and the trainer must finish its step.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for _ in range(count):
                workers.append(_Worker(source, batch_size, copy_stream))
        except OSError as error:
            raise DataError(
                f"cannot start {count} loader workers: {error.strerror}.\n"
                "Lower data.workers, or check ulimit -n, ulimit -u and the free memory."
            ) from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for worker in workers:
            for slot in worker.slots:
                cleanup.callback(slot.unpin)
        yield workers


class _Worker:
    def __init__(self, source: BatchSource, batch_size: int, copy_stream: torch.cuda.Stream | None) -> None:
        # Room for any crops, which is more than the float32 images of a user's dataset take.
        self.slots = [Slot(capacity(batch_size, source.size), copy_stream) for _ in range(PREFETCH)]
        ours, theirs = zip(*(_FORK.Pipe() for _ in range(PREFETCH)), strict=True)
        self.process = _FORK.Process(target=_serve, args=(source, theirs, self.slots), daemon=True)
        self.process.start()
        for pipe in theirs:
            pipe.close()
        self._ring = itertools.cycle(zip(ours, self.slots, strict=True))
        self._tasks = deque[Background[Loaded | None]](maxlen=PREFETCH)

    def fetch(self, request: Request, gpu: int | None) -> tuple[Slot, Background[Loaded | None]]:
        """At most PREFETCH may be under way. The batch is pinned for `gpu`, if that is given."""
        pipe, slot = next(self._ring)
        task = Background(partial(_fetch, request, pipe, slot, gpu))
        self._tasks.append(task)
        return slot, task

    def poll(self, task: Background[Loaded | None]) -> Loaded | None:
        if task.ends_within(POLL_SECONDS):
            if loaded := task.future.result():
                return loaded
            self.process.join(POLL_SECONDS)  # a process closes its pipes a moment before it ends
        code = self.process.exitcode
        if code is None:
            return None
        how = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        advice = " Out of memory? Then lower data.workers." if code == -signal.SIGKILL else ""
        raise WorkerDied(f"a loader worker {how}.{advice}")

    def join(self) -> None:
        """With a limit, since even a killed process may stay in a read from a stalled mount."""
        self.process.join(POLL_SECONDS)
        for task in self._tasks:
            task.ends_within(POLL_SECONDS)


def _fetch(request: Request, pipe: Connection, slot: Slot, gpu: int | None) -> Loaded | None:
    """Returns None if the worker has ended."""
    if gpu is not None:
        torch.cuda.set_device(gpu)  # or this thread would take memory on the first card
    slot.wait_until_free()
    try:
        pipe.send(request)
        reply = pipe.recv()
    except (OSError, EOFError):
        return None
    if isinstance(reply, DataError):
        raise reply
    contents, damaged = reply
    return Loaded(slot.take(contents, pinned=gpu is not None), damaged)


def _serve(source: BatchSource, pipes: Iterable[Connection], slots: list[Slot]) -> None:
    """A worker's whole life."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    for pipe, slot in itertools.cycle(zip(pipes, slots, strict=True)):
        request = pipe.recv()
        try:
            batch, damaged = source.load(request, torch.from_numpy(slot.memory))
        except DataError as error:
            pipe.send(error)
        else:
            pipe.send((slot.put(batch), damaged))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)

"""Loads batches in worker processes, ahead of the step that needs them.

Each batch in flight has a slot of its own: shared memory for its pixels, and a pipe for the rest. Workers share no
queue and no lock, so one that dies or stops holds up nothing else. The caller's thread never touches a pipe: it waits,
with a limit, for a thread that does.
"""

import atexit
import itertools
import mmap
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batches import Batch, BatchSource, Loaded
from halfstep.data.errors import DataError, WorkerDied
from halfstep.data.index import Split
from halfstep.data.sampler import Request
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
    timeout: Timeout | None = None,
) -> Generator[Loaded]:
    """One batch of at most `batch_size` for each request, in order. The workers end when the generator does."""
    if workers:
        yield from _from_workers(source, requests, batch_size, workers, pinned, timeout or Timeout(np.inf))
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
        yield Loaded(Batch(*(tensor.pin_memory() for tensor in batch)) if pinned else batch, damaged)


def _from_workers(
    source: BatchSource, requests: Iterable[Request], batch_size: int, count: int, pinned: bool, timeout: Timeout
) -> Generator[Loaded]:
    gpu = torch.cuda.current_device() if pinned else None
    split = getattr(source, "split", None)
    with _started(source, batch_size, count) as workers:
        fetches = (
            (worker, request, worker.fetch(request, gpu)) for worker, request in zip(itertools.cycle(workers), requests)
        )
        in_flight = deque(itertools.islice(fetches, count * PREFETCH))
        while in_flight:
            worker, request, task = in_flight.popleft()
            reader = f"loader worker {workers.index(worker)} (process {worker.process.pid})"
            loaded = timeout.wait_for(partial(worker.poll, task), reader, partial(_stuck_file, split, request.samples))
            in_flight.extend(itertools.islice(fetches, 1))  # into the slot that has just been emptied
            yield loaded


def _stuck_file(split: Split | None, samples: list[int]) -> str | None:
    """Reads a late batch's files again in this process, since a worker that hangs cannot say which it is on."""
    if not split:
        return None

    def read_all() -> None:
        for sample in samples:
            with suppress(OSError):
                split.read(sample)

    task = Background(read_all)
    return None if task.ends_within(PROBE_SECONDS) else str(task.path)


@contextmanager
def _started(source: BatchSource, batch_size: int, count: int) -> Iterator[list["_Worker"]]:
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
                workers.append(_Worker(source, batch_size))
        except OSError as error:
            raise DataError(
                f"cannot start {count} loader workers: {error.strerror}.\n"
                "Lower data.workers, or check ulimit -n, ulimit -u and the free memory."
            ) from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield workers


class _Reply(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    pixels: np.ndarray | None  # only those that do not fit into the slot
    labels: np.ndarray
    damaged: dict[int, str]


class _Worker:
    def __init__(self, source: BatchSource, batch_size: int) -> None:
        # Room for the float32 images of a user's dataset. Pages that are never written take no memory.
        length = batch_size * source.size * source.size * 3 * 4
        memories = [np.frombuffer(mmap.mmap(-1, length), np.uint8) for _ in range(PREFETCH)]
        ours, theirs = zip(*(_FORK.Pipe() for _ in range(PREFETCH)), strict=True)
        self.process = _FORK.Process(target=_serve, args=(source, theirs, memories), daemon=True)
        self.process.start()
        for pipe in theirs:
            pipe.close()
        self._slots = itertools.cycle(zip(ours, memories, strict=True))
        self._tasks = deque[Background[Loaded | None]](maxlen=PREFETCH)

    def fetch(self, request: Request, gpu: int | None) -> Background[Loaded | None]:
        """At most PREFETCH may be under way. The batch is pinned for `gpu`, if that is given."""
        task = Background(partial(_fetch, request, *next(self._slots), gpu))
        self._tasks.append(task)
        return task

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


def _fetch(request: Request, pipe: Connection, memory: np.ndarray, gpu: int | None) -> Loaded | None:
    """Returns None if the worker has ended."""
    try:
        pipe.send(request)
        reply = pipe.recv()
    except (OSError, EOFError):
        return None
    if isinstance(reply, DataError):
        raise reply
    if gpu is not None:
        torch.cuda.set_device(gpu)  # or this thread would take memory on the first card
    pixels = np.ndarray(reply.shape, reply.dtype, memory) if reply.pixels is None else reply.pixels
    return Loaded(Batch(_copied(pixels, gpu is not None), _copied(reply.labels, gpu is not None)), reply.damaged)


def _copied(array: np.ndarray, pinned: bool) -> Tensor:
    tensor = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=pinned)
    np.copyto(tensor.numpy(), array)  # torch's copy would start a pool of threads
    return tensor


def _serve(source: BatchSource, pipes: Iterable[Connection], memories: list[np.ndarray]) -> None:
    """A worker's whole life."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    for pipe, memory in itertools.cycle(zip(pipes, memories, strict=True)):
        request = pipe.recv()
        try:
            pipe.send(_load_into(memory, source, request))
        except DataError as error:
            pipe.send(error)


def _load_into(memory: np.ndarray, source: BatchSource, request: Request) -> _Reply:
    batch, damaged = source.load(request, torch.from_numpy(memory))
    pixels, labels = batch.pixels.detach().numpy(), batch.labels.numpy()
    if pixels.nbytes > memory.nbytes:
        return _Reply(pixels.shape, pixels.dtype, pixels, labels, damaged)
    if not np.may_share_memory(pixels, memory):
        np.ndarray(pixels.shape, pixels.dtype, memory)[...] = pixels
    return _Reply(pixels.shape, pixels.dtype, None, labels, damaged)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)

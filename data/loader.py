"""Loads batches in worker processes, ahead of the step that needs them."""

import shutil
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef, fd_id, shared_cache
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from halfstep.data.batches import Batch, BatchSource, Loaded
from halfstep.data.errors import DataError, WorkerDied
from halfstep.data.sampler import Request

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PREFETCH = 2  # batches that each worker may be ahead
DYING_SECONDS = 2  # a process closes its sockets a moment before it is seen to have ended
SHARED_MEMORY = Path("/dev/shm")


def load_batches(
    source: BatchSource, requests: Iterable[Request], batch_size: int, *, workers: int = 0, pinned: bool = False
) -> Generator[Loaded]:
    """One batch of at most `batch_size` for each request, in order. The workers end when the generator does."""
    # Workers write straight into a ring of shared slots. Fresh shared memory for each batch would have to be
    # faulted in, page by page, in the worker and again here.
    ring = _shared_bytes(_slots(workers), _batch_bytes(batch_size, source.size)) if workers else None
    loader = DataLoader(
        _Requests(source, ring),
        batch_size=None,
        sampler=enumerate(requests),
        num_workers=workers,
        prefetch_factor=PREFETCH if workers else None,
        # Forked workers share the index with this process. From Python 3.14 on they would each be sent a copy.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=pinned,
        generator=torch.Generator(),  # so that loading draws nothing from the global generator
    )
    with _started(loader) as batches:
        for loaded in batches:
            if isinstance(loaded, DataError):
                raise loaded
            (pixels, labels), damaged = loaded
            in_ring = workers and not pinned  # pinning has made a copy already
            yield Loaded(Batch(pixels.clone() if in_ring else pixels, labels), damaged)


@contextmanager
def _started(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """Workers start with the stop signals blocked: those reach every process of a job, and the trainer needs its
    workers to finish the step. Since they ignore SIGTERM, they are killed on exit."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        batches: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not loader.num_workers:
        yield batches
        return
    # torch would raise for a dead worker from a SIGCHLD handler, in whatever code is running, a save or a fork
    # included. Without that, a death shows when its batch is asked for.
    signal_handling._remove_worker_pids(id(batches))
    batches._worker_pids_set = False
    try:
        yield batches
    except (OSError, EOFError, RuntimeError) as error:
        _raise_if_one_died(batches._workers, error)
        raise
    finally:
        batches._shutdown_workers()
        for worker in batches._workers:
            worker.kill()
            worker.join()


def _raise_if_one_died(workers: list[BaseProcess], symptom: Exception) -> None:
    """A batch is fetched from its worker over a socket. If the worker dies just then, torch reports a socket error."""
    ended = connection.wait([worker.sentinel for worker in workers], timeout=DYING_SECONDS)
    for worker in workers:
        if worker.sentinel in ended:
            worker.join()
            code = worker.exitcode or 0
            how = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            raise WorkerDied(f"a loader worker {how}. Out of memory? Then lower data.workers.") from symptom


def check_shared_memory(batch_size: int, sizes: Iterable[int], workers: int, ranks: int) -> None:
    """Call before loading: a worker that runs out of shared memory dies of a bus error."""
    needed = ranks * _slots(workers) * sum(_batch_bytes(batch_size, size) for size in sizes)
    if workers and SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise DataError(
            f"the loaders need {needed / 2**20:,.0f} MiB of shared memory, and {SHARED_MEMORY} has "
            f"{free / 2**20:,.0f} MiB free.\nGive it more (in Docker, --shm-size={needed // 2**30 + 1}g or "
            f"--ipc=host), or lower data.workers from {workers}."
        )


def _slots(workers: int) -> int:
    return workers * PREFETCH + 1  # handing over a batch sends out the next request, before that batch is copied


def _batch_bytes(batch_size: int, size: int) -> int:
    return batch_size * size * size * 3


def _shared_bytes(rows: int, length: int) -> Tensor:
    storage = torch.UntypedStorage._new_shared(rows * length)
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        # So that a batch from a worker is recognised as this memory, and is not mapped again.
        shared_cache[fd_id(storage._get_shared_fd())] = StorageWeakRef(storage)
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(rows, length)


@dataclass(frozen=True)
class _Requests(Dataset[Loaded | DataError]):
    source: BatchSource
    ring: Tensor | None

    def __getitem__(self, numbered: tuple[int, Request]) -> Loaded | DataError:
        number, request = numbered
        try:
            return self.source.load(request, None if self.ring is None else self.ring[number % len(self.ring)])
        except DataError as error:
            return error  # raised in a worker, its message would arrive buried in a traceback

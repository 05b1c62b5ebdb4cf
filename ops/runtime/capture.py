"""Captures work as a CUDA graph, and times it."""

import gc
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

Work = Callable[[], object]


class Recorder:
    """For devices without graphs: a replay just calls the work again. It lets a CPU run the graphed step's code."""

    @contextmanager
    def session(self) -> Iterator[None]:
        """Warm-up and capture both go inside. A session's graphs share memory, and replay in the order recorded."""
        yield

    @contextmanager
    def syncs_forbidden(self) -> Iterator[None]:
        """Inside, an operation that waits for the device raises, as it would break a capture."""
        yield

    def record(self, work: Work) -> Work:
        return work

    def warm_up_and_record(self, work: Work, warmups: int) -> Work:
        """The last warm-up call runs under `syncs_forbidden`."""
        with self.session():
            for left in reversed(range(warmups)):
                with nullcontext() if left else self.syncs_forbidden():
                    work()
            replay = self.record(work)
        return lambda: (replay(), work)  # keeps `work` alive, since it owns tensors that the graph points to


class CudaRecorder(Recorder):
    def __init__(self) -> None:
        # Not shared with another recorder: destroying a graph frees its stream's cuBLAS workspace, whoever uses that.
        self._stream = torch.cuda.Stream()
        self._pool: Any = None

    @contextmanager
    def session(self) -> Iterator[None]:
        # Autograd and cuBLAS remember the stream that they first ran on, so the warm-up uses the capture's.
        self._pool = torch.cuda.graph_pool_handle()  # one backward pass may span a session's graphs
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # memory cached for another stream is of no use to this one
        try:
            with torch.cuda.stream(self._stream):  # torch.cuda.graph does not restore the stream if it fails
                yield
        finally:
            torch.cuda.synchronize()

    @contextmanager
    def syncs_forbidden(self) -> Iterator[None]:
        # A capture that fails half way can corrupt the allocator, so first check for the usual cause, a host sync.
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # The loader's pinning thread and NCCL's watchdog make calls of their own, which a global capture forbids.
        capturing = torch.cuda.graph(graph, self._pool, stream=self._stream, capture_error_mode="thread_local")
        with garbage_collector_paused(), capturing:  # freeing an earlier graph would invalidate this capture
            work()
        return graph.replay


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def recorder_for(device: torch.device) -> Recorder:
    return CudaRecorder() if device.type == "cuda" else Recorder()


def seconds_for(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return time.perf_counter() - began

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()  # with work still queued the host would get a head start, which hides its launch costs
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000

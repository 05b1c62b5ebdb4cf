"""A run's speed and memory, and how far the host may run ahead of the device."""

import ctypes
import platform
import re
import resource
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

WARMUP_STEPS = 3  # these start workers, tune cuDNN and build kernels, and are left out of the run's throughput
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Stopwatch:
    """Times windows of steps. Call `lap` just after a read from the device, when no work is still queued."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.earlier = [0.0, 0.0]  # `timed()` before a resume. Speed depends on the image size, so it all counts
        self._cold, self._warm = [0.0, 0.0], [0.0, 0.0]  # steps and seconds, during the warm-up and after it
        self.restart()

    def restart(self) -> None:
        self._started, self._steps, self._waited = time.perf_counter(), 0, 0.0

    @contextmanager
    def paused(self, device: torch.device) -> Iterator[None]:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the steps that are still queued belong to the lap
        paused_at = time.perf_counter()
        yield
        self._started += time.perf_counter() - paused_at

    def time_loading(self, steps: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for step in steps:
            self._waited += time.perf_counter() - asked
            self._steps += 1
            yield step
            asked = time.perf_counter()

    def lap(self) -> dict[str, float]:
        steps, seconds, waited = self._steps, time.perf_counter() - self._started, self._waited
        totals = self._cold if self._cold[0] < WARMUP_STEPS else self._warm
        totals[:] = totals[0] + steps, totals[1] + seconds
        self.restart()
        return {
            "perf/ips": steps * self.batch_size / seconds,
            "perf/batch_cost": seconds / steps,
            "perf/reader_cost": waited / steps,
        }

    @property
    def is_warm(self) -> bool:
        """Whether the last lap began after the warm-up."""
        return self._warm[0] > 0

    def timed(self) -> list[float]:
        """The steps after a warm-up, and their seconds."""
        return [before + since for before, since in zip(self.earlier, self._warm, strict=True)]

    def images_per_second(self) -> float:
        """Over the whole run after its warm-up, or over the warm-up if the run got no further."""
        steps, seconds = self.timed() if any(self.timed()) else self._cold
        return steps * self.batch_size / seconds


def paced(items: Iterable[T], device: torch.device, in_flight: int = 2) -> Iterator[T]:
    """Holds the host back once it has queued `in_flight` items' work, which bounds the batches held in memory."""
    queued: deque[torch.cuda.Event] = deque()
    for item in items:
        yield item
        if device.type == "cuda":
            queued.append(torch.cuda.current_stream(device).record_event())
            if len(queued) >= in_flight:
                queued.popleft().synchronize()


def peak_memory(device: torch.device) -> float:
    """In GiB: what torch reserved on a GPU, graphs' pools included, or the process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()


def hardware_of(device: torch.device, ranks: int) -> str:
    if device.type == "cuda":
        return f"{ranks} × {torch.cuda.get_device_name(device)}"
    return f"{ranks} × {torch.get_num_threads()} threads of {cpu_name()}"


def keep_freed_memory(keep: bool = True) -> None:
    """Stops glibc from returning large freed tensors to the OS, which makes every step page-fault its activations."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 2**16)  # or glibc's defaults
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 2**17)
        if not keep:
            libc.malloc_trim(0)

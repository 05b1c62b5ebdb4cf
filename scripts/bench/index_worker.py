"""What `bench index` and `bench copies` measure, each time in a new process. It must not import torch."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from halfstep.data.indexing.contents import Contents
from halfstep.data.indexing.copies import originals_of
from halfstep.data.readers import open_index
from halfstep.data.waiting import Timeout

T = TypeVar("T")


def in_new_process(work: Callable[[Path, Path], T], root: Path, cache: Path) -> T:
    # A fork server's children start small. Spawned ones would inherit this process's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, root, cache).result()


def time_opening(root: Path, cache: Path) -> tuple[float, int]:
    """Seconds, and the rise in this process's peak memory."""
    memory, start = _peak_bytes(), time.perf_counter()
    open_index(root, cache=cache, need=("train",))
    return time.perf_counter() - start, _peak_bytes() - memory


def time_finding_copies(root: Path, cache: Path) -> dict[str, float]:
    """Includes opening the cached index."""
    memory, start = _peak_bytes(), time.process_time()
    with Timeout(seconds=300).applied():
        index = open_index(root, cache=cache, need=())
        assert index.train
        assert index.val
        originals = originals_of(Contents(index.val, cache), Contents(index.train, cache))
    copies = int((originals >= 0).sum())
    return {"copies": copies, "cpu_seconds": time.process_time() - start, "peak_bytes": _peak_bytes() - memory}


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

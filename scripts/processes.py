"""What the benchmarks and checks that start processes on this machine share."""

import sys
from contextlib import suppress

import psutil

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SKIPPED_EXIT_CODE = 77


def family_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        first = psutil.Process(pid)
        return [first, *first.children(recursive=True)]
    return []


def kill_family(pid: int) -> None:
    """`pid` must not have been waited for, or it could be another process's by now."""
    stopped: set[psutil.Process] = set()
    while running := set(family_of(pid)) - stopped:  # or one could fork between being listed and being killed
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped |= running
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.kill()

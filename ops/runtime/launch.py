"""Every kernel is launched through here, so that launches can be recorded and counted."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]  # the kernel's constants, and num_warps


class KernelBuildError(RuntimeError):
    """Triton works on this machine, but cannot build or load this kernel for its card."""

    def __init__(self, kernel: Any, cause: Exception) -> None:
        self.module = kernel.fn.__module__.rpartition(".")[2]
        reason = str(cause).strip().rpartition("\n")[2] or type(cause).__name__
        super().__init__(f"Triton cannot build {kernel.fn.__name__}: {reason}")


_recordings: list[list[Launch]] = []
_dry = ContextVar("dry", default=False)


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collects the launches made inside. On `meta` tensors the real launchers run and their kernels do not."""
    launches: list[Launch] = []
    _recordings.append(launches)
    try:
        yield launches
    finally:
        _recordings.pop()


@contextmanager
def dry_run() -> Iterator[None]:
    """Launchers allocate their results and launch nothing, as torch.compile needs for its shape inference."""
    token = _dry.set(True)
    try:
        yield
    finally:
        _dry.reset(token)


def build_ahead(launches: Iterable[Launch], threads: int) -> None:
    """Compiles recorded launches in parallel, for the current device. A failure is raised at the real launch."""
    import triton

    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for each in launches:
            each.kernel.warmup(*each.args, grid=each.grid, **each.options)


def is_recording() -> bool:
    return bool(_recordings)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    if _dry.get():
        return
    for launches in _recordings:
        launches.append(Launch(kernel, grid, args, options))
    if device.type == "meta" or 0 in grid:
        return
    try:
        run_on(device, kernel, grid, *args, **options)
    except Exception as error:
        if _is_refused_for_this_card(error):
            raise KernelBuildError(kernel, error) from error
        raise


def run_on(device: torch.device, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, not on its arguments'
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)


def _is_refused_for_this_card(error: Exception) -> bool:
    """Any other error is a fault of ours or of the device, which a fallback would hide."""
    from triton.runtime.errors import OutOfResources, PTXASError

    is_failed_pass = isinstance(error, RuntimeError) and "PassManager::run failed" in str(error)
    return is_failed_pass or isinstance(error, OutOfResources | PTXASError)

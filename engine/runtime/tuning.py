"""Process-wide settings of torch and the allocator. They apply to the fused and the stock path alike."""

import ctypes
import os
import platform

import torch
import torch.utils.deterministic

from halfstep.engine.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process(config: Config, device: torch.device) -> None:
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports torch's compiler
        torch.use_deterministic_algorithms(config.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not config.deterministic
    torch.backends.cudnn.allow_tf32 = config.precision.name != "fp32"
    if device.type == "cpu":
        keep_freed_memory()


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, so every step faults its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

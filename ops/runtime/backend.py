"""Chooses which form of an op runs on a device."""

import functools
import importlib.util
import os
import warnings
from typing import Literal

import torch

from halfstep.ops.runtime.launch import is_recording

Backend = Literal["triton", "triton-interpreter", "portable"]

KERNEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_without_kernels: set[str] = set()
EVERY_OP = "*"


def backend_of(op: str, device: torch.device) -> Backend:
    """The form in which `op` ("loss", "accuracy", "optimizer", ...) runs on `device`."""
    if not _TRITON_INSTALLED:
        return "portable"
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cuda" and not is_interpreted and not torch.compiler.is_compiling():
        _try_triton_once(device)
    if op in _without_kernels or EVERY_OP in _without_kernels:
        return "portable"
    if device.type == "meta":
        return "triton" if is_recording() else "portable"
    if device.type in ("cpu", "cuda") and is_interpreted:
        return "triton-interpreter"
    return "triton" if device.type == "cuda" else "portable"  # ROCm devices are "cuda" too


@functools.cache
def _try_triton_once(device: torch.device) -> None:
    """Before any op has begun, so that none is left half done."""
    from halfstep.ops.kernels.probe import launch_nothing

    try:
        launch_nothing(device)
    except Exception as error:  # a missing compiler, a missing header and an unknown card each have a type of their own
        if "out of memory" in str(error):
            raise
        fall_back(EVERY_OP)
        cause = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
        warnings.warn(
            "halfstep's ops run in their slower portable form, since Triton cannot build kernels here. "
            f"It needs a C compiler and Python.h, as in Debian's gcc and python3-dev. It said: {cause}",
            stacklevel=1,
        )


def fall_back(op: str) -> None:
    """From now on `op` runs in portable form in this process."""
    _without_kernels.add(op)


def uses_kernels(op: str, device: torch.device) -> bool:
    return backend_of(op, device) != "portable"

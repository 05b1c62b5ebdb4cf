"""Chooses which form of an op runs on a device."""

import importlib.util
import os
from typing import Literal

import torch

from halfstep.ops.launch import is_recording

Backend = Literal["triton", "triton-interpreter", "portable"]

KERNEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_without_kernels: set[str] = set()


def backend_of(op: str, device: torch.device) -> Backend:
    """The form in which `op` ("loss", "accuracy", "optimizer", ...) runs on `device`."""
    if op in _without_kernels or not _TRITON_INSTALLED:
        return "portable"
    if device.type == "meta":
        return "triton" if is_recording() else "portable"
    if device.type in ("cpu", "cuda") and os.environ.get("TRITON_INTERPRET") == "1":
        return "triton-interpreter"
    return "triton" if device.type == "cuda" else "portable"  # ROCm devices are "cuda" too


def fall_back(op: str) -> None:
    """From now on `op` runs in portable form in this process."""
    _without_kernels.add(op)


def uses_kernels(op: str, device: torch.device) -> bool:
    return backend_of(op, device) != "portable"

# mypy: allow-untyped-defs
"""A kernel that does nothing. Launching it takes all that any kernel does: a C compiler, ptxas and the driver."""

import torch
import triton
import triton.language as tl

from halfstep.ops.runtime.launch import run_on


@triton.jit
def _nothing():
    tl.program_id(0)


def launch_nothing(device: torch.device) -> None:
    run_on(device, _nothing, (1,))

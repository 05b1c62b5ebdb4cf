"""The precisions of a run."""

import torch

from halfstep.ops.runtime.precision import autocast, is_emulated

__all__ = ["DTYPES", "autocast", "is_emulated"]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

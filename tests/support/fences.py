"""Shows a kernel's stray and missing writes, and its stray reads."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

FENCE = 2**16  # bytes at each end, which is more than a stray tile of the tests' small matrices reaches
POISON = 0xFF  # a NaN in every float type
_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")


class Fences(TorchDispatchMode):
    """Inside, each empty tensor is full of NaNs and has more at both ends."""

    def __init__(self):
        super().__init__()
        self.allocated = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ not in _ALLOCATIONS or result.is_meta or not result.numel():
            return result
        memory = result.new_full([result.untyped_storage().nbytes() + 2 * FENCE], POISON, dtype=torch.uint8)
        fenced = result.new_empty(0)
        fenced.set_(memory.untyped_storage(), FENCE // result.itemsize, result.shape, result.stride())
        self.allocated.append((memory, result.dtype))
        return fenced

    def check(self):
        assert self.allocated
        for memory, dtype in self.allocated:
            inside = memory[FENCE:-FENCE].view(dtype)
            what = f"{len(inside)} elements of {dtype}"
            assert (memory[:FENCE] == POISON).all(), f"a write before {what}"
            assert (memory[-FENCE:] == POISON).all(), f"a write after {what}"
            assert not inside.isnan().any(), f"a missing write, or a stray read, in {what}"

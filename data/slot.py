"""The shared memory through which a worker hands over one batch at a time."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropBuffer

_PINNED_MARGIN = 1.25  # pinning is slow, and batches of crops differ a little in length


class Contents(NamedTuple):
    """The part of a batch that goes through the pipe."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pixels: np.ndarray | None  # only those that do not fit into the slot
    labels: np.ndarray
    crops: tuple[np.ndarray, int] | None  # a CropBuffer's table and size


class Slot:
    """Pages that are never written take no memory, so only the part that batches reach is ever pinned."""

    def __init__(self, length: int, copy_stream: torch.cuda.Stream | None = None) -> None:
        """With `copy_stream`, crops are not copied out on the host: that stream reads them where they are."""
        self.memory = np.frombuffer(mmap.mmap(-1, length), np.uint8)
        self._copy_stream = copy_stream
        self._copied: torch.cuda.Event | None = None
        self._pinned_bytes = 0

    def put(self, batch: Batch) -> Contents:
        """In the worker."""
        if isinstance(batch.pixels, CropBuffer):
            pixels, crops = batch.pixels.pixels.numpy(), (batch.pixels.table.numpy(), batch.pixels.size)
        else:
            pixels, crops = batch.pixels.detach().numpy(), None
        fits = pixels.nbytes <= self.memory.nbytes
        if fits and not np.may_share_memory(pixels, self.memory):
            np.ndarray(pixels.shape, pixels.dtype, self.memory)[...] = pixels
        return Contents(pixels.shape, pixels.dtype, None if fits else pixels, batch.labels.numpy(), crops)

    def take(self, contents: Contents, *, pinned: bool) -> Batch:
        pixels = np.ndarray(contents.shape, contents.dtype, self.memory) if contents.pixels is None else contents.pixels
        labels = _copied(contents.labels, pinned)
        if contents.crops is None:
            return Batch(_copied(pixels, pinned), labels)
        table, size = contents.crops
        flat = _copied(pixels, pinned) if self._copy_stream is None else torch.from_numpy(pixels)
        return Batch(CropBuffer(flat, _copied(table, pinned), size), labels)

    @contextmanager
    def lending(self, batch: Batch) -> Iterator[None]:
        """Inside, the caller queues its copy of the batch that it has taken."""
        stream = self._copy_stream
        if stream is None or not isinstance(batch.pixels, CropBuffer):
            yield
            return
        self._pin(batch.pixels.pixels.nbytes)
        try:
            yield
        finally:
            self._copied = stream.record_event()

    def wait_until_free(self) -> None:
        if self._copied is not None:
            self._copied.synchronize()

    def unpin(self) -> None:
        if self._pinned_bytes:
            self.wait_until_free()
            torch.cuda.cudart().cudaHostUnregister(self.memory.ctypes.data)
            self._pinned_bytes = 0

    def _pin(self, needed: int) -> None:
        if needed <= self._pinned_bytes:
            return
        self.unpin()  # one copy cannot span two pinned ranges
        length, runtime = min(int(_PINNED_MARGIN * needed), self.memory.nbytes), torch.cuda.cudart()
        status = runtime.cudaHostRegister(self.memory.ctypes.data, length, 0)
        if status == runtime.cudaError.success:
            self._pinned_bytes = length
            return
        with suppress(RuntimeError):  # CUDA keeps the error, for the next kernel to raise and clear
            torch.ones(1, device="cuda")
        self._copy_stream = None  # so later batches are copied out. The driver stages the one that is lent
        _warn_once(runtime.cudaGetErrorString(status))


@cache
def _warn_once(reason: str) -> None:
    print(f"warning: cannot pin a loader worker's memory ({reason}), so its crops take one more copy.", file=sys.stderr)


def _copied(array: np.ndarray, pinned: bool) -> Tensor:
    tensor = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=pinned)
    np.copyto(tensor.numpy(), array)  # torch's copy would start a pool of threads
    return tensor

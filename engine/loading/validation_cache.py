"""Keeps a rank's validation crops after their first pass, so that a run decodes them once."""

import math
import mmap
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import torch
from torch import Tensor

from halfstep.data.batches import Batch, BatchSource, Loaded
from halfstep.data.loader import load_batches
from halfstep.data.sampler import Request
from halfstep.data.waiting import Timeout


def cache_bytes(source: BatchSource, requests: list[Request]) -> int:
    """Each image's uint8 crop, and its label."""
    return _images(requests) * (source.size**2 * 3 + torch.int64.itemsize)


class ValidationCache:
    """It gives the very batches that the loader would, so a score does not depend on where they came from."""

    def __init__(
        self, source: BatchSource, requests: list[Request], device: torch.device, timeout: Timeout | None
    ) -> None:
        self.device, self._source, self._requests, self._timeout = device, source, requests, timeout
        images = _images(requests)
        self._pixels = _empty_pixels((images, source.size, source.size, 3), device)
        self._labels = torch.empty(images, dtype=torch.int64, device=device)
        self._kept: list[Loaded] | None = None

    @property
    def unfilled_bytes(self) -> int:
        return cache_bytes(self._source, self._requests) if self._kept is None else 0

    def one_pass(self, load: Callable[[Iterable[Request]], Generator[Loaded]]) -> Generator[Loaded]:
        """`load` is called unless an earlier pass has been kept. One that is abandoned is not."""
        if self._kept is not None and not any(self._is_repaired(each.damaged) for each in self._kept):
            yield from self._kept
            return
        self._kept, kept, start = None, [], 0
        with closing(load(self._requests)) as loaded:
            for batch, damaged in loaded:
                rows = slice(start, start + len(batch.labels))
                pixels = self._pixels[rows].copy_(batch.images, non_blocking=True)
                labels = self._labels[rows].copy_(batch.labels, non_blocking=True)
                kept.append(Loaded(Batch(pixels, labels), damaged))
                yield kept[-1]
                start = rows.stop
        self._kept = kept

    def _is_repaired(self, damaged: dict[int, str]) -> bool:
        """A file that was away for a moment must not count as wrong for the rest of the run."""
        if not damaged:
            return False
        (again,) = load_batches(self._source, [Request(list(damaged), [])], len(damaged), timeout=self._timeout)
        return len(again.damaged) < len(damaged)


def _images(requests: list[Request]) -> int:
    return sum(len(request.samples) for request in requests)


def _empty_pixels(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type == "cuda" or not shape[0]:
        return torch.empty(shape, dtype=torch.uint8, device=device)
    try:
        memory = mmap.mmap(-1, math.prod(shape))  # shared, so that a forked worker never holds a copy of a page
    except OSError as error:
        raise torch.OutOfMemoryError(error.strerror) from error
    return torch.frombuffer(memory, dtype=torch.uint8).view(shape)

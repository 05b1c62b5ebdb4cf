"""Loads batches in worker processes, ahead of the step that needs them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset

from .batches import Batch, BatchSource
from .errors import DataError
from .sampler import Request


def load_batches(
    source: BatchSource, requests: Iterable[Request], *, workers: int = 0, pinned: bool = False
) -> Generator[Batch]:
    """One batch for each request, in order. The workers end when the generator does."""
    loader = DataLoader(
        _Requests(source),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        pin_memory=pinned,
        generator=torch.Generator(),  # so that loading draws nothing from the global generator
    )
    for batch in loader:
        if isinstance(batch, DataError):
            raise batch
        yield batch


@dataclass(frozen=True)
class _Requests(Dataset[Batch | DataError]):
    source: BatchSource

    def __getitem__(self, request: Request) -> Batch | DataError:
        try:
            return self.source.load(request)
        except DataError as error:
            return error  # raised in a worker, its message would arrive buried in a traceback

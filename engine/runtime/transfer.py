"""Moves batches to the device."""

import torch

from halfstep.data.batches import Batch


class Transfer:
    """On a GPU, copies from pinned memory on a side stream. The host is a step ahead, so the copy hides behind it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch) -> Batch:
        if self._stream is None:
            return batch
        with torch.cuda.stream(self._stream):
            moved = Batch(*(tensor.to(self._device, non_blocking=True) for tensor in batch))
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_stream(self._stream)
        for tensor in moved:
            tensor.record_stream(consumer)  # or the next copy could reuse its memory before the step has read it
        return moved

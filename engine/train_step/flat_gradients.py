"""Gradients in one buffer at a fixed address, so that their all-reduce fits between two graphs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from halfstep.engine.runtime.distributed import DistributedContext

_ALIGNMENT = 4  # fp32 elements in 16 bytes


class FlatGradients:
    def __init__(self, parameters: Iterable[nn.Parameter], world: DistributedContext, compress: bool) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._world = world
        lengths = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in self._parameters]
        self._flat = torch.zeros(sum(lengths), device=world.device)
        self._views = [
            piece.as_strided(parameter.shape, parameter.stride())
            for piece, parameter in zip(self._flat.split(lengths), self._parameters, strict=True)
        ]
        self._sent = torch.zeros_like(self._flat, dtype=torch.float16) if compress else self._flat

    def pack(self) -> None:
        """Gathers this rank's share of the mean gradient."""
        torch._foreach_copy_(self._views, [parameter.grad for parameter in self._parameters])  # type: ignore[misc]
        torch.div(self._flat, self._world.size, out=self._sent)

    def all_reduce(self, async_op: bool = False) -> Any:
        """With `async_op` it runs beside what is queued next, until the result's `wait()` holds the stream for it."""
        return dist.all_reduce(self._sent, async_op=async_op) if self._world.size > 1 else None

    def unpack(self) -> None:
        if self._sent is not self._flat:
            self._flat.copy_(self._sent)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view

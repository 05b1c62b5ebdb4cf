"""Gradients in one buffer at a fixed address, so that their all-reduce fits between two graphs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from engine.world import World

_ALIGNMENT = 4  # fp32 elements in 16 bytes


class FlatGradients:
    def __init__(self, parameters: Iterable[nn.Parameter], world: World, compress: bool) -> None:
        self._parameters = list(parameters)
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

    def start_all_reduce(self) -> Any:
        """It runs beside whatever is queued next. On a GPU, the result's `wait()` holds the stream and not the host."""
        return dist.all_reduce(self._sent, async_op=True)

    def unpack(self) -> None:
        if self._sent is not self._flat:
            self._flat.copy_(self._sent)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view

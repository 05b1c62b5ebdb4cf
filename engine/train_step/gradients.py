"""Gradients between backward and the update: adding them up over batches, and over ranks between graphs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.models import ResNet

_ALIGNMENT = 4  # fp32 elements in 16 bytes
_LATE = ("layer3.", "layer4.", "fc.")  # nearly all the weights. The stages before move most of the activations


@contextmanager
def accumulating(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """A backward pass inside adds to the earlier gradients in a few launches, where autograd takes one for each."""
    totals = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in totals:
        parameter.grad = None
    try:
        yield
        new = {parameter: parameter.grad for parameter in totals if parameter.grad is not None}
        if new:
            torch._foreach_add_([totals[parameter] for parameter in new], list(new.values()))
    finally:
        for parameter, total in totals.items():
            parameter.grad = total


class FlatGradients:
    """Gradients in one buffer at a fixed address."""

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
        """Copies this rank's gradients into the buffer, divided by the number of ranks."""
        torch._foreach_copy_(self._views, [parameter.grad for parameter in self._parameters])  # type: ignore[misc]
        torch.div(self._flat, self._world.size, out=self._sent)

    def all_reduce(self, async_op: bool = False) -> Any:
        """With `async_op` it overlaps with later work, until the result's `wait()` makes the stream wait for it."""
        return dist.all_reduce(self._sent, async_op=async_op) if self._world.size > 1 else None

    def unpack(self) -> None:
        if self._sent is not self._flat:
            self._flat.copy_(self._sent)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view


class SplitBackward:
    """Backward in two halves, so that the late layers' all-reduce overlaps with the early layers' backward."""

    def __init__(self, model: ResNet) -> None:
        self._model = model
        self._cuts: list[tuple[Tensor, Tensor]] = []  # each midpoint tensor, and the detached leaf that replaces it

    def halves(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights whose gradients come first, and the rest."""
        named = list(self._model.named_parameters())
        late = [weight for name, weight in named if name.startswith(_LATE)]
        return late, [weight for name, weight in named if not name.startswith(_LATE)]

    @contextmanager
    def stopping_at_the_midpoint(self) -> Iterator[None]:
        """For a forward pass run in this context, backward stops at the midpoint. `finish` runs the rest."""
        self._cuts, self._model.midpoint = [], self._cut
        try:
            yield
        except BaseException:
            self._cuts = []  # or they would keep the activations
            raise
        finally:
            self._model.midpoint = None

    def finish(self) -> None:
        reached = [(tensor, leaf.grad) for tensor, leaf in self._cuts if leaf.grad is not None]
        self._cuts = []
        with accumulating(self._model.parameters()):
            torch.autograd.backward([tensor for tensor, _ in reached], [grad for _, grad in reached])

    def _cut(self, x: Any) -> Any:
        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            self._cuts.append((tensor, tensor.detach().requires_grad_()))
            return self._cuts[-1][1]

        return tree_map_only(Tensor, stand_in, x)

"""Backward in two halves, so that the late layers' gradients can be all-reduced while the early layers work.

The stages after the midpoint hold nearly all the weights, and those before it move most of the activations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.models import ResNet

_LATE = ("layer3.", "layer4.", "fc.")


class SplitBackward:
    def __init__(self, model: ResNet) -> None:
        self._model = model
        self._cuts: list[tuple[Tensor, Tensor]] = []  # each tensor at the midpoint, and the leaf that stands in for it

    def halves(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights whose gradients come first, and the rest."""
        named = list(self._model.named_parameters())
        late = [weight for name, weight in named if name.startswith(_LATE)]
        return late, [weight for name, weight in named if not name.startswith(_LATE)]

    @contextmanager
    def stopping_at_the_midpoint(self) -> Iterator[None]:
        """The backward of a forward pass that is made inside stops there, until `finish`."""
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
        torch.autograd.backward([tensor for tensor, _ in reached], [grad for _, grad in reached])

    def _cut(self, x: Any) -> Any:
        def stand_in(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            self._cuts.append((tensor, tensor.detach().requires_grad_()))
            return self._cuts[-1][1]

        return tree_map_only(Tensor, stand_in, x)

"""An exponential moving average of the weights and of BatchNorm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.engine.train_step.running_statistics import RunningStatistics


class MovingAverage:
    def __init__(self, model: nn.Module, statistics: RunningStatistics, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._statistics = model, statistics
        self.weights: dict[Tensor, Tensor] = {parameter: parameter.detach().clone() for parameter in model.parameters()}
        self.moments = statistics.add_companion()
        self._rate = torch.zeros((), device=self.moments.device)  # how far this step moves the average
        self._rate_on_host = 0.0
        self._fused = keep_averages = getattr(optimizer, "keep_averages", None)  # any fused optimizer has this
        if keep_averages:
            keep_averages(self.weights, self._rate)

    def set_rate(self, rate: float) -> None:
        if rate != self._rate_on_host:
            self._rate.fill_(rate)
            self._rate_on_host = rate

    @torch.no_grad()
    def update(self, skipped: Tensor | bool) -> None:
        """Call after the optimizer step. A fused optimizer has already averaged the weights in its own pass."""
        if not self._fused and self._rate_on_host == 0:  # only the fused path, which may be graphed, must always run
            return
        rate = self._rate * (~skipped if isinstance(skipped, Tensor) else not skipped)
        if self._fused:
            ops.weighted_sum([self.moments, self._statistics.flat()], [1 - rate, rate], out=self.moments)
        else:
            averages, latest = [self.moments, *self.weights.values()], [self._statistics.flat(), *self.weights]
            torch._foreach_lerp_(averages, latest, [rate] * len(averages))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the model holds the average, and this object the model's own values."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.weights.items():
            own = parameter.clone()
            parameter.copy_(average)
            average.copy_(own)
        own = self._statistics.flat()
        self._statistics.load_flat(self.moments)
        self.moments.copy_(own)

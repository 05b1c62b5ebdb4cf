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
        """Inside, the model holds the average. Only entering allocates, so running out of memory mixes up nothing."""
        averages = [self.moments, *self.weights.values()]
        own = [self._statistics.flat(), *(parameter.detach().clone() for parameter in self.weights)]
        self._load(averages)
        try:
            yield
        finally:
            with torch.no_grad():  # a checkpoint's average is loaded through the model
                self._statistics.flat(out=self.moments)
                torch._foreach_copy_(list(self.weights.values()), list(self.weights))
            self._load(own)

    @torch.no_grad()
    def _load(self, values: list[Tensor]) -> None:
        moments, *weights = values
        self._statistics.load_flat(moments)
        torch._foreach_copy_(list(self.weights), weights)

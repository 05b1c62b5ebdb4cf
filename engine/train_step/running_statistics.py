"""BatchNorm's running statistics, for all layers at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from halfstep.engine.runtime.distributed import DistributedContext


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        norms = [each for each in model.modules() if isinstance(each, _NormBase) and each.track_running_stats]
        # The empty tensors let a model without such layers take the same path.
        device = next(model.parameters()).device
        self._moments: list[Any] = [each for norm in norms for each in (norm.running_mean, norm.running_var)]
        self._moments = self._moments or [torch.zeros(0, device=device)]
        counts = [count.view(1) for norm in norms if (count := norm.num_batches_tracked) is not None]
        self._counts = counts or [torch.zeros(0, dtype=torch.int64, device=device)]
        self._per_rank = list(self._moments)
        self._kept = [torch.cat(buffers) for buffers in (self._moments, self._counts)]  # at fixed addresses, for graphs

    def flat(self, out: Tensor | None = None) -> Tensor:
        return torch.cat(self._moments, out=out)

    def load_flat(self, flat: Tensor) -> None:
        _scatter(flat, self._moments)

    def add_companion(self) -> Tensor:
        """A flat copy of the statistics, for the EMA. Like them, it is averaged over ranks and saved per rank."""
        self._per_rank.append(self.flat())
        return self._per_rank[-1]

    def keep(self) -> None:
        for buffers, kept in zip((self._moments, self._counts), self._kept, strict=True):
            torch.cat(buffers, out=kept)

    def roll_back(self, where: Tensor | bool = True) -> None:
        """Restores the values saved by `keep`. Otherwise one inf activation would make validation NaN permanently."""
        if where is not False:
            for buffers, kept in zip((self._moments, self._counts), self._kept, strict=True):
                _scatter(kept if where is True else torch.where(where, kept, torch.cat(buffers)), buffers)

    def of_each_rank(self, world: DistributedContext) -> Tensor:
        """A row of means and variances for each rank, on the CPU."""
        return torch.stack(world.gather(torch.cat(self._per_rank).cpu()))

    def load(self, row: Tensor) -> None:
        _scatter(row.to(self._kept[0].device), self._per_rank)

    @contextmanager
    def averaged(self, world: DistributedContext) -> Iterator[Tensor]:
        """In this context all ranks hold the mean of their statistics, so they evaluate exactly the saved model.

        Each rank's own are restored afterwards, so that the timing of saves does not affect the result.
        """
        rows = self.of_each_rank(world)
        self.load(rows.double().mean(0).float())
        try:
            yield rows
        finally:
            self.load(rows[world.rank])


def _scatter(flat: Tensor, buffers: list[Tensor]) -> None:
    torch._foreach_copy_(buffers, flat.split([len(buffer) for buffer in buffers]))

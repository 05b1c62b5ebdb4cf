"""BatchNorm's running statistics, for all layers at once."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from halfstep.engine.runtime.distributed import DistributedContext


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._moments = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        self._counts = [buffer.view(1) for buffer in model.buffers() if not buffer.is_floating_point()]
        self._per_rank = list(self._moments)
        self._kept = [torch.cat(buffers) for buffers in (self._moments, self._counts)]  # at fixed addresses, for graphs

    def flat(self) -> Tensor:
        return torch.cat(self._moments)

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

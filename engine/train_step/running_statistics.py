"""BatchNorm's running statistics, handled as a whole."""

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
        """A flat copy that is averaged over the ranks, and saved for each, along with the statistics."""
        self._per_rank.append(self.flat())
        return self._per_rank[-1]

    def keep(self) -> None:
        for buffers, kept in zip((self._moments, self._counts), self._kept, strict=True):
            torch.cat(buffers, out=kept)

    def roll_back(self, where: Tensor | bool = True) -> None:
        """To what they were at `keep`. Without this, one inf activation would leave validation NaN for good."""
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
        """Inside, all ranks have the mean of their statistics, and so evaluate the very model that is saved.

        Each gets its own back afterwards, so that when a run happens to save has no effect on its result.
        """
        rows = self.of_each_rank(world)
        self.load(rows.double().mean(0).float())
        try:
            yield rows
        finally:
            self.load(rows[world.rank])


def _scatter(flat: Tensor, buffers: list[Tensor]) -> None:
    torch._foreach_copy_(buffers, flat.split([len(buffer) for buffer in buffers]))

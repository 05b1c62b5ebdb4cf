"""One training step and one evaluation pass. On the fused path neither reads from the device along the way."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data.augment import MEAN, STD
from data.batches import Batch
from engine.config import Config
from engine.meter import Meter, Score
from engine.opset import OpSet
from engine.precision import DTYPES, autocast
from engine.world import World
from models import build_model
from ops.reference import normalize_images


class Learner:
    """A model with all that it takes to train it."""

    def __init__(self, config: Config, num_classes: int, world: World) -> None:
        self.world = world
        self.dtype = DTYPES[config.precision.name]
        self.label_smoothing = config.train.label_smoothing
        self.ops = OpSet(config, world.device)
        torch.manual_seed(config.seed)
        self.model = build_model(config.model.name, num_classes, zero_init_residual=config.model.zero_init_residual)
        self.model.to(world.device)
        self.updater = self.ops.updater(self.model)
        self.meter = Meter(world.device)
        self._mean, self._std = 255 * torch.tensor([MEAN, STD], device=world.device)
        # Buffers are averaged before each evaluation, which is the only time that they are read.
        self._ddp = (
            DistributedDataParallel(self.model, broadcast_buffers=False, gradient_as_bucket_view=True)
            if world.size > 1
            else None
        )

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        self.updater.set_lr(lr)
        for position, batch in enumerate(batches, 1):
            with self._ddp.no_sync() if self._ddp and position < len(batches) else nullcontext():
                loss, hits = self._forward(self._ddp or self.model, batch, self.label_smoothing)
                self.updater.scale(loss / len(batches) if len(batches) > 1 else loss).backward()
            self.meter.add(loss, hits)
        self.updater.step()
        self.updater.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Score:
        self._average_buffers()
        self.model.eval()
        meter = Meter(self.world.device)
        for batch in batches:
            meter.add(*self._forward(self.model, batch))  # not through DDP: the ranks' batch counts differ
        self.model.train()
        return meter.collect(self.world)

    def _forward(self, model: nn.Module, batch: Batch, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        with autocast(self.world.device, self.dtype):
            logits = model(normalize_images(batch.pixels, self._mean, self._std))
            return self.ops.score(logits, batch.labels, label_smoothing)

    def _average_buffers(self) -> None:
        """Gives every rank the same running statistics, so that all evaluate the model that is saved."""
        if self.world.size == 1:
            return
        statistics = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        average = self.world.sum_(torch.cat(statistics)) / self.world.size
        torch._foreach_copy_(statistics, average.split([len(buffer) for buffer in statistics]))

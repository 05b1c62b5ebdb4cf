"""The learning rate, EMA and image size schedules: stateless functions of progress, with nothing to save or sync."""

import math
from dataclasses import dataclass

from halfstep.engine.config import DataConfig, EmaConfig, OptimConfig, TrainConfig


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak_lr: float
    total_steps: int
    warmup_steps: int
    warmup_from: float
    milestones: tuple[int, ...]  # in steps
    gamma: float
    ema_every: int
    ema_rate_per_turn: float

    @classmethod
    def of(cls, train: TrainConfig, optim: OptimConfig, ema: EmaConfig, steps_per_epoch: int) -> "Schedule":
        assert optim.lr is not None
        return cls(
            kind=optim.schedule,
            peak_lr=optim.lr,
            total_steps=train.epochs * steps_per_epoch,
            warmup_steps=round((optim.warmup_epochs or 0) * steps_per_epoch),
            warmup_from=optim.warmup_from,
            milestones=tuple(math.ceil(round(epoch * steps_per_epoch, 6)) for epoch in optim.milestones or ()),
            gamma=optim.gamma,
            ema_every=ema.every_steps,
            # torchvision's adjustment, which keeps the EMA's window the same fraction of a run of any length.
            ema_rate_per_turn=0
            if ema.decay is None
            else min(1, (1 - ema.decay) * train.batch_size * ema.every_steps / train.epochs),
        )

    def lr(self, step: int) -> float:
        """The learning rate after `step` completed updates."""
        if step < self.warmup_steps:
            factor = self.warmup_from + (1 - self.warmup_from) * step / self.warmup_steps
        elif self.kind == "cosine":
            factor = (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.total_steps - self.warmup_steps))) / 2
        elif self.kind == "one_cycle":
            factor = (self.total_steps - step) / (self.total_steps - self.warmup_steps)
        else:
            factor = self.gamma ** sum(step >= milestone for milestone in self.milestones)
        return self.peak_lr * factor

    def ema_rate(self, step: int) -> float:
        """The EMA's interpolation factor for that update. During warm-up it is 1, which copies the weights."""
        if step % self.ema_every:
            return 0.0
        return 1.0 if step < self.warmup_steps + self.ema_every else self.ema_rate_per_turn


def image_size(data: DataConfig, epoch: int) -> int:
    """Grows from `start_size` to `image_size` by whole epochs and multiples of 8, since each size needs autotuning."""
    assert data.start_size
    assert data.rise_epochs
    first, last = data.rise_epochs
    if epoch >= last:
        return data.image_size
    risen = max(0, epoch - first) / (last - first) if last > first else 0
    return data.start_size + 8 * int(risen * (data.image_size - data.start_size) / 8)


def rising_sizes(data: DataConfig) -> list[int]:
    """The size of each epoch until it has reached `image_size`."""
    return [image_size(data, epoch) for epoch in range(math.ceil(max(data.rise_epochs or [0])))]

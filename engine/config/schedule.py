"""The learning rate, EMA and image size schedules: stateless functions of progress, with nothing to save or sync."""

import math
from dataclasses import dataclass

from halfstep.engine.config import DataConfig, EmaConfig, EvalConfig, OptimConfig, TrainConfig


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
    decay_to: float = 0.0
    power: float = 2.0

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
            ema_rate_per_turn=_ema_rate_per_turn(ema, train),
            decay_to=optim.decay_to,
            power=optim.power,
        )

    def lr(self, step: int) -> float:
        """The learning rate after `step` completed updates."""
        if step < self.warmup_steps:
            return self.peak_lr * (self.warmup_from + (1 - self.warmup_from) * step / self.warmup_steps)
        if self.kind == "step":
            return self.peak_lr * self.gamma ** sum(step >= milestone for milestone in self.milestones)
        length = self.total_steps - self.warmup_steps
        if self.kind == "cosine":
            factor = (1 + math.cos(math.pi * (step - self.warmup_steps) / length)) / 2
        else:
            factor = ((self.total_steps - step) / length) ** (self.power if self.kind == "polynomial" else 1)
        return self.peak_lr * (self.decay_to + (1 - self.decay_to) * factor)

    def ema_rate(self, step: int) -> float:
        """The EMA's interpolation factor for that update. During warm-up it is 1, which copies the weights."""
        if step % self.ema_every:
            return 0.0
        return 1.0 if step < self.warmup_steps + self.ema_every else self.ema_rate_per_turn


def last_step_of(train: TrainConfig, steps_per_epoch: int) -> int:
    total = train.epochs * steps_per_epoch
    return min(total, train.max_steps or total)


def evaluation_count(train: TrainConfig, evaluation: EvalConfig, steps_per_epoch: int) -> int:
    """Of a run that does not stop early."""
    return math.ceil(last_step_of(train, steps_per_epoch) / (evaluation.every_epochs * steps_per_epoch))


def _ema_rate_per_turn(ema: EmaConfig, train: TrainConfig) -> float:
    if ema.half_life_steps:
        return 1 - 0.5 ** (ema.every_steps / ema.half_life_steps)
    # torchvision's adjustment, which keeps the EMA's window the same fraction of a run of any length.
    return 0 if ema.decay is None else min(1, (1 - ema.decay) * train.batch_size * ema.every_steps / train.epochs)


def image_size(data: DataConfig, epoch: int) -> int:
    """Grows from `start_size` to `image_size` by whole epochs and multiples of 8, since each size needs autotuning."""
    assert data.start_size
    assert data.rise_epochs
    first, last = data.rise_epochs
    growth, steps = data.image_size - data.start_size, data.rise_steps
    at = epoch + 0.5 if steps else epoch
    if at >= last:
        return data.image_size
    risen = max(0, at - first) / (last - first) if last > first else 0
    if not steps:
        return data.start_size + 8 * int(risen * growth / 8)
    # The step nearest to the epoch's middle, so that the run does about the work of a steady rise.
    taken = round(risen * steps)
    return (
        data.image_size if taken == steps else data.start_size + 8 * min(round(taken / steps * growth / 8), growth // 8)
    )


def rising_sizes(data: DataConfig) -> list[int]:
    """The size of each epoch until it has reached `image_size`."""
    return [image_size(data, epoch) for epoch in range(math.ceil(max(data.rise_epochs or [0])))]

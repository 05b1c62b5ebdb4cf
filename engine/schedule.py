"""The learning rate as a function of the step alone, so that it has no state to save or to get out of step."""

import math
from dataclasses import dataclass

from engine.config import Config


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak_lr: float
    total_steps: int
    warmup_steps: int
    warmup_from: float
    milestones: tuple[int, ...]  # in steps
    gamma: float

    @classmethod
    def from_config(cls, config: Config, steps_per_epoch: int) -> "Schedule":
        optim = config.optim
        assert optim.lr is not None
        return cls(
            kind=optim.schedule,
            peak_lr=optim.lr,
            total_steps=config.train.epochs * steps_per_epoch,
            warmup_steps=round((optim.warmup_epochs or 0) * steps_per_epoch),
            warmup_from=optim.warmup_from,
            milestones=tuple(math.ceil(round(epoch * steps_per_epoch, 6)) for epoch in optim.milestones or ()),
            gamma=optim.gamma,
        )

    def lr(self, step: int) -> float:
        """The rate for the update that follows `step` finished ones."""
        if step < self.warmup_steps:
            factor = self.warmup_from + (1 - self.warmup_from) * step / self.warmup_steps
        elif self.kind == "cosine":
            factor = (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.total_steps - self.warmup_steps))) / 2
        else:
            factor = self.gamma ** sum(step >= milestone for milestone in self.milestones)
        return self.peak_lr * factor

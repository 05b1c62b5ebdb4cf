"""Where a run stands, beside its model and optimizer. Each field is a key of its checkpoints."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from halfstep.engine.runtime.meter import Score


@dataclass
class RunState:
    first_epochs: int  # train.epochs when the run began
    step: int = 0
    val: Score | None = None  # of the weights at `step`, once they have been evaluated
    val_ema: Score | None = None
    best: Score | None = None
    best_weights: str = "model"  # the entry of best.pt that scored `best`
    ips: float = 0.0
    setups: list[dict[str, Any]] = field(default_factory=list)  # how the steps were computed, each `from_step` on
    seconds: float = 0.0  # of training, evaluations included, summed over resumes
    scores: list[float] = field(default_factory=list)  # top1() at each scheduled evaluation
    hardware: str | None = None  # that `ips` was measured on
    timed: list[float] = field(default_factory=lambda: [0.0, 0.0])  # the steps and seconds behind `ips`
    inputs: dict[str, Any] = field(default_factory=dict)  # see training/inputs.py
    newer_settings: list[str] = field(default_factory=list)  # the keys that did not exist when the run began

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        values = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        values |= {name: saved[name] and Score(**saved[name]) for name in ("val", "val_ema", "best")}
        return cls(**values)

    def top1(self) -> float | None:
        """Of the weights at `step` or of their moving average, whichever is higher."""
        return max((score.top1 for score in (self.val, self.val_ema) if score and score.is_finite), default=None)

    def forget_scores(self) -> None:
        self.val, self.val_ema, self.best, self.scores = None, None, None, []

    def note_setup(self, setup: dict[str, Any], hardware: str) -> None:
        """Records how steps are computed, since a resume may change that and config.yaml shows only the latest."""
        if not self.setups or self.setups[-1] | setup != self.setups[-1]:
            self.setups.append({"from_step": self.step, **setup})
        if hardware != self.hardware or self.setups[-1]["from_step"] == self.step:
            self.hardware, self.timed = hardware, [0.0, 0.0]

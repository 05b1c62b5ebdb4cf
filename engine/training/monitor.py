"""Logs a run's progress, and watches for divergence, damaged images and a slow loader."""

import math
from dataclasses import dataclass

from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.reporter import Reporter
from halfstep.engine.runtime.pace import Stopwatch, peak_memory
from halfstep.engine.train_step.step import TrainStep

STARVED = 0.25  # the share of a step that the host may wait for the loader without a warning


@dataclass
class Monitor:
    loaders: DataLoaders
    reporter: Reporter
    stopwatch: Stopwatch
    every_steps: int
    max_skips: int
    max_damaged: float
    _warned_of_loader: bool = False

    def log(self, train_step: TrainStep, step: int, lr: float) -> str | None:
        """It waits for the device. Returns the symptom, if training has diverged."""
        score, scaler = train_step.meter.collect(train_step.world), train_step.updater.scaler_state()
        scalars = {
            **score.scalars("train"),
            "optim/lr": lr,
            "optim/loss_scale": scaler.get("scale", 1.0),
            "optim/skipped_steps": scaler.get("skipped_steps", 0),
            **self.stopwatch.lap(),
            "perf/peak_memory": peak_memory(train_step.world.device),
        }
        self.reporter.trained(step, scalars)
        self.count_damage()
        self._warn_if_starved(scalars["perf/reader_cost"] / scalars["perf/batch_cost"])
        if (skips := scaler.get("skips_in_a_row", 0)) >= self.max_skips:
            return f"{skips} steps in a row overflowed, down to a loss scale of {scaler['scale']:g}"
        return None if scaler or math.isfinite(score.loss) else f"the loss is {score.loss}"

    def count_damage(self) -> None:
        damage = self.loaders.train_damage
        self.reporter.damaged(damage.record(damage.gather(self.loaders.world)), "replaced")
        damage.check(len(self.loaders.data.train), self.max_damaged)

    def _warn_if_starved(self, waited: float) -> None:
        if self.stopwatch.is_warm and not self._warned_of_loader:
            waited = max(self.loaders.world.gather(waited))  # the slowest rank holds up the rest
            if waited > STARVED:
                self._warned_of_loader = True
                self.reporter.say(
                    f"warning: {waited:.0%} of a step is spent waiting for images. {self.loaders.advice()}"
                )

"""Logs a run's progress, and watches for divergence, damaged images and a slow loader."""

import math

from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.reporters import Reporters
from halfstep.engine.runtime.pace import Stopwatch, peak_memory
from halfstep.engine.train_step.step import TrainStep

STARVED = 0.25  # the share of a step that the host may wait for the loader without a warning


class Monitor:
    def __init__(self, train_step: TrainStep, loaders: DataLoaders) -> None:
        self._train_step, self._loaders = train_step, loaders
        self.stopwatch = Stopwatch(train_step.config.train.batch_size)
        self._warned_of_loader = False

    def log(self, reporters: Reporters, lr: float) -> str | None:
        """Logs the metrics, which waits for the device. Returns the symptom if training has diverged."""
        train_step = self._train_step
        score, scaler = train_step.meter.collect(train_step.world), train_step.updater.scaler_state()
        scalars = {
            **score.scalars("train"),
            "optim/lr": lr,
            "optim/grad_norm": train_step.updater.grad_norm.item(),
            "optim/loss_scale": scaler.get("scale", 1.0),
            "optim/skipped_steps": scaler.get("skipped_steps", 0),
            **self.stopwatch.lap(),
            "perf/peak_memory": peak_memory(train_step.world.device),
        }
        reporters.notify("on_log", scalars)
        self.count_damage(reporters)
        self._warn_if_starved(reporters, scalars["perf/reader_cost"] / scalars["perf/batch_cost"])
        skips = scaler.get("skips_in_a_row", 0)
        if skips >= train_step.config.precision.max_skips:
            return f"{skips} steps in a row overflowed, down to a loss scale of {scaler['scale']:g}"
        return None if scaler or math.isfinite(score.loss) else f"the loss is {score.loss}"

    def count_damage(self, reporters: Reporters) -> None:
        damage = self._loaders.train_damage
        reporters.warn_of_damage(damage.record(damage.gather(self._loaders.world)), "replaced")

    def _warn_if_starved(self, reporters: Reporters, waited: float) -> None:
        if self.stopwatch.is_warm and not self._warned_of_loader:
            waited = max(self._loaders.world.gather(waited))  # the slowest rank holds up the rest
            if waited > STARVED:
                self._warned_of_loader = True
                advice = self._loaders.advice()
                reporters.say(f"warning: {waited:.0%} of a step is spent waiting for images. {advice}")

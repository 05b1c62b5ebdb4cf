"""The training loop."""

import itertools
import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from halfstep.data.batches import Batch
from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.checkpoints.run_state import RunState, snapshot
from halfstep.engine.checkpoints.saver import Saver
from halfstep.engine.config.schedule import Schedule
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.profiler import profiled
from halfstep.engine.reporting.reporter import Reporter
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.interrupts import Interrupts
from halfstep.engine.runtime.pace import WARMUP_STEPS, Stopwatch, paced, peak_memory
from halfstep.engine.train_step.meter import Score
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper
from halfstep.engine.training.diagnosis import diverged, first_non_finite

STARVED = 0.25  # the share of a step that the host may wait for the loader without a warning


@dataclass
class Trainer:
    loaders: DataLoaders
    train_step: TrainStep
    schedule: Schedule
    auditor: Auditor
    reporter: Reporter
    interrupts: Interrupts
    folder: Path
    state: RunState

    def __post_init__(self) -> None:
        self.config, self.world = self.train_step.config, self.train_step.world
        self.stepper = Stepper(self.train_step)
        self._saver = Saver(self.folder / "checkpoints", self.config.checkpoint, self.world)
        self._stopwatch = Stopwatch(self.config.train.batch_size)
        self._warned_of_loader = False
        self._batch = self.loaders.batch_at(self.state.step)  # the latest, for audits and for finding what diverged

    def run(self, last_step: int) -> int:
        """Trains until `last_step` is evaluated and saved, and returns 0, or saves and returns why it stopped early."""
        with closing(self._saver), closing(self.loaders), self.interrupts.caught():
            reason = 0
            if self.state.step > 0 and self.state.val is None and self._ends_epoch(last_step):
                reason = self._evaluate_and_save(last_step)  # an evaluation that was interrupted
            reason = reason or self._train(range(self.state.step, last_step))
            self._saver.wait()
        return reason

    def _train(self, steps: range) -> int:
        config, state, stopwatch = self.config, self.state, self._stopwatch
        if steps:
            state.note_setup(self.train_step)
        stopwatch.restart()
        with closing(self.loaders.train(steps)) as stream:
            numbered = enumerate(paced(stopwatch.time_loading(stream), self.world.device), steps.start)
            for step, batches in profiled(numbered, config.profile, self.world, self.folder):
                if step == 0:
                    self.reporter.first_batch(batches[0].pixels)
                lr = self.schedule.lr(step)
                self.stepper.step(batches, lr, step, self.schedule.ema_rate(step))
                state.step, state.val, state.val_ema, self._batch = step + 1, None, None, batches[0]
                self.reporter.step_done()

                reason, save_due = self.world.highest(self.interrupts.reason(), self._saver.is_due(state.step))
                ends_epoch = self._ends_epoch(steps.stop)
                if ends_epoch or state.step % config.log.every_steps == 0 or state.step == steps.start + WARMUP_STEPS:
                    self._log(lr)
                if self.auditor.is_due(state.step) and not reason:
                    with stopwatch.paused(self.world.device):
                        report = self.auditor.during_training(self._batch, self.train_step.model.state_dict())
                        self.reporter.audited(state.step, report)
                if ends_epoch and not reason:
                    reason = self._evaluate_and_save(steps.stop)
                    stopwatch.restart()
                elif reason or save_due:
                    self._save(is_final=bool(reason))
                if reason:
                    return reason
        return 0

    def _ends_epoch(self, last_step: int) -> bool:
        return self.state.step % self.loaders.sampler.steps_per_epoch == 0 or self.state.step >= last_step

    def _log(self, lr: float) -> None:
        score = self.train_step.meter.collect(self.world)
        scaler = self.train_step.updater.scaler_state()
        scalars = {
            **score.scalars("train"),
            "optim/lr": lr,
            "optim/loss_scale": scaler.get("scale", 1.0),
            "optim/skipped_steps": scaler.get("skipped_steps", 0),
            **self._stopwatch.lap(),
            "perf/peak_memory": peak_memory(self.world.device),
        }
        self.state.ips = self._stopwatch.images_per_second()
        self.reporter.trained(self.state.step, scalars)
        self._count_damage()
        self._warn_if_starved(scalars["perf/reader_cost"] / scalars["perf/batch_cost"])
        if (skips := scaler.get("skips_in_a_row", 0)) >= self.config.precision.max_skips:
            raise self._diverged(f"{skips} steps in a row overflowed, down to a loss scale of {scaler['scale']:g}")
        if not scaler and not math.isfinite(score.loss):
            raise self._diverged(f"the loss is {score.loss}")

    def _diverged(self, symptom: str) -> UserError:
        self.stepper.drop_graph()  # the diagnosis needs the memory for a step of its own
        return diverged(self.train_step, self._batch, self.state.step, symptom)

    def _count_damage(self) -> None:
        damage = self.loaders.train_damage
        self.reporter.damaged(damage.record(damage.gather(self.world)), "replaced")
        damage.check(len(self.loaders.data.train), self.config.data.max_damaged)

    def _warn_if_starved(self, share_waited: float) -> None:
        if self._stopwatch.is_warm and not self._warned_of_loader:
            share_waited = max(self.world.gather(share_waited))  # the slowest rank holds up the rest
            if share_waited > STARVED:
                self._warned_of_loader = True
                self.reporter.say(
                    f"warning: {share_waited:.0%} of a step is spent waiting for images. {self.loaders.advice()}"
                )

    def _evaluate_and_save(self, last_step: int) -> int:
        """An evaluation can outlast the time that a scheduler allows for stopping, so a request to stop drops it."""

        def evaluate(batches: Iterable[Batch], ema: bool = False) -> Score:
            return self.train_step.evaluate(
                itertools.takewhile(lambda _: not self.interrupts.reason(), batches), ema=ema
            )

        state, (score, damaged) = self.state, self.loaders.validate(evaluate)
        self.reporter.damaged(damaged, "counted as wrong")
        ema_score = self.loaders.validate(partial(evaluate, ema=True))[0] if self.train_step.average else None
        (reason,) = self.world.highest(self.interrupts.reason())
        if not reason:
            state.val, state.val_ema = score, ema_score
            self.reporter.evaluated(state.step, score, ema_score)
        is_best = not reason and (state.best is None or score.correct1 > state.best.correct1)
        self._save(is_final=bool(reason) or state.step >= last_step, is_best=is_best)
        return reason

    def _save(self, *, is_final: bool, is_best: bool = False) -> None:
        if where := first_non_finite(self.train_step, self._batch, backward=False):
            if is_final:
                raise self._diverged("the model no longer gives finite outputs")
            self.reporter.say(f"warning: step {self.state.step} is not saved: there is an inf or a NaN in {where}")
            self._saver.postpone()
            return
        self._count_damage()
        if is_best:
            self.state.best = self.state.val
        self._saver.save(
            snapshot(self.state, self.train_step, self.loaders, self.reporter.curve_lengths()), is_best=is_best
        )

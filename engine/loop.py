"""The training loop."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from data.batches import Batch
from engine import checkpoint
from engine.auditor import Auditor
from engine.config import Config
from engine.feed import Feed
from engine.meter import Score
from engine.pace import WARMUP_STEPS, Stopwatch, paced, peak_memory
from engine.profiler import profiled
from engine.reporter import Reporter
from engine.schedule import Schedule
from engine.step import Learner
from engine.stepper import Stepper
from engine.world import World

STARVED = 0.25  # the share of a step that the host may wait for the loader without a warning


@dataclass
class Loop:
    config: Config
    world: World
    feed: Feed
    learner: Learner
    schedule: Schedule
    auditor: Auditor
    reporter: Reporter
    folder: Path
    best: Score | None = None
    _warned_of_loader: bool = False
    stepper: Stepper = field(init=False)
    stopwatch: Stopwatch = field(init=False)

    def run(self, steps: range) -> Score:
        """Trains over `steps`, and returns the last validation score."""
        self.stepper = Stepper(self.learner)
        self.stopwatch = Stopwatch(self.config.train.batch_size)
        with closing(self.feed.train(steps)) as stream:
            numbered = enumerate(paced(self.stopwatch.time_loading(stream), self.world.device), steps.start)
            for step, batches in profiled(numbered, self.config.profile, self.world, self.folder):
                if step == 0:
                    self.reporter.first_batch(batches[0].pixels)
                lr = self.schedule.lr(step)
                self.stepper.step(batches, lr)
                self.reporter.step_done()

                done = step + 1
                ends_epoch = done % self.feed.sampler.steps_per_epoch == 0 or done == steps.stop
                if ends_epoch or done % self.config.log.every_steps == 0 or done == steps.start + WARMUP_STEPS:
                    self._log(done, lr)
                if self.auditor.is_due(done):
                    self._audit(done, batches[0])
                if ends_epoch:
                    score = self._evaluate_and_save(done)
                    self.stopwatch.restart()
        return score

    def _log(self, step: int, lr: float) -> None:
        score = self.learner.meter.collect(self.world)
        scaler = self.learner.updater.scaler_state()
        scalars = {
            **score.scalars("train"),
            "optim/lr": lr,
            "optim/loss_scale": scaler.get("scale", 1.0),
            "optim/skipped_steps": scaler.get("skipped_steps", 0),
            **self.stopwatch.lap(),
            "perf/peak_memory": peak_memory(self.world.device),
        }
        self.reporter.trained(step, scalars)
        damage = self.feed.train_damage
        self.reporter.damaged(damage.record(damage.gather(self.world)), "replaced")
        damage.check(len(self.feed.data.train), self.config.data.max_damaged)
        if not self._warned_of_loader and self.stopwatch.is_warm:
            self._warn_if_starved(scalars["perf/reader_cost"] / scalars["perf/batch_cost"])

    def _warn_if_starved(self, share_waited: float) -> None:
        share_waited = max(self.world.gather(share_waited))  # the slowest rank holds up the rest
        if share_waited > STARVED:
            self._warned_of_loader = True
            self.reporter.say(
                f"warning: {share_waited:.0%} of each step is spent waiting for images. {self.feed.advice()}"
            )

    def _audit(self, step: int, batch: Batch) -> None:
        with self.stopwatch.paused(self.world.device):
            self.reporter.audited(step, self.auditor.during_training(batch, self.learner.model.state_dict()))

    def _evaluate_and_save(self, step: int) -> Score:
        score, damaged = self.feed.validate(self.learner.evaluate)
        self.reporter.damaged(damaged, "counted as wrong")
        self.reporter.evaluated(step, score)
        names = ["last.pt"]
        if self.best is None or score.correct1 > self.best.correct1:
            self.best = score
            names.insert(0, "best.pt")  # first, so that last.pt never records a best that was not saved
        best, paths = self.best, [self.folder / "checkpoints" / name for name in names]
        self.world.on_main(
            lambda: checkpoint.save(
                checkpoint.snapshot(self.learner, self.config, self.feed.data.classes, step, score, best), paths
            )
        )
        return score

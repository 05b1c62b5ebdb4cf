"""The training loop."""

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch

from halfstep.data.batches import Batch
from halfstep.data.errors import DataError
from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.checkpoints.checkpoint import Saver
from halfstep.engine.checkpoints.resume import RunState, snapshot
from halfstep.engine.config.schedule import Schedule
from halfstep.engine.job import out_of_memory
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.pictures import as_seen
from halfstep.engine.runtime.errors import Diverged, UserError
from halfstep.engine.runtime.interrupts import Interrupts
from halfstep.engine.runtime.meter import Confusion, Score
from halfstep.engine.runtime.pace import WARMUP_STEPS, paced
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper
from halfstep.engine.training.monitor import Monitor, diverged, fault_before_saving, first_non_finite
from halfstep.engine.training.stopping import Stopping
from halfstep.engine.weights.best import Ranking

T = TypeVar("T")
Profiled = Callable[[Iterable[tuple[int, list[Batch]]]], Iterable[tuple[int, list[Batch]]]]


class NoRoom(UserError):
    """Out of memory even without the graphs. Every rank gets it, between two steps."""


@dataclass
class Trainer:
    loaders: DataLoaders
    train_step: TrainStep
    schedule: Schedule
    auditor: Auditor
    monitor: Monitor
    saver: Saver
    interrupts: Interrupts
    profiled: Profiled
    state: RunState
    stopping: Stopping = field(default_factory=Stopping)
    has_callbacks: bool = False
    _is_asked_to_stop: bool = False

    def __post_init__(self) -> None:
        self.world, self.reporter, self.stepper = self.train_step.world, self.monitor.reporter, Stepper(self.train_step)
        self.ranking = Ranking(self.saver.best_by, self.stopping.target_top1)
        self._batch = self.loaders.batch_at(self.state.step)  # the latest, for audits and for finding what diverged

    def run(self, last_step: int) -> int:
        """Trains to `last_step` or an early stop, evaluates, saves and returns 0. Or saves and returns the signal."""
        self._began = time.monotonic() - self.state.seconds
        self.loaders.timeout.is_stopping = self.interrupts.reason
        with closing(self.saver), closing(self.loaders), self.interrupts.caught(self.loaders.timeout.interrupt):
            try:
                reason = self._run(last_step)
            except (DataError, NoRoom) as fault:  # every rank gets it, between two steps
                reason = self._save_after(fault)
            self.saver.wait()
        return reason

    def _run(self, last_step: int) -> int:
        state, reason = self.state, 0
        if state.step > 0 and state.val is None and self._evaluates(last_step):
            reason = self._evaluate_and_save(last_step)  # an evaluation that was interrupted
        if not reason and not self.stopped_by():
            reason = self._train(range(state.step, last_step))
        if not reason and state.val is None:  # a callback has stopped it between evaluations
            reason = self._evaluate_and_save(last_step)
        if not reason:
            self.saver.wait()
            self._check_outcome()
        return reason

    def _save_after(self, fault: Exception) -> int:
        """Returns the signal, if the wait for data was cut short by one."""
        self._note_time()
        (reason,) = self.world.highest(self.interrupts.reason())
        if not reason and not self.state.step:
            raise fault
        self._save(is_final=True)
        self.saver.wait()
        if not reason:
            resume = f"The run is saved at step {self.state.step}. The same command and run.dir resume it."
            raise UserError(f"{fault}\n{resume}") from fault
        self.reporter.say(f"warning: {fault}")
        return reason

    def _check_outcome(self) -> None:
        """Reaching the last step is no success if the model overflows, or has never been updated."""
        state, scaler = self.state, self.train_step.updater.scaler_state()
        assert state.val
        is_over = state.step == self.schedule.total_steps or self.stopped_by() == "patience"
        if not state.val.is_finite or (is_over and state.val.has_exploded):  # on the way it may yet recover
            raise self._diverged(f"the validation loss is {state.val.loss:.3g}")
        if is_over and scaler.get("skipped_steps") == state.step:
            lower = max(self.train_step.config.precision.min_scale, min(1024, scaler["scale"] / 4))
            raise Diverged(
                f"nothing was learnt: all {state.step} steps overflowed and were skipped.\n"
                f"Try precision.initial_scale={lower:g} or precision=bf16, in a new run.dir."
            )

    def _train(self, steps: range) -> int:
        state, stopwatch = self.state, self.monitor.stopwatch
        if steps:
            state.note_setup(self.train_step)
        stopwatch.earlier = state.timed
        stopwatch.restart()
        with closing(self.loaders.train(steps)) as stream:
            # No rank begins a step until all have their batches: stuck in the all-reduce, it could not save.
            fetch = partial(next, stopwatch.time_loading(stream))
            fetched = (self.world.on_all(fetch) for _ in steps)
            for step, batches in self.profiled(enumerate(paced(fetched, self.world.device), steps.start)):
                lr, done = self.schedule.lr(step), step + 1
                ends_epoch = done % self.loaders.sampler.steps_per_epoch == 0 or done >= steps.stop
                is_logged = ends_epoch or done % self.monitor.every_steps == 0 or done == steps.start + WARMUP_STEPS
                self.train_step.updater.measures_norm = is_logged
                self._with_room(partial(self.stepper.fit_to, batches))
                self.stepper.step(batches, lr, step, self.schedule.ema_rate(step))
                state.step, state.val, state.val_ema, self._batch = done, None, None, batches[0]
                if step == 0 and self.world.is_main:
                    mix = self.train_step.mixer.table[0] if self.train_step.mixer else None
                    self.reporter.first_batch(as_seen(batches[0], mix, self.loaders.data.classes))
                self.reporter.step_done()
                self._note_time()

                reason, save_due = self.world.highest(self.interrupts.reason(), self.saver.is_due(state.step))
                if is_logged:
                    if symptom := self.monitor.log(self.train_step, state.step, lr):
                        raise self._diverged(symptom)
                    state.ips, state.timed = stopwatch.images_per_second(), stopwatch.timed()
                    self._hear_callbacks()
                if self.auditor.is_due(state.step) and not reason:
                    with stopwatch.paused(self.world.device):
                        weights = self.train_step.model.state_dict()
                        report = self._with_room(partial(self.auditor.audit, self._batch, weights))
                        self.reporter.audited(state.step, report)
                if self._evaluates(steps.stop) and not reason:
                    reason = self._evaluate_and_save(steps.stop)
                    stopwatch.restart()
                elif reason or save_due or ends_epoch:
                    with stopwatch.paused(self.world.device):
                        self._save(is_final=bool(reason))
                if reason or self.stopped_by():
                    return reason
        return 0

    def stopped_by(self) -> str | None:
        return self.stopping.reason(self.state) or ("callback" if self._is_asked_to_stop else None)

    def _hear_callbacks(self) -> None:
        """They run on rank 0, and all ranks must stop together."""
        if self.has_callbacks:
            self._is_asked_to_stop = any(self.world.highest(self.reporter.run.is_stopping))

    def _note_time(self) -> None:
        self.state.seconds = time.monotonic() - self._began

    def _is_scheduled(self) -> bool:
        return self.state.step % (self.stopping.every_epochs * self.loaders.sampler.steps_per_epoch) == 0

    def _evaluates(self, last_step: int) -> bool:
        return self._is_scheduled() or self.state.step >= last_step

    def _evaluate_and_save(self, last_step: int) -> int:
        """A stop request abandons the evaluation, which could outlast the job scheduler's grace period."""
        classes, confusions = self.loaders.data.classes, dict[bool, Confusion]()

        def evaluate(batches: Iterable[Batch], ema: bool) -> Score:
            confusions[ema] = confusion = self.world.on_all(partial(Confusion, len(classes), self.world.device))
            until_stopped = itertools.takewhile(lambda _: not self.interrupts.reason(), batches)
            score = self.train_step.evaluate(until_stopped, ema=ema, watch=confusion.add)
            return replace(score, balanced_top1=confusion.balanced_top1(self.world))

        def validate(ema: bool) -> tuple[Score, list[str]]:
            return self._with_room(partial(self.loaders.validate, partial(evaluate, ema=ema)))

        state, (score, damaged) = self.state, validate(ema=False)
        self.reporter.damaged(damaged, "counted as wrong")
        ema_score = validate(ema=True)[0] if self.train_step.average else None
        self._note_time()
        (reason,) = self.world.highest(self.interrupts.reason())
        if not reason:
            state.val, state.val_ema = score, ema_score
            if self._is_scheduled():  # so that a stop at train.max_steps uses up no patience
                state.scores.append(state.top1() or 0)
            self.reporter.evaluated(state.step, score, ema_score)
            if not score.is_finite:
                self.reporter.say("warning: the model overflows on the validation images, so this is no best.pt")
            elif ema_score and not ema_score.is_finite:
                self.reporter.say("warning: the moving average overflows on the validation images, so it has no score")
            if confusions[False].is_whole:
                self.reporter.confused(state.step, confusions[False].counts, classes)
            self._hear_callbacks()
        is_best = not reason and score.is_finite and self.ranking.beats_best(state)
        self._save(is_final=bool(reason or self.stopped_by()) or state.step >= last_step, is_best=is_best)
        return reason

    def _save(self, *, is_final: bool, is_best: bool = False) -> None:
        try:
            where = self._with_room(partial(fault_before_saving, self.train_step, self._batch))
        except NoRoom:
            where = first_non_finite(self.train_step, None)
        if where:
            if is_final:
                raise self._diverged("the model no longer gives finite outputs")
            self.reporter.say(f"warning: step {self.state.step} is not saved: there is an inf or a NaN in {where}")
            self.saver.postpone()
            return
        self.monitor.count_damage()
        if is_best and self.state.val:
            self.state.best_weights, self.state.best = self.ranking.better_of(self.state.val, self.state.val_ema)
        curves = self.reporter.curve_lengths()
        saved = self._with_room(partial(snapshot, self.state, self.train_step, self.loaders, curves))
        self.saver.save(saved, is_best=is_best)
        if self.has_callbacks:  # which may want to copy the file
            self.saver.wait()
            self.reporter.saved(self.state.step)
            self._hear_callbacks()

    def _with_room(self, action: Callable[[], T]) -> T:
        """If `action` runs out of memory, as when another process has taken some, it is tried without the graphs."""
        with suppress(torch.OutOfMemoryError):  # leaving the handler frees the tensors that its traceback holds
            return action()
        self.reporter.say(f"warning: out of memory at step {self.state.step}. Going on without CUDA graphs.")
        self.stepper.drop_graphs()
        with suppress(torch.OutOfMemoryError):
            return action()
        self.stepper.drop_graphs()  # to free what it left, for the save
        raise NoRoom(out_of_memory(self.train_step.config, self.world))

    def _diverged(self, symptom: str) -> UserError:
        self.stepper.drop_graphs()  # the diagnosis needs the memory for a step of its own
        return diverged(self.train_step, self._batch, self.state.step, symptom)

"""The training loop, and the parts that it runs."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from halfstep.data.batches import Batch
from halfstep.data.errors import DataError
from halfstep.engine.checkpoints.best import Ranking
from halfstep.engine.checkpoints.checkpoint import Checkpoint, Saver
from halfstep.engine.checkpoints.resume import restore, set_best_aside, snapshot
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.config import Config
from halfstep.engine.config.keys import flatten
from halfstep.engine.config.schedule import Schedule, last_step_of
from halfstep.engine.job import begin_run, open_loaders, out_of_memory
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.reporting.callbacks import Callback, Run
from halfstep.engine.reporting.console import ConsoleReporter
from halfstep.engine.reporting.pictures import as_seen
from halfstep.engine.reporting.profiler import profiled
from halfstep.engine.reporting.records import Records
from halfstep.engine.reporting.reporters import Reporter, Reporters, UserCallback
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.interrupts import Interrupts
from halfstep.engine.runtime.pace import WARMUP_STEPS, hardware_of, paced
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper
from halfstep.engine.training.classifier import fit_classifier
from halfstep.engine.training.divergence import check_learnt, diverged, fault_before_saving, first_non_finite
from halfstep.engine.training.introduction import introduction
from halfstep.engine.training.monitor import Monitor
from halfstep.engine.training.own_parts import check_outputs
from halfstep.engine.training.rehearsal import Kernels
from halfstep.engine.training.stopping import stop_reason
from halfstep.engine.training.validation import Validation, has_lost_its_room, passes_of, plan_cache, validate
from halfstep.engine.weights import Weights
from halfstep.engine.weights.pretrained import load_for_training
from halfstep.ops.fusion import use_plans

T = TypeVar("T")


class NoRoom(UserError):
    """Out of memory even without the graphs. Every rank gets it, between two steps."""


class Trainer:
    """Every rank has one, and all call it together. A `reason` to stop is a signal's number, TIME_LIMIT or 0."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        world: DistributedContext,
        kernels: Kernels,
        model: nn.Module | None,
        callbacks: Sequence[Callback],
        interrupts: Interrupts,
    ) -> None:
        self.config, self.world, self.kernels, self.interrupts = config, world, kernels, interrupts
        self.folder = Path(str(config.run.dir))
        self.loaders = open_loaders(config, world, data)
        self.steps_per_epoch = self.loaders.sampler.steps_per_epoch
        self.last_step = last_step_of(config.train, self.steps_per_epoch)
        self.schedule = Schedule.of(config.train, config.optim, config.ema, self.steps_per_epoch)
        self.train_step = TrainStep(
            config, len(data.classes), world, kernels.convs, model, self.loaders.class_weights, teacher=kernels.teacher
        )
        use_plans(self.train_step.model, kernels.fusion_plans)
        if model is not None:
            check_outputs(self.train_step, data)
        self.stepper = Stepper(self.train_step)
        self.monitor = Monitor(self.train_step, self.loaders)
        self.saver = Saver(self.folder / "checkpoints", config.checkpoint, world)
        self.ranking = Ranking(config.checkpoint.best_by, config.train.target_top1)
        self.state = RunState(config.train.epochs)

        self.callback_failures: list[BaseException] = []
        self._callbacks = [UserCallback(callback, self.callback_failures) for callback in callbacks]
        self._has_callbacks = any(world.highest(bool(callbacks)))  # a script may give them to rank 0 alone
        self._is_asked_to_stop = False
        self._origin: str | None = None
        self._notes: list[str] = []
        self._curves: dict[str, int] = {}  # each file's length at the checkpoint
        self._records: Records | None = None

    def start_from(self, weights: Weights) -> None:
        model, classes = self.train_step.model, self.loaders.data.classes
        fit = partial(fit_classifier, self.train_step, self.loaders) if self.config.model.fit_classifier else None
        self._origin = self.world.on_main(lambda: load_for_training(model, weights, classes, fit))
        self.train_step.start_from(self.world.on_main(lambda: self.train_step.state_dict()["model"]))

    def resume(self, saved: Checkpoint, *, is_rescored: bool) -> None:
        """`is_rescored` if the validation images have changed since."""
        restore(saved, self.train_step, self.loaders)
        self.state, self._curves, self._notes = RunState.of(saved), saved["curves"], saved["notes"]
        if is_rescored:
            self._notes.append(self.world.on_main(lambda: set_best_aside(self.folder, self.state.step)))
            self.state.forget_scores()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Opens the run's records and its console, and prints its header."""
        self.world.on_main(lambda: begin_run(self.folder, self.config))
        reporters: list[Reporter] = []
        if self.world.is_main:
            self._records = Records(self.folder, flatten(self.config), self._curves, self.state)
            steps = range(self.state.step, self.last_step)
            num_classes = len(self.loaders.data.classes)
            console = ConsoleReporter(steps, self._epoch_of, num_classes, self.interrupts.output_closed)
            reporters = [self._records, console, *self._callbacks]
        run = Run(self.folder, flatten(self.config), self.train_step.model)
        self.reporters = Reporters(run, self.state, self.steps_per_epoch, reporters)
        with closing(self.reporters):
            self._latest_batch = self.loaders.batch_at(self.state.step)  # for audits, and for finding what diverged
            ops, step = self.train_step.ops, self.state.step
            teacher = self.kernels.teacher
            sources = {"start": self._origin, "learns": teacher.description if teacher else None}
            self.reporters.say(introduction(self.config, self.loaders, ops, step, sources, self._open_cache()))
            for note in self._notes:
                self.reporters.say(f"note   {note}")
            if self.kernels.first_audit:
                self.reporters.notify("on_audit", self.kernels.first_audit, True)
            yield

    def train(self) -> int:
        """Trains to the last step or an early stop, validates and saves. Or saves, and returns the reason to stop."""
        self._first_step, self._began = self.state.step, time.monotonic() - self.state.seconds
        self.loaders.timeout.is_stopping = self.interrupts.reason
        with closing(self.saver), closing(self.loaders), self.interrupts.caught(self.loaders.timeout.interrupt):
            try:
                reason = self._train_and_validate()
            except (DataError, NoRoom) as fault:  # every rank gets it, between two steps
                reason = self._save_after(fault)
            self.saver.wait()
        return reason

    def stopped_by(self) -> str | None:
        return stop_reason(self.config.train, self.state) or ("callback" if self._is_asked_to_stop else None)

    def _open_cache(self) -> str:
        """Claims the memory for the validation crops, and returns the header's line on them."""
        plan = plan_cache(self.config, self.loaders, fits_card=self.kernels.has_room_for_cache)
        try:
            self.loaders.val.cache_on(plan.device)
        except torch.OutOfMemoryError:
            return "streamed, since the memory for their crops was refused"
        return plan.summary

    def _train_and_validate(self) -> int:
        state, reason = self.state, 0
        if state.step > 0 and state.val is None and self._is_validation_due():
            reason = self._validate_and_save()  # a validation that was interrupted
        if not reason and not self.stopped_by() and state.step < self.last_step:
            reason = self._loop()
        if not reason and state.val is None:  # a callback has stopped it between validations
            reason = self._validate_and_save()
        if not reason:
            self.saver.wait()
            self._check_outcome()
        return reason

    def _loop(self) -> int:
        with self._batches() as stream:
            for batches in stream:
                self._step(batches)
                reason, is_save_due = self.world.highest(self.interrupts.reason(), self.saver.is_due(self.state.step))
                if self._is_logged(self.state.step):
                    self._log()
                if reason:
                    self._save_between_steps(is_final=True)
                    return reason
                if self.kernels.auditor.is_due(self.state.step):
                    self._audit()
                if self._is_validation_due():
                    reason = self._validate_and_save()
                elif is_save_due or self._ends_epoch(self.state.step):
                    self._save_between_steps(is_final=False)
                if reason or self.stopped_by():
                    return reason
        return 0

    @contextmanager
    def _batches(self) -> Iterator[Iterator[list[Batch]]]:
        """Each remaining step's micro-batches."""
        state, stopwatch, world = self.state, self.monitor.stopwatch, self.world
        state.note_setup(self.train_step.setup(), hardware_of(world.device, world.size))
        stopwatch.earlier = state.timed
        stopwatch.restart()
        steps = range(state.step, self.last_step)
        with closing(self.loaders.train(steps)) as loaded:
            # No rank begins a step until all have their batches: stuck in the all-reduce, it could not save.
            fetch = partial(next, stopwatch.time_loading(loaded))
            fetched = paced((world.on_all(fetch) for _ in steps), world.device)
            with closing(profiled(fetched, steps.start, self.config.profile, world, self.folder)) as stream:
                yield stream

    def _step(self, batches: list[Batch]) -> None:
        state, step = self.state, self.state.step
        self.train_step.updater.measures_norm = self._is_logged(step + 1)
        self._with_room(partial(self.stepper.fit_to, batches))
        self.stepper.step(batches, self.schedule.lr(step), step, self.schedule.ema_rate(step))
        state.step, state.val, state.val_ema = step + 1, None, None
        self._latest_batch = batches[0]
        if step == 0 and self.world.is_main:
            mix = self.train_step.mixer.table[0] if self.train_step.mixer else None
            self.reporters.notify("on_first_batch", as_seen(batches[0], mix, self.loaders.data.classes))
        self.reporters.notify("on_step")
        self._note_time()

    def _log(self) -> None:
        if symptom := self.monitor.log(self.reporters, self.schedule.lr(self.state.step - 1)):
            raise self._diverged(symptom)
        self.state.ips, self.state.timed = self.monitor.stopwatch.images_per_second(), self.monitor.stopwatch.timed()
        self._hear_callbacks()

    def _audit(self) -> None:
        with self.monitor.stopwatch.paused(self.world.device):
            weights = self.train_step.model.state_dict()
            report = self._with_room(partial(self.kernels.auditor.audit, self._latest_batch, weights))
            self.reporters.notify("on_audit", report, False)

    def _validate_and_save(self) -> int:
        plain, averaged = self._validate()
        self._note_time()
        (reason,) = self.world.highest(self.interrupts.reason())
        if not reason:
            self._record_scores(plain, averaged)
        is_best = not reason and plain.score.is_finite and self.ranking.beats_best(self.state)
        self._save(is_final=bool(reason or self.stopped_by()) or self.state.step >= self.last_step, is_best=is_best)
        self.monitor.stopwatch.restart()
        return reason

    def _validate(self) -> tuple[Validation, Validation | None]:
        if has_lost_its_room(self.loaders):
            self._drop_cache()
        results: dict[str, Validation] = {}
        for names in passes_of(self.train_step):
            run_pass = partial(validate, self.train_step, self.loaders, self.interrupts.reason, names)
            scored, newly_damaged = self._with_room(run_pass)
            self.reporters.warn_of_damage(newly_damaged, "counted as wrong")
            results |= scored
        return results["model"], results.get("ema")

    def _record_scores(self, plain: Validation, averaged: Validation | None) -> None:
        state = self.state
        state.val, state.val_ema = plain.score, averaged.score if averaged else None
        if self._is_validation_scheduled():  # so that a stop at train.max_steps uses up no patience
            state.scores.append(state.top1() or 0)
        scalars = state.val.scalars("val") | (state.val_ema.scalars("val_ema") if state.val_ema else {})
        self.reporters.notify("on_evaluation", scalars)
        if not state.val.is_finite:
            self.reporters.say("warning: the model overflows on the validation images, so this is no best.pt")
        elif state.val_ema and not state.val_ema.is_finite:
            self.reporters.say("warning: the moving average overflows on the validation images, so it has no score")
        if plain.confusion.is_whole:
            self.reporters.notify("on_confusion", plain.confusion.counts, self.loaders.data.classes)
        self._hear_callbacks()

    def _save_between_steps(self, *, is_final: bool) -> None:
        with self.monitor.stopwatch.paused(self.world.device):
            self._save(is_final=is_final)

    def _save(self, *, is_final: bool, is_best: bool = False) -> None:
        try:
            where = self._with_room(partial(fault_before_saving, self.train_step, self._latest_batch))
        except NoRoom:
            where = first_non_finite(self.train_step, None)
        if where and is_final:
            raise self._diverged("the model no longer gives finite outputs")
        if where:
            self.reporters.say(f"warning: step {self.state.step} is not saved: there is an inf or a NaN in {where}")
            self.saver.postpone()
            return
        self.monitor.count_damage(self.reporters)
        if is_best and self.state.val:
            self.state.best_weights, self.state.best = self.ranking.better_of(self.state.val, self.state.val_ema)
        curves = self._records.lengths() if self._records else {}
        saved = self._with_room(partial(snapshot, self.state, self.train_step, self.loaders, curves))
        self.saver.save(saved, is_best=is_best)
        if self._has_callbacks:  # which may want to copy the file
            self.saver.wait()
            self.reporters.notify("on_save", self.folder / "checkpoints" / "last.pt")
            self._hear_callbacks()

    def _save_after(self, fault: Exception) -> int:
        """Returns the reason to stop, if one cut the wait for data short."""
        self._note_time()
        (reason,) = self.world.highest(self.interrupts.reason())
        if not reason and not self.state.step:
            raise fault
        self._save(is_final=True)
        self.saver.wait()
        if not reason:
            resume = f"The run is saved at step {self.state.step}. The same command and run.dir resume it."
            raise UserError(f"{fault}\n{resume}") from fault
        self.reporters.say(f"warning: {fault}")
        return reason

    def _check_outcome(self) -> None:
        """Reaching the last step is no success if the model overflows, or has never been updated."""
        score = self.state.val
        assert score
        is_over = self.state.step == self.schedule.total_steps or self.stopped_by() == "patience"
        if not score.is_finite or (is_over and score.has_exploded):  # on the way it may yet recover
            raise self._diverged(f"the validation loss is {score.loss:.3g}")
        if is_over:
            check_learnt(self.train_step, self.state.step)

    def _with_room(self, action: Callable[[], T]) -> T:
        """If `action` runs out of memory, as when another process has taken some, it is tried again with more.

        For that the run gives up any validation crops that it keeps on the card, and then its graphs.
        """
        with suppress(torch.OutOfMemoryError):  # leaving the handler frees the tensors that its traceback holds
            return action()
        if self.loaders.val.cache and self.loaders.val.cache.device.type == "cuda":
            self._drop_cache()
            gc.collect()  # an error that the ranks have shared may still hold the crops
            torch.cuda.empty_cache()
            with suppress(torch.OutOfMemoryError):
                return action()
        self.reporters.say(f"warning: out of memory at step {self.state.step}. Going on without CUDA graphs.")
        self.stepper.drop_graphs()
        with suppress(torch.OutOfMemoryError):
            return action()
        self.stepper.drop_graphs()  # to free what it left, for the save
        raise NoRoom(out_of_memory(self.config, self.world))

    def _drop_cache(self) -> None:
        self.reporters.say(f"warning: short of memory at step {self.state.step}. Validation is streamed from now on.")
        self.loaders.val.cache_on(None)

    def _diverged(self, symptom: str) -> UserError:
        self.loaders.val.cache_on(None)
        self.stepper.drop_graphs()  # the diagnosis needs the memory for a step of its own
        return diverged(self.train_step, self._latest_batch, self.state.step, symptom)

    def _hear_callbacks(self) -> None:
        """They run on rank 0, and all ranks must stop together."""
        if self._has_callbacks:
            self._is_asked_to_stop = any(self.world.highest(self.reporters.run.is_stopping))

    def _note_time(self) -> None:
        self.state.seconds = time.monotonic() - self._began

    def _is_logged(self, step: int) -> bool:
        ends_warmup = step == self._first_step + WARMUP_STEPS
        return self._ends_epoch(step) or ends_warmup or step % self.config.log.every_steps == 0

    def _ends_epoch(self, step: int) -> bool:
        """Epochs that the recipe finds too short are logged and saved only when they are evaluated."""
        recipe = self.config.recipe
        epochs = self.config.eval.every_epochs if self.steps_per_epoch * recipe.epochs < recipe.min_steps else 1
        return step % (epochs * self.steps_per_epoch) == 0 or step >= self.last_step

    def _is_validation_scheduled(self) -> bool:
        return self.state.step % (self.config.eval.every_epochs * self.steps_per_epoch) == 0

    def _is_validation_due(self) -> bool:
        return self._is_validation_scheduled() or self.state.step >= self.last_step

    def _epoch_of(self, step: int) -> str:
        return f"epoch {(step - 1) // self.steps_per_epoch + 1}/{self.config.train.epochs}"

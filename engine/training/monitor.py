"""Logs a run's progress, and watches for divergence, damaged images and a slow loader."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from halfstep.data.batches import Batch
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.reporting.reporter import Reporter
from halfstep.engine.runtime.errors import Diverged, UserError
from halfstep.engine.runtime.pace import Stopwatch, peak_memory
from halfstep.engine.runtime.precision import autocast
from halfstep.engine.train_step.step import Objective, TrainStep
from halfstep.ops.conv.autotune.trials import without_autotuning

STARVED = 0.25  # the share of a step that the host may wait for the loader without a warning
CHECKED_IMAGES = 8  # before a save. They run unfused, beside the graphs' pools


@dataclass
class Monitor:
    loaders: DataLoaders
    reporter: Reporter
    stopwatch: Stopwatch
    every_steps: int
    max_skips: int
    _warned_of_loader: bool = False

    def log(self, train_step: TrainStep, step: int, lr: float) -> str | None:
        """Logs the metrics, which waits for the device. Returns the symptom if training has diverged."""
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
        self.reporter.trained(step, scalars)
        self.count_damage()
        self._warn_if_starved(scalars["perf/reader_cost"] / scalars["perf/batch_cost"])
        if (skips := scaler.get("skips_in_a_row", 0)) >= self.max_skips:
            return f"{skips} steps in a row overflowed, down to a loss scale of {scaler['scale']:g}"
        return None if scaler or math.isfinite(score.loss) else f"the loss is {score.loss}"

    def count_damage(self) -> None:
        damage = self.loaders.train_damage
        self.reporter.damaged(damage.record(damage.gather(self.loaders.world)), "replaced")

    def _warn_if_starved(self, waited: float) -> None:
        if self.stopwatch.is_warm and not self._warned_of_loader:
            waited = max(self.loaders.world.gather(waited))  # the slowest rank holds up the rest
            if waited > STARVED:
                self._warned_of_loader = True
                advice = self.loaders.advice()
                self.reporter.say(f"warning: {waited:.0%} of a step is spent waiting for images. {advice}")


def fault_before_saving(train_step: TrainStep, batch: Batch) -> str | None:
    """Finite weights may still overflow, so a few images are run through them."""
    with without_autotuning():
        return first_non_finite(train_step, Batch(*(part[:CHECKED_IMAGES] for part in batch)), backward=False)


def first_non_finite(train_step: TrainStep, batch: Batch | None, *, backward: bool = False) -> str | None:
    """Names the first tensor with an inf or a NaN on any rank: in the weights, or on running `batch`."""
    found = train_step.world.on_all(partial(_non_finite_here, train_step, batch, backward))
    return next((theirs[0] for theirs in train_step.world.gather(found[:1]) if theirs), None)


def _non_finite_here(train_step: TrainStep, batch: Batch | None, backward: bool) -> list[str]:
    """It changes no state."""
    model = train_step.model
    statistics = [(name, buffer) for name, buffer in model.named_buffers() if "running_" in name]  # a mask may hold inf
    found = [f"the weights of {name}" for name, value in (*model.named_parameters(), *statistics) if not _finite(value)]
    if batch is None:
        return found

    def watch(name: str, _layer: object, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        if not found and not all(map(_finite, tree_leaves(output)[:1])):
            found.append(f"the output of {name}")

    with ExitStack() as undo, torch.set_grad_enabled(backward):
        for buffer in model.buffers():
            undo.callback(buffer.detach().copy_, buffer.detach().clone())
        for name, layer in train_step.model.named_modules():
            if not any(layer.children()):
                undo.enter_context(layer.register_forward_hook(partial(watch, name)))
        with autocast(train_step.world.device, train_step.dtype):
            loss, _ = Objective(train_step.model, train_step.ops, label_smoothing=0.0)(*batch)
        if backward:
            trained = {name: weight for name, weight in train_step.model.named_parameters() if weight.requires_grad}
            scaled = train_step.updater.scale(loss)
            grads = dict(zip(trained, torch.autograd.grad(scaled, [*trained.values()], allow_unused=True), strict=True))
            found += [f"the gradient of {name}" for name in reversed(grads) if not _finite(grads[name])]
    return found


def diverged(train_step: TrainStep, batch: Batch, step: int, symptom: str) -> UserError:
    config = train_step.config
    try:
        where = first_non_finite(train_step, batch, backward=True)
    except torch.OutOfMemoryError:  # unfused, a step takes more memory than the run's own
        where = first_non_finite(train_step, None)
    wider = ", or precision=bf16" if config.precision.name == "fp16" else ""
    return Diverged(
        f"training has diverged by step {step}: {symptom}. "
        + (f"The first inf or NaN is in {where}.\n" if where else "The latest batch alone does not show where.\n")
        + f"Try an optim.lr below {config.optim.lr:g}, more optim.warmup_epochs, optim.max_grad_norm=1{wider}, "
        "in a new run.dir. best.pt has not been replaced by diverged weights."
    )


def _finite(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())

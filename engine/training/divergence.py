"""Finds out whether training has diverged, and where."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from halfstep.data.batches import Batch
from halfstep.engine.runtime.errors import Diverged, UserError
from halfstep.engine.train_step.step import Objective, TrainStep
from halfstep.ops.conv.autotune.trials import without_autotuning
from halfstep.ops.runtime.precision import autocast

CHECKED_IMAGES = 8  # before a save. They run unfused, beside the graphs' pools


def fault_before_saving(train_step: TrainStep, batch: Batch) -> str | None:
    """Finite weights may still overflow, so a few images are run through them."""
    with without_autotuning():
        return first_non_finite(train_step, batch.first(CHECKED_IMAGES), backward=False)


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
            loss, _ = Objective(model, train_step.normalize, train_step.criterion, label_smoothing=0.0)(*batch)
            if backward and train_step.teacher and not _finite(train_step.teacher(batch.pixels)):
                found.append("the output of the teacher")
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
    place = f"The first inf or NaN is in {where}" if where else "The latest batch alone does not show where"
    return Diverged(
        f"training has diverged by step {step}: {symptom}. {place}.\n"
        f"Try an optim.lr below {config.optim.lr:g}, more optim.warmup_epochs, optim.max_grad_norm=1{wider}, "
        "in a new run.dir. best.pt has not been replaced by diverged weights."
    )


def check_learnt(train_step: TrainStep, steps: int) -> None:
    scaler = train_step.updater.scaler_state()
    if scaler.get("skipped_steps") == steps:
        lower = max(train_step.config.precision.min_scale, min(1024, scaler["scale"] / 4))
        raise Diverged(
            f"nothing was learnt: all {steps} steps overflowed and were skipped.\n"
            f"Try precision.initial_scale={lower:g} or precision=bf16, in a new run.dir."
        )


def _finite(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.numel():
        return True
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())

"""Finds where a diverged model first goes non-finite."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.precision import autocast
from halfstep.engine.train_step.step import Objective, TrainStep


def first_non_finite(train_step: TrainStep, batch: Batch, *, backward: bool) -> str | None:
    """Tries `batch` on every rank, changing nothing, and names the first tensor to hold an inf or a NaN."""
    found = [f"the weights of {name}" for name, value in train_step.model.state_dict().items() if not _finite(value)]

    def watch(name: str, _layer: object, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        if not found and not _finite(output if isinstance(output, Tensor) else output[0]):
            found.append(f"the output of {name}")

    with ExitStack() as undo, torch.set_grad_enabled(backward):
        train_step.statistics.keep()
        undo.callback(train_step.statistics.roll_back)
        for name, layer in train_step.model.named_modules():
            if not any(layer.children()):
                undo.enter_context(layer.register_forward_hook(partial(watch, name)))
        with autocast(train_step.world.device, train_step.dtype):
            loss, _ = Objective(train_step.model, train_step.ops, label_smoothing=0.0)(*batch)
        if backward:
            trained = {name: weight for name, weight in train_step.model.named_parameters() if weight.requires_grad}
            grads = dict(
                zip(trained, torch.autograd.grad(train_step.updater.scale(loss), [*trained.values()]), strict=True)
            )
            found += [f"the gradient of {name}" for name in reversed(grads) if not _finite(grads[name])]
    return next((theirs[0] for theirs in train_step.world.gather(found[:1]) if theirs), None)


def diverged(train_step: TrainStep, batch: Batch, step: int, symptom: str) -> UserError:
    config, where = train_step.config, first_non_finite(train_step, batch, backward=True)
    wider = ", or precision=bf16" if config.precision.name == "fp16" else ""
    return UserError(
        f"training has diverged by step {step}: {symptom}. "
        + (f"The first inf or NaN is in {where}.\n" if where else "The latest batch alone does not show where.\n")
        + f"Try an optim.lr below {config.optim.lr:g}, more optim.warmup_epochs, optim.max_grad_norm=1{wider}, "
        "in a new run.dir. No checkpoint has been replaced by diverged weights."
    )


def _finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())

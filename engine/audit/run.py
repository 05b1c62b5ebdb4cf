"""Runs one instrumented step on a scratch copy of the model, so that the real run is unaffected."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from halfstep.data.batches import Batch
from halfstep.engine.audit.convs import tap_conv
from halfstep.engine.audit.layers import tap_input, tap_norm
from halfstep.engine.audit.optimizer import EMA_RATE, tap_optimizer
from halfstep.engine.audit.scores import tap_accuracy, tap_loss
from halfstep.engine.config import Config
from halfstep.engine.config.keys import updated
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.convs import ConvPlan
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.step import TrainStep
from halfstep.models.resnet import ARCHITECTURES
from halfstep.ops.conv.autotune.trials import restoring_rng_and_memory, without_autotuning
from halfstep.ops.runtime.backend import fall_back
from halfstep.ops.runtime.compare import Finding, Record, Results, compare
from halfstep.ops.runtime.launch import KernelBuildError

MAX_IMAGES = 32
# For each op, what hooks into a scratch step, and records the fused, stock and exact results.
TAPS: dict[str, Callable[[TrainStep, Batch, Record], None]] = {
    "loss": tap_loss,
    "accuracy": tap_accuracy,
    "optimizer": tap_optimizer,
    "input": tap_input,
    "norm": tap_norm,
    "conv": tap_conv,
}


class AuditFailure(UserError):
    pass


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    unproven: list[str]  # results that were only ever zeros or overflows, such as "loss gradient"
    fallbacks: dict[str, str]  # the ops whose kernels cannot be built here, and why

    def worst(self) -> dict[str, Finding]:
        """For each op, the finding that is nearest to its limit."""
        return {finding.op: finding for finding in sorted(self.findings, key=lambda finding: finding.load)}

    def scalars(self) -> dict[str, float]:
        return {
            f"audit/{op}/{name}": value
            for op, worst in sorted(self.worst().items())
            for name, value in {
                "error": worst.error,
                "stock_error": worst.stock_error,
                "bias": worst.bias,
                "share_of_limit": worst.load,
            }.items()
        }


def audit(
    config: Config,
    num_classes: int,
    device: torch.device,
    batch: Batch,
    weights: dict[str, Tensor] | None = None,
    plan: ConvPlan | None = None,
) -> Report:
    """Audits the fused ops of `config`, on `weights` if given. Raises AuditFailure if one is wrong."""
    images = max(2, min(len(batch.labels) // 2, MAX_IMAGES))  # half a batch leaves room for the fp64 copies
    batch = batch.first(images)
    if batch.pixels.shape[3] != 3:  # from the user's dataset, for the user's model
        batch = batch._replace(pixels=batch.images[..., :1].expand(-1, -1, -1, 3))
    fallbacks: dict[str, str] = {}
    with restoring_rng_and_memory(device), without_autotuning():
        while True:
            scratch = _scratch_step(config, num_classes, device, weights, plan)
            try:
                findings, unproven = _watch_a_step(scratch, batch, config.model.has_frozen_statistics)
                break
            except KernelBuildError as error:
                needing = [op for op, modules in scratch.ops.kernels.items() if error.module in modules]
                for op in needing or [error.module]:
                    fall_back(op)
                    fallbacks[op] = str(error)
            finally:
                del scratch  # so that the enclosing context manager can free its memory
    report = Report(findings, unproven, fallbacks)
    if failed := [worst for worst in report.worst().values() if worst.load > 1]:
        raise AuditFailure(
            "\n".join(
                f"the fused {worst.op} failed its audit: {worst}.\nTo train without it, add ops.{worst.op}=reference."
                for worst in failed
            )
        )
    return report


def _scratch_step(
    config: Config, num_classes: int, device: torch.device, weights: dict[str, Tensor] | None, plan: ConvPlan | None
) -> TrainStep:
    # Keep the run's ops, but use one rank and one batch, and freeze no layer.
    values = {"train.sync_batch_norm": False, "train.accumulate": 1, "compile": False}
    values |= {"model.freeze_backbone": False, "model.freeze_statistics": False}
    config = updated(config, values)
    own_ops = OpSet(config, DistributedContext(device), plan)
    if config.model.name not in ARCHITECTURES:
        config, weights = _with_stand_in(config, own_ops), None
    train_step = TrainStep(config, num_classes, DistributedContext(device), plan)
    train_step.ops.input_channels = own_ops.input_channels
    train_step.model.use_kernels({})  # run unfused; the fused convolutions are checked on the same tensors
    if weights is None:
        randomise_norms(train_step.model)
    else:
        train_step.model.load_state_dict(weights)
    return train_step


def _with_stand_in(config: Config, ops: OpSet) -> Config:
    """For timm's model or the user's, one of ours runs the same ops. ops.fuse checks the convolutions that it times."""
    values = config.model.settings_for("resnet50" if ops.choices["conv"] == "fused" else "resnet18")
    if ops.choices["norm"] != "fused":
        values |= {"ops.norm": "reference", "ops.conv": "reference"}
    return updated(config, values)


@torch.no_grad()
def randomise_norms(model: nn.Module) -> None:
    """Default norm parameters are ones and zeros, which hide bugs and, in a residual branch, zero the gradients."""
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(*((0.1, 0.5) if name.startswith("layer") else (0.5, 1.5)))
            module.bias.normal_(0, 0.1)


def _watch_a_step(train_step: TrainStep, batch: Batch, is_frozen: bool) -> tuple[list[Finding], list[str]]:
    _warm_up(train_step, batch)
    backends = train_step.ops.backends()
    fused = [op for op, choice in train_step.ops.choices.items() if choice == "fused"]
    findings: list[Finding] = []
    seen: dict[str, set[str]] = {op: set() for op in fused}

    def record(op: str, results: Results) -> None:
        seen[op].add(results.quantity)
        if finding := compare(op, backends[op], results):
            findings.append(finding)

    taps = TAPS | {"norm": partial(tap_norm, is_frozen=is_frozen)}
    for op in fused:
        taps[op](train_step, batch, partial(record, op))
    train_step.step([batch], lr=torch.empty(()).uniform_(0.05, 0.5).item(), ema_rate=EMA_RATE)
    expected = {f"{op} {quantity}" for op in fused for quantity in seen[op] or {"results"}}
    return findings, sorted(expected - {f"{finding.op} {finding.quantity}" for finding in findings})


def _warm_up(train_step: TrainStep, batch: Batch) -> None:
    """Finds a loss scale that does not overflow, and randomises the momentum and any EMA. The weights are unchanged."""
    updater, floor = train_step.updater, train_step.config.precision.min_scale
    while True:
        before = updater.scaler_state()
        train_step.step([batch], lr=0.0)
        after = updater.scaler_state()
        if after.get("skipped_steps") == before.get("skipped_steps") or before["scale"] <= floor:
            break
        updater.load_scaler_state(after | {"scale": max(floor, before["scale"] / 8)})
    if before:
        updater.load_scaler_state(before)  # the scale that just worked, even if it was due to grow
    for average in [train_step.average.moments, *train_step.average.weights.values()] if train_step.average else []:
        average.mul_(torch.rand_like(average))
    for state in updater.optimizer.state.values():
        for momentum in (state[key] for key in ("momentum_buffer", "exp_avg") if key in state):
            size = momentum.square().mean().sqrt()
            momentum.copy_(torch.randn_like(momentum) * size.where(size > 0, 1e-3))  # LARS's is 0 after a rate of 0

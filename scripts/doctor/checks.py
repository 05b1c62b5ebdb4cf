"""The doctor's checks. `python -m halfstep.scripts.doctor.checks NAME DEVICE` runs one, and prints its verdict last.

Each returns what it found or raises. On a CPU they take the same route at small sizes.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor

from halfstep.engine.audit import Report, audit
from halfstep.engine.job import tune_process
from halfstep.engine.loading.loaders import Transfer
from halfstep.engine.runtime.distributed import DistributedContext, connect, join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.graph import REPLAY_TOLERANCE, damped
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.capture import recorder_for
from halfstep.scripts.bench import apex_rival
from halfstep.scripts.bench.harness import MODELS
from halfstep.scripts.bench.timing import Unavailable
from halfstep.scripts.bench.traffic_counter import count_step
from halfstep.scripts.bench.workload import CLASSES, LOSS_SCALE, Workload
from halfstep.scripts.processes import LOOPBACK, ROOT, SKIPPED_EXIT_CODE, Process, python
from halfstep.scripts.runs import Run

CPU = torch.device("cpu")
STEPS = 4
NEEDS = "They need Triton, a C compiler and Python.h, and TRITON_INTERPRET unset."
# A replay runs the same kernels as an eager step, all deterministic here. Other summation orders get a looser bound.
SAME_KERNELS_TOLERANCE = 1e-3
FUSED = "ops.conv=fused"  # `auto` would time the kernels, and might leave them out
RECIPES = ("mlperf", "sprint", "a1", "finetune")


class CheckFailure(UserError):
    pass


def _refuse_fallback(warning: str) -> None:
    """Eager steps would pass every check that is meant for replays."""
    raise CheckFailure(f"the step could not be captured, and a run would say: {warning}")


def check_kernels(precision: str, device: torch.device) -> str:
    backend = backend_of("norm", device)
    if device.type == "cuda" and backend != "triton":
        raise CheckFailure(f"the ops run in {backend} form here. {NEEDS}")
    shares = []
    for model in MODELS if device.type == "cuda" else [_workload(device).model]:
        workload = replace(_workload(device), model=model, precision=precision)
        config = workload.config() if precision == "fp32" else workload.config(FUSED)
        tune_process(config, device)
        shares += _audit(model, partial(audit, config), workload, device)
    return f"{len(shares):,} results match fp64; the worst uses {max(shares):.0%} of its allowance"


def check_recipes(device: torch.device) -> str:
    """Covers the optimizers, the loss and the drop path that the default recipe leaves out."""
    workload, shares = _workload(device), []
    for recipe in RECIPES:
        stepper = _stepper(DistributedContext(device), FUSED, f"recipe={recipe}", "cuda_graph=true")
        shares += _audit(recipe, partial(audit, stepper.train_step.config), workload, device)
        batch = workload.batch(device)
        stepper.step([batch], 0.001)  # the capture checks its own replays
        with recorder_for(device).syncs_forbidden():
            stepper.step([batch], 0.002, 1)
    return f"{', '.join(RECIPES)} replay as graphs; the audit's worst result uses {max(shares):.0%} of its allowance"


def _audit(name: str, run: Callable[..., Report], workload: Workload, device: torch.device) -> list[float]:
    """The share of its allowance that each result uses."""
    twice = replace(workload, batch_size=2 * workload.batch_size)  # the audit takes half of a batch
    report = run(CLASSES, device, twice.batch(device))
    if report.fallbacks:
        raise CheckFailure("; ".join(f"{op} fell back: {why}" for op, why in report.fallbacks.items()))
    if report.unproven:
        raise CheckFailure(f"{name} gave only zeros or overflows for: {', '.join(report.unproven)}")
    for op, worst in sorted(report.worst().items()):
        print(f"{name}, {op}: {worst}")
    return [finding.load for finding in report.findings]


def check_graph(device: torch.device) -> str:
    graphed, eager = (_train(DistributedContext(device), FUSED, f"cuda_graph={choice}") for choice in (True, False))
    difference = _require_close(graphed, eager, SAME_KERNELS_TOLERANCE, "replayed and eager steps")
    return f"{STEPS} replays, one of them an overflow, differ from eager steps by {difference:.1e}"


def check_conv(device: torch.device) -> str:
    """Checks the fused convolutions chained together, since the audit checks each one alone."""
    workload = _workload(device) if device.type == "cuda" else Workload("resnet50", "fp16", 8, 64)
    fused, layers = (
        _train(DistributedContext(device), f"ops.conv={choice}", "cuda_graph=false", damp=True, workload=workload)
        for choice in ("fused", "reference")
    )
    difference = _require_close(fused, layers, REPLAY_TOLERANCE, "fused and reference convolutions")
    return f"{STEPS} steps with {FUSED} differ from unfused steps by {difference:.1e}"


def check_no_sync(device: torch.device) -> str:
    workload, transfer = _workload(device), Transfer(device)
    batch = workload.batch(CPU).pin_memory() if device.type == "cuda" else workload.batch(CPU)
    for graphed in (False, True):
        stepper = _stepper(DistributedContext(device), FUSED, f"cuda_graph={graphed}")
        stepper.step([transfer(batch)], 0.001)  # the first step builds kernels and captures
        with recorder_for(device).syncs_forbidden():
            for lr in (0.002, 0.003):
                stepper.step([transfer(batch)], lr)
    if device.type == "cuda":
        return "neither an eager nor a replayed step waits for the GPU"
    if reads := count_step(workload).host_reads:  # a CPU has no sync debug mode
        raise CheckFailure(f"host reads in a step: {reads}")
    return "a step makes no host read on the meta device"


def check_nccl(device: torch.device) -> str:
    if device.type != "cuda":
        raise Unavailable("needs a GPU")
    if dist.is_torchelastic_launched():
        world = replace(join_world("cuda"), hosts=connect(device))  # join_world skips this for one rank
        dist.barrier(world.hosts)
        _compare_routes(world)
        return f"rank {world.rank} agrees"
    ranks = torch.cuda.device_count()
    _torchrun(ranks, "-m", "halfstep.scripts.doctor.checks", "nccl", "cuda")
    if ranks == 1:
        return "NCCL starts beside gloo, all-reduces and works with graph capture, on one rank only"
    return f"{ranks} ranks over NCCL stay identical, and the graphed route gives DDP's results"


def check_two_ranks(device: torch.device) -> str:
    """Runs the multi-rank code on one GPU over gloo, since NCCL refuses two ranks on one device."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_one_of_two_ranks, (device, folder), nprocs=2)
    return "2 ranks over gloo stay identical, and the graphed route gives DDP's results"


def check_training(device: torch.device) -> str:
    """Runs the real command under torchrun, to cover ranks, `ops.conv=auto`, the audit, the loader and checkpoints."""
    workload, ranks = _workload(device), torch.cuda.device_count() if device.type == "cuda" else 2
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model={workload.model}", f"device={device.type}", f"data.image_size={workload.image_size}"]
        settings += [f"train.batch_size={ranks * workload.batch_size}", f"train.max_steps={2 * STEPS}"]
        settings += ["data=demo", "data.workers=2", "model.zero_init_residual=false", "audit.at_start=true"]
        settings += [f"precision.initial_scale={LOSS_SCALE}", f"run.dir='{folder}/run'"]
        # Other checks share the GPU, so the timings that `auto` takes here must not stay in the user's cache.
        _torchrun(ranks, str(ROOT / "__main__.py"), *settings, HALFSTEP_CACHE=f"{folder}/cache")
        run = Run(Path(folder, "run"))
        run.load_checkpoint()
        result = run.result
    if result["skipped_steps"]:
        raise CheckFailure(f"{result['skipped_steps']} of {result['steps']} steps overflowed at a low loss scale")
    if device.type == "cuda" and not result["cuda_graph"]:
        raise CheckFailure("the trainer ran without a CUDA graph")
    if faults := [why for row in result["conv_choices"] or () for why in row["dropped"].values()]:
        raise CheckFailure(f"ops.conv=auto dropped a kernel: {faults[0]}")
    slow = [op for op, backend in result["backends"].items() if backend == "portable"]
    if device.type == "cuda" and slow:
        raise CheckFailure(f"the trainer ran without the kernels of: {', '.join(slow)}")
    return f"{result['steps']} steps, then {result['val_images']} images evaluated and a checkpoint saved"


def check_apex(device: torch.device) -> str:
    apex_rival.require(device)
    apex, stock = (_train(DistributedContext(device), f"ops={path}", damp=True) for path in ("apex", "reference"))
    difference = _require_close(apex, stock, REPLAY_TOLERANCE, "apex's steps and torch's")
    return f"{STEPS} steps with apex differ from torch's by {difference:.1e}"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    **{f"kernels-{precision}": partial(check_kernels, precision) for precision in ("fp16", "bf16", "fp32")},
    "recipes": check_recipes,
    "graph": check_graph,
    "conv": check_conv,
    "no-sync": check_no_sync,
    "nccl": check_nccl,
    "two-ranks": check_two_ranks,
    "training": check_training,
    "apex": check_apex,
}


def _workload(device: torch.device) -> Workload:
    return Workload("resnet50", "fp16", 32, 224) if device.type == "cuda" else Workload("resnet18", "fp16", 4, 32)


def _stepper(world: DistributedContext, *overrides: str, workload: Workload | None = None) -> Stepper:
    config = (workload or _workload(world.device)).config("deterministic=true", *overrides)
    tune_process(config, world.device)
    return Stepper(TrainStep(config, CLASSES, world, warn=_refuse_fallback))


def _train(world: DistributedContext, *overrides: str, damp: bool = False, workload: Workload | None = None) -> Tensor:
    """The weight change over a few steps. Each has its own batch, lr and loss scale, and the third overflows.

    Steps that sum in different orders agree only with the residual branches scaled down (`damp`).
    """
    workload = workload or _workload(world.device)
    stepper = _stepper(world, *overrides, workload=workload)
    model, updater = stepper.train_step.model, stepper.train_step.updater
    if damp:
        model.load_state_dict(damped(model, model.state_dict()))
    before = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    for step in range(STEPS):
        scale = 2.0**24 if step == 2 else LOSS_SCALE / 2**step
        updater.load_scaler_state(updater.scaler_state() | {"scale": scale})
        batch = workload.batch(world.device, seed=step * world.size + world.rank)
        stepper.step([batch], lr=0.001 * (step + 1))
    skipped = updater.scaler_state()["skipped_steps"]
    if skipped != 1:
        raise CheckFailure(f"one step should have overflowed, but {skipped} did")
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]) - before


def _require_close(change: Tensor, expected: Tensor, tolerance: float, what: str) -> float:
    difference = ((change - expected).norm() / expected.norm()).item()
    if not difference <= tolerance:
        raise CheckFailure(f"{what} move the weights differently, by {difference:.1e} (allowed: {tolerance:.0e})")
    return difference


def _torchrun(ranks: int, *arguments: str, **environment: str) -> None:
    if code := Process(python(*arguments, ranks=ranks, always_torchrun=True), environment, cwd=ROOT).wait():
        raise CheckFailure(f"torchrun ended with code {code}")


def _one_of_two_ranks(rank: int, device: torch.device, folder: str) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    _compare_routes(DistributedContext(device, rank, 2, 2))
    dist.destroy_process_group()


def _compare_routes(world: DistributedContext) -> None:
    changes = []
    for graphed in (False, True):
        changes.append(_train(world, FUSED, f"cuda_graph={graphed}", damp=True))
        highest = changes[-1].clone()
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        if not torch.equal(highest, changes[-1]):
            raise CheckFailure(f"the ranks' weights have drifted apart with cuda_graph={graphed}")
    _require_close(changes[1], changes[0], REPLAY_TOLERANCE, "the graphed route and DDP")


def main(name: str, device_type: str) -> int:
    try:
        print(CHECKS[name](join_world(device_type).device))
    except Unavailable as reason:
        print(reason)
        return SKIPPED_EXIT_CODE
    except UserError as error:
        print(" ".join(str(error).splitlines()))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

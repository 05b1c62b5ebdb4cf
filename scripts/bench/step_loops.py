"""The training loops that `halfstep bench step` times: halfstep's own, and those a good PyTorch user would write."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.config import OpsConfig
from halfstep.engine.job import choose_convs, tune_process
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.pace import keep_freed_memory
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.stepper import Stepper, under_ddp
from halfstep.models import ARCHITECTURES
from halfstep.models.export import torchvision_model
from halfstep.ops import apex
from halfstep.ops.runtime.capture import recorder_for
from halfstep.ops.runtime.precision import autocast
from halfstep.scripts.bench import apex_rival
from halfstep.scripts.bench.timing import WARMUP_CALLS
from halfstep.scripts.bench.workload import CLASSES, LOSS_SCALE, LR, Workload


class TrainingLoop(Protocol):
    """Needs its own process, since building one changes process-wide settings."""

    @property
    def model(self) -> nn.Module: ...

    def step(self) -> None: ...

    def describe(self) -> str:
        """What really ran, where the row's name does not settle that."""


class HalfstepLoop:
    def __init__(self, workload: Workload, world: DistributedContext, overrides: tuple[str, ...] = ()) -> None:
        config = workload.config(*overrides)
        tune_process(config, world.device)
        convs = choose_convs(config, world, workload.batch_size, [workload.image_size])
        self._stepper = Stepper(TrainStep(config, CLASSES, world, convs))
        self._batch = workload.batch(world.device, world.rank)
        self._is_ablation = bool(overrides)
        self.model = self._stepper.train_step.model

    def step(self) -> None:
        self._stepper.step([self._batch], LR)

    def describe(self) -> str:
        train_step, graphed = self._stepper.train_step, self._stepper.replays_cuda_graph
        if self._is_ablation:  # or the slowdown from a failed capture would be credited to the fusion
            expected = train_step.world.device.type == "cuda" and train_step.config.cuda_graph is not False
            return "without the CUDA graph too" if expected and not graphed else ""
        backends = ", ".join(f"{op}: {backend}" for op, backend in train_step.ops.backends().items())
        backends += f"; {train_step.ops.convs.summary}" if train_step.ops.convs else ""
        return f"{backends}; {'replayed as a CUDA graph' if graphed else 'no CUDA graph'}"


class StockLoop:
    """A stock PyTorch loop. Unlike halfstep's step it computes no accuracy, and it never reads its loss."""

    def __init__(
        self,
        workload: Workload,
        world: DistributedContext,
        *,
        make_sgd: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
        compile_mode: str | None = None,
        graphed: bool = False,
        keeps_freed_memory: bool = False,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = workload.precision != "fp32"  # so that fp32 means the same in every row
        if keeps_freed_memory:
            keep_freed_memory()
        torch.manual_seed(0)
        self._device, self._dtype = world.device, DTYPES[workload.precision]
        self._batch = workload.batch(world.device, world.rank)
        self.model = (
            torchvision_model(ARCHITECTURES[workload.model], CLASSES)
            .to(world.device)
            .to(memory_format=torch.channels_last)
        )
        self._optimizer = make_sgd(self.model.parameters(), lr=LR, momentum=0.9, weight_decay=1e-4)
        self._scaler = torch.amp.GradScaler(world.device.type, LOSS_SCALE, enabled=self._dtype == torch.float16)
        objective: nn.Module = _StockObjective(self.model, loss).to(world.device)
        if world.size > 1:
            objective = under_ddp(objective)
        self._objective = torch.compile(objective, mode=compile_mode, dynamic=False) if compile_mode else objective
        self._replay = recorder_for(world.device).warm_up_and_record(self._run_step, WARMUP_CALLS) if graphed else None

    def step(self) -> None:
        (self._replay or self._run_step)()

    def describe(self) -> str:
        from torch._dynamo.utils import counters

        # torch.compile carries on, more slowly, where it cannot capture.
        return "with some or all of its graphs skipped" if counters["inductor"]["cudagraph_skips"] else ""

    def _run_step(self) -> None:
        with autocast(self._device, self._dtype):
            loss = self._objective(*self._batch)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


class _StockObjective(nn.Module):
    """From uint8 pixels to the loss, in one module so that torch.compile can fuse all of it."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.register_buffer("mean", 255 * torch.tensor(MEAN))
        self.register_buffer("std", 255 * torch.tensor(STD))

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.model((pixels - self.mean).div_(self.std).permute(0, 3, 1, 2)), labels)


@dataclass(frozen=True)
class LoopSpec:
    """A row of the table."""

    label: str
    build: Callable[[Workload, DistributedContext], TrainingLoop]
    only_on: str | None = None  # a device type


def _ablation(override: str, only_on: str | None = None) -> LoopSpec:
    return LoopSpec(override, partial(HalfstepLoop, overrides=(override,)), only_on)


_with_fused_sgd = partial(StockLoop, make_sgd=partial(torch.optim.SGD, fused=True))

OURS = "halfstep"
# The slowest to start come last, so that a time limit costs the fewest rows.
RIVALS = {
    "stock": LoopSpec("stock loop", StockLoop),
    "stock-malloc": LoopSpec("stock loop, our malloc setting", partial(StockLoop, keeps_freed_memory=True), "cpu"),
    "stock-graph": LoopSpec("fused SGD in a CUDA graph", partial(_with_fused_sgd, graphed=True), "cuda"),
    "apex": LoopSpec("apex's loss and SGD", partial(StockLoop, make_sgd=apex.make_sgd, loss=apex_rival.cross_entropy)),
    "compile": LoopSpec("torch.compile", partial(_with_fused_sgd, compile_mode="default")),
    "compile-graph": LoopSpec(
        "torch.compile, CUDA graphs", partial(_with_fused_sgd, compile_mode="reduce-overhead"), "cuda"
    ),
}
ABLATIONS = {
    "no-graph": _ablation("cuda_graph=false", only_on="cuda"),
    **{f"no-{op.name}": _ablation(f"ops.{op.name}=reference") for op in fields(OpsConfig)},
}
ROWS = {OURS: LoopSpec(OURS, HalfstepLoop), **RIVALS, **ABLATIONS}


def why_unavailable(name: str, device_type: str, ranks: int) -> str | None:
    if ROWS[name].only_on not in (None, device_type):
        return "needs a GPU" if device_type == "cpu" else "applies only to a CPU"
    if name == "stock-graph" and ranks > 1:
        return "a whole-step graph would have to capture NCCL"
    return apex_rival.why_unavailable(device_type) if name == "apex" else None

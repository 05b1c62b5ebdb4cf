"""Takes a learner's steps together with the other ranks: replayed from a graph where it can, eagerly otherwise."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from data.batches import Batch
from engine.graph import GraphedStep
from engine.step import Learner


class Stepper:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        config, world = learner.config, learner.world
        suits_graph = config.ops.optimizer == "fused" and not (config.train.sync_batch_norm and world.size > 1)
        wanted = suits_graph and world.device.type == "cuda" if config.cuda_graph is None else config.cuda_graph
        self._graph = GraphedStep(learner) if wanted else None
        self._ddp: DistributedDataParallel | None = None

    @property
    def replays_cuda_graph(self) -> bool:
        return self._graph is not None and self.learner.world.device.type == "cuda"

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        if self._graph and not self._graph.fits(batches):
            self._capture(self._graph, batches)
        if self._graph:
            self._graph.step(batches, lr)
        elif self.learner.world.size > 1:
            self._step_with_ddp(batches, lr)
        else:
            self.learner.step(batches, lr)

    def _capture(self, graph: GraphedStep, batches: Sequence[Batch]) -> None:
        world, start, failure = self.learner.world, self.learner.state_dict(), None
        try:
            graph.capture(batches, start)  # with no collective in it, so one rank's failure cannot hang the others
        except Exception as error:
            failure = f"rank {world.rank}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self.learner.updater.optimizer.zero_grad()
        self.learner.load_state_dict(start)
        if failures := [each for each in world.gather(failure) if each]:
            print(f"warning: going on without a CUDA graph, which failed on {'; '.join(failures)}", file=sys.stderr)
            graph.release()
            self._graph = None

    def _step_with_ddp(self, batches: Sequence[Batch], lr: float) -> None:
        learner = self.learner
        if self._ddp is None:
            learner.objective = self._ddp = _wrap_in_ddp(learner)
        learner.updater.set_lr(lr)
        for position, batch in enumerate(batches, 1):
            with self._ddp.no_sync() if position < len(batches) else nullcontext():  # one all-reduce an update
                learner.add_gradients(batch)
        learner.update()


def _wrap_in_ddp(learner: Learner) -> DistributedDataParallel:
    # Buffers are averaged before each evaluation, which is the only time that they are read.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    ddp = DistributedDataParallel(learner.objective, gradient_as_bucket_view=True, **no_buffer_sync)
    if learner.config.train.compress_gradients:
        ddp.register_comm_hook(None, fp16_compress_hook)
    return ddp

"""Takes a learner's steps together with the other ranks: replayed from a graph where it can, eagerly otherwise."""

import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from halfstep.data.batches import Batch
from halfstep.engine.runtime.capture import first_cause
from halfstep.engine.train_step.graph import GraphedStep
from halfstep.engine.train_step.step import Learner


class Stepper:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        config, world = learner.config, learner.world
        suits_graph = learner.ops.choices["optimizer"] == "fused" and not (
            config.train.sync_batch_norm and world.size > 1
        )
        wanted = suits_graph and world.device.type == "cuda" if config.cuda_graph is None else config.cuda_graph
        self._graph = GraphedStep(learner) if wanted else None
        for parameter in learner.model.parameters():
            world.broadcast_(parameter.detach())  # one seed need not give two kinds of CPU the same weights

    @property
    def replays_cuda_graph(self) -> bool:
        return self._graph is not None and self.learner.world.device.type == "cuda"

    def step(self, batches: Sequence[Batch], lr: float, number: int = 0, ema_rate: float = 0.0) -> None:
        if (size := batches[0].pixels.shape[1]) != self.learner.image_size:
            self.learner.fit_kernels(size)
        if self._graph and not self._graph.fits(batches):
            self._capture(self._graph, batches)
        if self._graph:
            self._graph.step(batches, lr, number, ema_rate)
            return
        if self.learner.world.size > 1 and not isinstance(self.learner.objective, DistributedDataParallel):
            _join_with_ddp(self.learner, batches)
        self.learner.step(batches, lr, number, ema_rate)

    def drop_graph(self) -> None:
        """Frees a whole step's activations, which a graph holds even between replays."""
        if self._graph:
            self._graph.release()
        self._graph = None
        gc.collect()
        torch.cuda.empty_cache()

    def _capture(self, graph: GraphedStep, batches: Sequence[Batch]) -> None:
        world, failure = self.learner.world, None
        with _leaving_no_trace(self.learner) as start:
            try:
                graph.capture(batches, start)  # with no collective in it, so one rank's failure cannot hang the others
            except Exception as error:
                failure = f"rank {world.rank}: {first_cause(error)}"
        if failures := [each for each in world.gather(failure) if each]:
            print(f"warning: going on without a CUDA graph, which failed on {'; '.join(failures)}", file=sys.stderr)
            self.drop_graph()


def under_ddp(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Running statistics are not broadcast. Only evaluating and saving read them, and those average them first."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **options)


def _join_with_ddp(learner: Learner, batches: Sequence[Batch]) -> None:
    ddp = under_ddp(learner.objective, init_sync=False)
    if learner.config.train.compress_gradients:
        ddp.register_comm_hook(None, fp16_compress_hook)
    learner.objective = ddp
    # DDP rearranges its buckets after its first backward pass, which changes the order of its sums. With that pass out
    # of the way, the first step after a resume rounds like any other.
    with _leaving_no_trace(learner):
        learner.compute_gradients(batches[:1])


@contextmanager
def _leaving_no_trace(learner: Learner) -> Iterator[dict[str, Any]]:
    start = learner.state_dict()
    yield start
    learner.updater.optimizer.zero_grad()
    learner.load_state_dict(start)

"""Takes steps together with the other ranks: replayed from a graph where it can, eagerly otherwise."""

import gc
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from halfstep.data.batches import Batch
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.fallback import Failure, failure_of
from halfstep.engine.train_step.graph import GraphedStep
from halfstep.engine.train_step.step import TrainStep


class Stepper:
    def __init__(self, train_step: TrainStep) -> None:
        self.train_step = train_step
        config, world = train_step.config, train_step.world
        syncs_norms = config.train.sync_batch_norm and world.size > 1
        reads_crops = config.data.resize_on == "device" and train_step.ops.choices["input"] != "fused"  # on the host
        suits_graph = train_step.ops.choices["optimizer"] == "fused" and not syncs_norms and not reads_crops
        wanted = suits_graph and world.device.type == "cuda" if config.cuda_graph is None else config.cuda_graph
        self._graph = GraphedStep(train_step) if wanted else None
        for parameter in train_step.model.parameters():
            world.broadcast_(parameter.detach())  # the same seed may give different weights on different CPUs

    @property
    def replays_cuda_graph(self) -> bool:
        return self._graph is not None and self.train_step.world.device.type == "cuda"

    def fit_to(self, batches: Sequence[Batch]) -> None:
        """Chooses the kernels and captures the graph for batches of a new shape. It changes no state."""
        if (size := batches[0].pixels.shape[1]) != self.train_step.image_size:
            self.train_step.fit_kernels(size)
        if self._graph and not self._graph.fits(batches):
            self._capture(self._graph, batches)

    def step(self, batches: Sequence[Batch], lr: float, number: int = 0, ema_rate: float = 0.0) -> None:
        self.fit_to(batches)
        if self._graph:
            self._graph.step(batches, lr, number, ema_rate)
            return
        if self.train_step.world.size > 1 and not isinstance(self.train_step.objective, DistributedDataParallel):
            _join_with_ddp(self.train_step, batches)
        self.train_step.step(batches, lr, number, ema_rate)

    def drop_graphs(self) -> None:
        """Frees the activations of a step and of an evaluation, which their graphs hold even between replays."""
        self.train_step.inference.drop_graph()
        self._drop_step_graph()

    def _drop_step_graph(self) -> None:
        if self._graph:
            self._graph.release()
        self._graph = None
        gc.collect()
        torch.cuda.empty_cache()

    def _capture(self, graph: GraphedStep, batches: Sequence[Batch]) -> None:
        def capture() -> Failure | None:  # with no collective in it, so one rank's failure cannot hang the others
            with _restoring_state(self.train_step) as start:
                if failure := failure_of(partial(graph.capture, batches, start)):
                    graph.release()
                    gc.collect()  # so that there is room to restore the state
            return failure

        world = self.train_step.world
        outcomes = world.gather(world.on_all(capture))
        failures = {rank: failure for rank, failure in enumerate(outcomes) if failure}
        if not failures:
            return
        graph.release()  # on every rank, so that all capture again if the caller finds more memory
        for failure in failures.values():
            failure.raise_if_out_of_memory()
        self._drop_step_graph()
        causes = "; ".join(f"rank {rank}: {failure.cause}" for rank, failure in failures.items())
        self.train_step.warn(f"continuing without a CUDA graph, which failed on {causes}")


def under_ddp(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Running statistics are not broadcast. Only evaluating and saving read them, and those average them first."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **options)


def _join_with_ddp(train_step: TrainStep, batches: Sequence[Batch]) -> None:
    ddp = under_ddp(train_step.objective, init_sync=False, find_unused_parameters=not train_step.is_ours)
    if train_step.config.train.compress_gradients:
        ddp.register_comm_hook(None, fp16_compress_hook)
    train_step.objective = ddp
    # DDP rebuilds its buckets after the first backward pass, which changes the summation order. Running a throwaway
    # pass first makes the first step after a resume round like any other.
    with _restoring_state(train_step):
        train_step.compute_gradients(batches[:1])


@contextmanager
def _restoring_state(train_step: TrainStep) -> Iterator[dict[str, Any]]:
    start = train_step.state_dict()
    yield start
    train_step.updater.optimizer.zero_grad()
    try:
        train_step.load_state_dict(start)
    except torch.OutOfMemoryError as error:  # the model holds a trial's weights, so the run may neither go on nor save
        raise UserError("out of memory. The same command and run.dir resume from the last checkpoint.") from error

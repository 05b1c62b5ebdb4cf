"""The evaluation pass of training and of `mode=eval`. Batches of the usual size are replayed from a graph."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from halfstep.data.batches import Batch
from halfstep.engine.runtime.meter import Meter
from halfstep.engine.train_step.criterion import Criterion
from halfstep.engine.train_step.fallback import Warn, failure_of, print_warning
from halfstep.engine.train_step.normalizer import Normalizer
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.outputs import logits_of
from halfstep.ops.runtime import capture
from halfstep.ops.runtime.precision import autocast

# A replay runs the same kernels as an eager pass, and a forward pass uses almost no atomics.
REPLAY_TOLERANCE = 0.01

Watch = Callable[[Tensor, Tensor], None]  # gets each batch's logits and labels, and may not keep them


class Inference:
    """From pixels to logits. The graph reads the weights in place, so it sees training updates and the EMA swap."""

    def __init__(
        self,
        model: nn.Module,
        ops: OpSet,
        normalize: Normalizer,
        criterion: Criterion,
        batch_size: int,
        cuda_graph: bool | None,
        warn: Warn = print_warning,
    ) -> None:
        self._model, self._ops, self._normalize, self._criterion = model, ops, normalize, criterion
        self._batch_size, self._warn = batch_size, warn
        self._wants_graph = ops.device.type == "cuda" if cuda_graph is None else cuda_graph
        self._replay: capture.Work | None = None
        self._pixels = self._logits = torch.empty(0)

    def evaluate(self, batches: Iterable[Batch], watch: Watch | None = None) -> Meter:
        meter = Meter(self._ops.device)
        for batch in batches:
            self.score(batch, meter, watch)
        return meter

    @torch.no_grad()
    def score(self, batch: Batch, meter: Meter, watch: Watch | None = None) -> None:
        """Adds the batch to `meter`. The model must be in evaluation mode."""
        logits = self._logits_of(batch.images)
        with autocast(self._ops.device, self._ops.dtype):
            meter.add(*self._criterion.for_validation(logits, batch.labels))
        if watch:
            watch(logits, batch.labels)

    def drop_graph(self) -> None:
        self._wants_graph, self._replay = False, None
        self._pixels = self._logits = torch.empty(0)

    def _logits_of(self, pixels: Tensor) -> Tensor:
        is_due = self._wants_graph and self._replay is None and len(pixels) == self._batch_size
        if is_due and (failure := failure_of(lambda: self._capture(pixels))):
            self._pixels = self._logits = torch.empty(0)
            failure.raise_if_out_of_memory()  # the caller may find more, and try again
            self.drop_graph()
            self._warn(f"evaluating without a CUDA graph: {failure.cause}")
        if self._replay is None or pixels.shape != self._pixels.shape:
            return self._forward(pixels)
        self._pixels.copy_(pixels)
        self._replay()
        return self._logits

    def _forward(self, pixels: Tensor) -> Tensor:
        with autocast(self._ops.device, self._ops.dtype):
            return logits_of(self._model(self._normalize(pixels)))

    def _capture(self, pixels: Tensor) -> None:
        def work() -> None:
            self._logits = self._forward(self._pixels)

        self._pixels, expected = 255 - pixels, self._forward(pixels).float()
        replay = capture.recorder_for(self._ops.device).warm_up_and_record(work, warmups=2)
        self._pixels.copy_(pixels)
        replay()
        error, size = (self._logits - expected).norm(), expected.norm()
        if size.isfinite() and not error <= REPLAY_TOLERANCE * size:
            raise RuntimeError(f"a replay's logits are {error / size:.0%} off an eager pass's")
        self._replay = replay

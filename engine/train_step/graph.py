"""The whole training step as a graph: forward, loss, metrics, backward and update.

With several ranks it is three graphs: up to the middle of backward, the rest of backward, and the update. Each half's
gradients are all-reduced as soon as its graph is queued. Capturing NCCL would need its error handling off, and hangs at
teardown.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropBuffer
from halfstep.engine.train_step.gradients import FlatGradients, SplitBackward
from halfstep.engine.train_step.step import TrainStep
from halfstep.models.resnet import last_norms
from halfstep.ops.runtime import capture
from halfstep.ops.runtime.capture import Work

# cuDNN's atomics let two eager steps differ by about 1%. An input baked into the graph gives tens of percent.
REPLAY_TOLERANCE = 0.1
# That holds only with the residual branches scaled down: a deep, untrained network amplifies a rounding difference past
# any tolerance. At zero the branches would get no gradient, which would hide a bug in them.
DAMPED_GAMMA = 0.1


class _Trial(NamedTuple):
    batches: Sequence[Batch]
    lr: float
    number: int  # of the step, which sets how its images are mixed
    ema_rate: float
    loss_scale: float
    drop_rate: float  # the run's own may drop too few images for a stale mask to show


class GraphedStep:
    def __init__(self, train_step: TrainStep) -> None:
        self.train_step = train_step
        world, compress = train_step.world, train_step.config.train.compress_gradients
        self._recorder = capture.recorder_for(world.device)
        # Only our ResNets can be split, and not once compiled. A frozen backbone has no second half of backward.
        can_split = train_step.is_ours and not train_step.config.compile
        splits = world.size > 1 and can_split and not train_step.config.model.freeze_backbone
        self._split = SplitBackward(train_step.model) if splits else None
        parts = self._split.halves() if self._split else [list(train_step.model.parameters())]
        self._flats = [FlatGradients(part, world, compress) for part in parts if world.size > 1]
        self._inputs: list[Batch] = []
        self._replays: list[Work] = []

    def fits(self, batches: Sequence[Batch]) -> bool:
        return [batch.pixels.shape for batch in batches] == [batch.pixels.shape for batch in self._inputs]

    def step(self, batches: Sequence[Batch], lr: float, number: int, ema_rate: float) -> None:
        self._load(batches, lr, number, ema_rate)
        reductions = []
        for replay, flat in zip(self._replays, self._flats, strict=False):
            replay()
            reductions.append(flat.all_reduce(async_op=True))
        for reduction in reductions:
            reduction.wait()
        self._replays[-1]()

    def capture(self, batches: Sequence[Batch], start: dict[str, Any]) -> None:
        """Captures the step for batches of this shape, and checks it. The caller restores the state to `start`."""
        self.release()
        self._inputs = [Batch(batch.pixels.clone(), batch.labels.clone()) for batch in batches]
        backward = [self._gradients, self._early_gradients][: len(self._flats)]
        phases = [*backward, self._update] if backward else [self._whole_step]
        start = start | {"model": damped(self.train_step.model, start["model"])}
        # Between the two trials, everything that varies from step to step is changed.
        other_batches = [_changed(batch) for batch in batches]
        train = self.train_step.config.train  # a mean over classes too would leave fp16 gradients at zero
        scale = self.train_step.num_classes if train.loss == "bce" and not train.bce_sum_classes else 1
        trials = [_Trial(batches, 0.03, 1, 0.2, 2.0 * scale, 0.3), _Trial(other_batches, 0.1, 2, 0.7, 8.0 * scale, 0.6)]
        with self._recorder.session():
            expected = [self._try(phases, start, trial) for trial in trials]  # this is also the warm-up
            with self._recorder.syncs_forbidden():
                for phase in phases:
                    phase()
            self._replays = [self._recorder.record(phase) for phase in phases]
        for trial, eager in zip(trials, expected, strict=True):
            _check_replay(self._try(self._replays, start, trial), eager)

    def release(self) -> None:
        self._inputs, self._replays = [], []

    def _gradients(self) -> None:
        around_last = self._split.stopping_at_the_midpoint if self._split else nullcontext
        self.train_step.compute_gradients(self._inputs, around_last)
        self._flats[0].pack()

    def _early_gradients(self) -> None:
        assert self._split
        self._split.finish()
        self._flats[1].pack()

    def _update(self) -> None:
        for flat in self._flats:
            flat.unpack()
        self.train_step.update()

    def _whole_step(self) -> None:
        self.train_step.compute_gradients(self._inputs)
        self.train_step.update()

    def _load(self, batches: Sequence[Batch], lr: float, number: int, ema_rate: float) -> None:
        for static, batch in zip(self._inputs, batches, strict=True):
            static.pixels.copy_(batch.pixels)  # type: ignore[arg-type]  # both are tensors, or both crops
            static.labels.copy_(batch.labels)
        self.train_step.prepare(batches, lr, number, ema_rate)

    def _try(self, phases: Sequence[Work], start: dict[str, Any], trial: _Trial) -> dict[str, Tensor]:
        """How one step from `start`, on this rank alone, changes each part of the state."""
        before = start | {"scaler": start["scaler"] and start["scaler"] | {"scale": trial.loss_scale}}
        self.train_step.load_state_dict(before)
        with _linear_in_the_gradient(self.train_step.updater.optimizer):
            self._load(trial.batches, trial.lr, trial.number, trial.ema_rate)
            if self.train_step.drop_path:
                self.train_step.drop_path.draw(trial.number, trial.drop_rate)
            for phase in phases:
                phase()
        old, new = _parts(before), _parts(self.train_step.state_dict())
        return {name: new[name] - old[name] for name in old}


def _changed(batch: Batch) -> Batch:
    pixels = batch.pixels
    if isinstance(pixels, CropBuffer):
        return Batch(CropBuffer(255 - pixels.pixels, pixels.table.roll(-1, 0), pixels.size), batch.labels.roll(1))
    return Batch(255 - pixels, batch.labels.roll(1))


@contextmanager
def _linear_in_the_gradient(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Adam's first update is the gradients' signs, and 1% of noise flips enough of those to change it by over 10%."""
    kept = [(group, dict(group)) for group in optimizer.param_groups if "eps" in group]
    for group, _ in kept:
        group.update(eps=1.0, weight_decay=0.0)  # the decay would then drown the gradients
    try:
        yield
    finally:
        for group, settings in kept:
            group.update(settings)


def damped(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` with the last γ of each block at DAMPED_GAMMA."""
    names = [f"{name}.weight" for name in last_norms(model)]
    return weights | {name: torch.full_like(weights[name], DAMPED_GAMMA) for name in names}


def _parts(state: dict[str, Any]) -> dict[str, Tensor]:
    model, average = state["model"], state["ema"] or {}
    return {
        "weights": _joined(value for name, value in model.items() if ".running_" not in name),
        "running statistics": _joined(value for name, value in model.items() if ".running_" in name),
        "moving average": _joined(average.values()),
        "loss": state["meter"]["loss_sum"],
        "image count": state["meter"]["hits"][2].float(),
        "loss scaler": torch.tensor([float(value) for value in state["scaler"].values()]),
    }


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *(tensor.flatten() for tensor in tensors if tensor.is_floating_point())])


def _check_replay(replayed: dict[str, Tensor], eager: dict[str, Tensor]) -> None:
    for name, expected in eager.items():
        error, size = (replayed[name] - expected).norm(), expected.norm()
        if size.isfinite() and not error <= REPLAY_TOLERANCE * size:
            raise RuntimeError(f"a replay's change to the {name} is {error / size:.0%} off an eager step's")

"""One training step and one evaluation pass. On the fused path neither synchronises with the device."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropBuffer
from halfstep.data.user.dataset import seed_host_generators
from halfstep.engine.config import Config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.meter import Meter, Score
from halfstep.engine.train_step.convs import ConvPlan
from halfstep.engine.train_step.criterion import Criterion
from halfstep.engine.train_step.drop_path import DropPath
from halfstep.engine.train_step.fallback import Warn, print_warning
from halfstep.engine.train_step.gradients import accumulating
from halfstep.engine.train_step.inference import Inference, Watch
from halfstep.engine.train_step.mixing import Mixer
from halfstep.engine.train_step.modes import freeze_statistics, keeping_modes, start_training
from halfstep.engine.train_step.moving_average import MovingAverage
from halfstep.engine.train_step.network import build_network
from halfstep.engine.train_step.normalizer import Normalizer
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.outputs import AUXILIARY_WEIGHT, auxiliary_logits_of, logits_of
from halfstep.engine.train_step.running_statistics import RunningStatistics
from halfstep.engine.train_step.teacher import Teacher
from halfstep.engine.train_step.updater import make_updater
from halfstep.models import timm_models
from halfstep.models.weights import classifier_keys
from halfstep.ops.runtime.precision import autocast


class Objective(nn.Module):
    """From a batch to its loss and hits. It is one module so that DDP and torch.compile each wrap all of it."""

    def __init__(
        self,
        model: nn.Module,
        normalize: Normalizer,
        criterion: Criterion,
        label_smoothing: float,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__()
        self.model, self.normalize, self.criterion, self.label_smoothing = model, normalize, criterion, label_smoothing
        self.teacher = teacher

    def forward(self, pixels: Tensor | CropBuffer, labels: Tensor, mix: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`mix` is a row of Mixer's table."""
        share, image_mix = (None, None) if mix is None else (mix[0], mix[1:])
        # The teacher goes first, so that the student's activations reuse its memory.
        taught = self.teacher(pixels, image_mix) if self.teacher else None
        output = self.model(self.normalize(pixels, image_mix))
        loss, hits = self.criterion.for_training(logits_of(output), labels, share, self.label_smoothing)
        for logits in auxiliary_logits_of(output):
            loss = loss + AUXILIARY_WEIGHT * self.criterion.for_training(logits, labels, share, self.label_smoothing)[0]
        if self.teacher and taught is not None:
            distilled = self.criterion.distilled(logits_of(output), taught, self.teacher.temperature)
            loss = (1 - self.teacher.weight) * loss + self.teacher.weight * distilled
        return loss, hits


class TrainStep:
    """A model and everything needed to train it on this rank. Stepper coordinates the ranks."""

    def __init__(
        self,
        config: Config,
        num_classes: int,
        world: DistributedContext,
        convs: ConvPlan | None = None,
        model: nn.Module | None = None,
        class_weights: Tensor | None = None,
        warn: Warn = print_warning,
        teacher: Teacher | None = None,
    ) -> None:
        """`model` is the user's, in place of the one that the config names. `warn` hears why a graph is given up."""
        self.config, self.num_classes, self.world, self.warn = config, num_classes, world, warn
        self.ops, self.teacher = OpSet(config, world, convs), teacher
        self.dtype = self.ops.dtype
        torch.manual_seed(config.seed)
        self.is_adopted = model is not None
        channels_last = model is None or any(each.ndim == 4 and not each.is_contiguous() for each in model.parameters())
        self.model: Any = self._built_model() if model is None else self._adopted(model)
        self.is_ours = model is None and config.model.name != "timm"  # so we know all that its forward pass does
        self.fit_kernels(config.data.image_size)

        self.normalize = Normalizer(self.ops, config.data, channels_last=channels_last)
        self.criterion = Criterion(self.ops, config.train, class_weights)
        smoothing = config.train.label_smoothing
        self.objective: nn.Module = Objective(self.model, self.normalize, self.criterion, smoothing, teacher)
        if config.compile:
            self.objective.compile(dynamic=False)
        self.updater = make_updater(self.model, self.ops, config)
        self.statistics = RunningStatistics(self.model)
        self.meter = Meter(world.device)

        accumulate = config.train.accumulate
        drop_rate = config.model.drop_path if self.is_ours else 0  # timm's models draw their own
        images = config.train.batch_size // (world.size * accumulate)
        is_mixing = config.augment.mixup or config.augment.cutmix
        self.average = MovingAverage(self.model, self.statistics, self.updater.optimizer) if config.ema.is_on else None
        self.mixer = Mixer(config.augment, config.seed, accumulate, world) if is_mixing else None
        self.drop_path = DropPath(self.model, drop_rate, config.seed, accumulate, images, world) if drop_rate else None
        # Some of timm's models cache what they derive from their weights in evaluation, which a replay would keep.
        may_replay = config.model.name != "timm" or timm_models.is_resnet(config.model.architecture)
        graph = config.cuda_graph if may_replay else False
        self.inference = Inference(self.model, self.ops, self.normalize, self.criterion, images, graph, warn)

    def _built_model(self) -> Any:
        chosen = self.config.model
        model = build_network(chosen, self.num_classes, self.config.data.image_size, self.ops)
        if chosen.has_frozen_statistics:
            freeze_statistics(model)
        if chosen.freeze_backbone:
            model.eval()
            classifier = classifier_keys(chosen.architecture)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in classifier)
        return model.to(self.world.device)

    def _adopted(self, model: nn.Module) -> Any:
        start_training(model)
        model.to(self.world.device)
        for tensor in (*model.parameters(), *model.buffers()):
            self.world.broadcast_(tensor.detach())  # it was built before anything was seeded, so the ranks may differ
        return model

    def setup(self) -> dict[str, Any]:
        """How the steps are computed."""
        return {
            "backends": self.ops.backends(),
            "device": self.world.device.type,
            "ranks": self.world.size,
            "train.accumulate": self.config.train.accumulate,
            "data.resize_on": self.config.data.resize_on,
            "cuda_graph": self.config.cuda_graph,
            "compile": self.config.compile,
        }

    def fit_kernels(self, image_size: int) -> None:
        self.image_size = image_size
        if not self.is_adopted:
            self.ops.use_kernels(self.model, image_size)
        if self.teacher:
            self.teacher.fit_kernels(image_size)

    def step(self, batches: Sequence[Batch], lr: float, number: int = 0, ema_rate: float = 0.0) -> None:
        """One update. A graph replays the last two calls, and puts the ranks' all-reduce between them."""
        self.prepare(batches, lr, number, ema_rate)
        self.compute_gradients(batches)
        self.update()

    def prepare(self, batches: Sequence[Batch], lr: float, number: int, ema_rate: float) -> None:
        """Writes all per-step values to the device, so that the rest of the step can be replayed from a graph."""
        self.updater.set_lr(lr)
        for pixels, _ in batches:
            if self.config.compile and isinstance(pixels, CropBuffer):  # or each batch's length would be compiled for
                torch._dynamo.maybe_mark_dynamic(pixels.pixels, 0)
        if not self.is_ours:  # its dropout draws from the global generator, which a resume must find as it was
            seed = int(np.random.SeedSequence([self.config.seed, number, self.world.rank]).generate_state(1)[0])
            seed_host_generators(seed)
            torch.cuda.manual_seed(seed)
        if self.mixer:
            self.mixer.draw(number, size=batches[0].pixels.shape[1])
        if self.drop_path:
            self.drop_path.draw(number)
        if self.average:
            self.average.set_rate(ema_rate)

    def compute_gradients(
        self, batches: Sequence[Batch], around_last: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.statistics.keep()
        no_sync = getattr(self.objective, "no_sync", None)  # DDP all-reduces once per update
        for position, batch in enumerate(batches, 1):
            is_last = position == len(batches)
            with around_last() if is_last else (no_sync or nullcontext)():
                dropping = self.drop_path.applied(position - 1, len(batch.labels)) if self.drop_path else nullcontext()
                with autocast(self.world.device, self.dtype), dropping:
                    loss, hits = self.objective(*batch, self.mixer.table[position - 1] if self.mixer else None)
                self.meter.add(loss, hits)
                # DDP sends each gradient as soon as it is made, so in that pass each must hold its total by then.
                with nullcontext() if no_sync and is_last else accumulating(self.model.parameters()):
                    self.updater.scale(loss / len(batches) if len(batches) > 1 else loss).backward()

    def update(self) -> None:
        skipped = self.updater.step()
        self.statistics.roll_back(where=skipped)  # a skipped step changes nothing
        if self.average:
            self.average.update(skipped)
        self.updater.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch], *, ema: bool = False, watch: Watch | None = None) -> Score:
        # Bypass DDP, since the ranks' batch counts differ, and torch.compile, since the last batch's size differs.
        def on_this_rank() -> Meter:
            weights = self.average.swapped_in() if self.average and ema else nullcontext()
            # The mode changes last, since eval() may merge an adapter into whichever weights the model holds.
            with weights, self.in_evaluation_mode():
                return self.inference.evaluate(batches, watch)

        with self.statistics.averaged(self.world):
            meter = self.world.on_all(on_this_rank)
        return meter.collect(self.world)

    @torch.no_grad()
    def evaluate_with_average(
        self, batches: Iterable[Batch], watch: Watch | None = None, watch_average: Watch | None = None
    ) -> list[Score]:
        """The scores of the weights and of their moving average, which take turns at each batch. For our own models."""

        def on_this_rank() -> tuple[Meter, Meter]:
            assert self.average
            plain, averaged = Meter(self.world.device), Meter(self.world.device)
            with self.in_evaluation_mode():
                for batch in batches:
                    self.inference.score(batch, plain, watch)
                    with self.average.swapped_in():
                        self.inference.score(batch, averaged, watch_average)
            return plain, averaged

        with self.statistics.averaged(self.world):
            meters = self.world.on_all(on_this_rank)
        return [meter.collect(self.world) for meter in meters]

    @contextmanager
    def in_evaluation_mode(self) -> Iterator[None]:
        with keeping_modes(self.model):
            self.model.eval()
            yield

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a step changes, as plain contiguous CPU tensors. It waits for the device."""
        state = {
            "model": dict(self.model.state_dict()),
            "optimizer": self.updater.optimizer.state_dict(),
            "scaler": self.updater.scaler_state(),
            "meter": self.meter.state_dict(),
        }
        state = _on_host(state) | {"ema": None}
        if self.average:
            with self.average.swapped_in():
                state["ema"] = _on_host(dict(self.model.state_dict()))
        return state

    def start_from(self, weights: dict[str, Tensor]) -> None:
        self.load_state_dict(self.state_dict() | {"model": weights, "ema": weights})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copies into the existing tensors, so that a captured graph stays valid."""
        if self.average:
            with self.average.swapped_in():
                load_weights(self.model, state["ema"])
        load_weights(self.model, state["model"])
        self.updater.load_optimizer_state(state["optimizer"])
        self.updater.load_scaler_state(state["scaler"])
        self.meter.load_state_dict(state["meter"])


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Checkpoints hold plain dicts, without the layers' versions, which some models ask for."""
    state: Any = OrderedDict(weights)
    state._metadata = getattr(model.state_dict(), "_metadata", None)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"the run's checkpoint is of another model: {' '.join(str(error).split())[:300]}") from error


def _on_host(tree: Any) -> Any:
    return tree_map_only(
        Tensor, lambda tensor: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True), tree
    )

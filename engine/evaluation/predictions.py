"""One pass over a validation set that keeps the predictions for each image."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.data.waiting import Timeout
from halfstep.engine.config import Config
from halfstep.engine.evaluation.validation_set import ValidationSet
from halfstep.engine.loading.loaders import ValidationLoader, are_too_many, worker_count
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.meter import Confusion, Score
from halfstep.engine.train_step.criterion import Criterion
from halfstep.engine.train_step.inference import Inference
from halfstep.engine.train_step.normalizer import Normalizer
from halfstep.engine.train_step.opset import OpSet

TOP = 5
NO_CLASS = -1  # in place of a prediction, for a damaged image or a NaN


@dataclass(frozen=True)
class Predictions:
    """A row for each image of the set, in its order."""

    score: Score
    labels: np.ndarray
    best: np.ndarray  # (images, TOP) classes, the likeliest first
    probabilities: np.ndarray  # of those classes
    label_log_probability: np.ndarray
    damaged: dict[int, str]

    @property
    def top1(self) -> np.ndarray:
        return self.best[:, 0] == self.labels

    @property
    def top5(self) -> np.ndarray:
        return (self.best == self.labels[:, None]).any(1)

    @property
    def mistakes(self) -> np.ndarray:
        """The images that got a wrong class, from the highest loss down."""
        wrong = np.flatnonzero(~self.top1 & (self.best[:, 0] != NO_CLASS))
        return wrong[np.argsort(self.label_log_probability[wrong], kind="stable")]

    @property
    def non_finite(self) -> int:
        return int((~np.isfinite(self.label_log_probability)).sum()) - len(self.damaged)

    def check(self, max_share: float) -> None:
        """Refuses a score that would say more about the files or the precision than about the weights."""
        images, damaged, non_finite = len(self.labels), len(self.damaged), self.non_finite
        if not are_too_many(damaged + non_finite, images, max_share):
            return
        causes = []
        if damaged:
            first = next(iter(self.damaged.values()))
            causes.append(f"{damaged:,} are damaged, such as {first}. halfstep check-data lists them all.")
        if non_finite:
            causes.append(f"The outputs for {non_finite:,} hold an inf or a NaN. Try precision=fp32.")
        limit = f", which is over data.max_damaged={max_share:g}" if damaged + non_finite < images else ""
        summary = f"{damaged + non_finite:,} of the {images:,} validation images cannot be scored{limit}."
        raise UserError("\n".join([summary, *causes]))


def predict_all(
    model: nn.Module, ops: OpSet, data: ValidationSet, config: Config, world: DistributedContext, batch_size: int
) -> Predictions:
    """All ranks call this together, and each gets the predictions for the whole set."""
    normalize, criterion = Normalizer(ops, config.data), Criterion(ops, config.train)
    inference, outputs = Inference(model, ops, normalize, criterion, batch_size, config.cuda_graph), []
    workers, timeout = worker_count(config.data, world), Timeout(config.data.timeout_seconds)
    confusion = Confusion(len(data.classes), world.device)

    def keep(logits: Tensor, labels: Tensor) -> None:
        best, log_probabilities = _best_classes(logits, ops), logits.float().log_softmax(1)
        of_best, of_label = (log_probabilities.gather(1, at) for at in (best.clamp(min=0), labels[:, None]))
        confusion.add(logits, labels)
        outputs.append((labels, best, of_best.exp(), of_label[:, 0]))

    with closing(ValidationLoader(data.images, batch_size, workers, world, timeout)) as loader:
        score, _ = loader.validate(lambda batches: inference.evaluate(batches, keep).collect(world))
    score = replace(score, balanced_top1=confusion.balanced_top1(world))
    damaged = dict(sorted(loader.damage.known.items()))
    samples = [sample for request in loader.requests for sample in request.samples if sample not in damaged]
    columns = [torch.cat(column).cpu().numpy() for column in zip(*outputs, strict=True)]
    return Predictions(score, *_joined(data, world.gather((samples, columns))), damaged)


def _best_classes(logits: Tensor, ops: OpSet) -> Tensor:
    """Breaks ties, which are common in fp16, as the accuracy op does, so that the tables add up to its counts."""
    if ops.choices["accuracy"] != "fused":
        return logits.topk(min(TOP, logits.shape[1])).indices
    best = logits.sort(descending=True, stable=True).indices[:, :TOP]
    return best.masked_fill(logits.isnan().any(1, keepdim=True), NO_CLASS)


def _joined(
    data: ValidationSet, shares: list[tuple[list[int], list[np.ndarray]]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    images, top = len(data.images), min(TOP, len(data.classes))
    labels = np.zeros(images, np.int64) if data.labels is None else data.labels.copy()
    wholes = (labels, np.full((images, top), NO_CLASS), np.full((images, top), np.nan), np.full(images, np.nan))
    for samples, columns in shares:
        for whole, column in zip(wholes, columns, strict=False):  # a rank that had no images has no columns
            whole[samples] = column
    return wholes

"""From logits to the mean loss and the hits: [top-1 hits, top-5 hits, images]."""

from functools import partial

import torch
from torch import Tensor

from halfstep.engine.config import TrainConfig
from halfstep.engine.train_step.mixing import soft_labels
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.registry import LOSSES
from halfstep.ops import reference
from halfstep.ops.runtime.backend import backend_of


class Criterion:
    def __init__(self, ops: OpSet, train: TrainConfig, class_weights: Tensor | None = None) -> None:
        """`class_weights` weigh each image's training loss by its label."""
        self._ops, self._name, self._class_weights = ops, train.loss, class_weights
        self._arguments = LOSSES[train.loss].arguments(train)
        are_both_fused = ops.choices["loss"] == ops.choices["accuracy"] == "fused"
        self._with_hits = LOSSES[train.loss].with_hits if are_both_fused else None

    def for_training(
        self, logits: Tensor, labels: Tensor, share: Tensor | None, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        if share is None and self._class_weights is None:
            return self.plain(logits, labels, label_smoothing)
        if share is None:
            share = logits.new_ones((), dtype=torch.float32)
        return self.mixed(logits, labels, share, label_smoothing)

    def for_validation(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Plain cross-entropy whatever the run trains with, so that runs can be compared."""
        if self._name == "cross_entropy":
            return self.plain(logits, labels)
        return reference.cross_entropy(logits.float(), labels), self._hits(logits, labels)

    def plain(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        options = {"label_smoothing": label_smoothing, **self._arguments}
        device = self._ops.device
        if self._with_hits and backend_of("loss", device) == backend_of("accuracy", device):
            return self._with_hits(logits, labels, **options)
        return self._ops.forms["loss"](logits, labels, **options), self._hits(logits, labels)

    def mixed(self, logits: Tensor, labels: Tensor, share: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
        """For images mixed with the previous one, keeping `share`. Hits are counted against the dominant label."""
        loss_of = partial(self._ops.forms["loss"], logits, label_smoothing=label_smoothing, **self._arguments)
        others, classes = labels.roll(1), logits.shape[1]
        if self._ops.choices["loss"] == "apex":  # apex's loss takes no soft labels
            loss = share * loss_of(labels) + (1 - share) * loss_of(others)
        elif self._class_weights is None:
            loss = loss_of(soft_labels(labels, share, classes))
        else:
            # torch's `weight` would also weigh the smoothing, which then pulls every image towards the rarest class.
            own = soft_labels(labels, torch.ones_like(share), classes)
            own = (own * (1 - label_smoothing) + label_smoothing / classes) * self._class_weights[labels, None]
            loss = loss_of(own * share + own.roll(1, 0) * (1 - share), label_smoothing=0.0)
        return loss, self._hits(logits, torch.where(share >= 0.5, labels, others))

    def distilled(self, logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        """T² × KL(teacher ‖ student), which is the cross-entropy with the teacher's softmax less its entropy."""
        wide = torch.promote_types(logits.dtype, torch.float32)
        target = (teacher_logits.to(wide) / temperature).softmax(1)
        entropy = torch.special.entr(target).sum() / len(target)
        softened = logits if temperature == 1 else logits.to(wide) / temperature
        return temperature**2 * (self.soft_cross_entropy(softened, target) - entropy)

    def soft_cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        form = "fused" if self._ops.choices["loss"] == "fused" else "reference"  # apex's takes no soft labels
        return LOSSES["cross_entropy"].forms[form](logits, target)

    def _hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._ops.forms["accuracy"](logits, labels, topk=(1, 5))

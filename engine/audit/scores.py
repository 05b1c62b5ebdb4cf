"""The checks of the loss and the accuracy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.train_step.mixing import soft_labels
from halfstep.engine.train_step.registry import LOSSES
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops import reference
from halfstep.ops.runtime.compare import Record, Results


def tap_loss(train_step: TrainStep, batch: Batch, record: Record) -> None:
    train = train_step.config.train
    row, smoothing = LOSSES[train.loss], train.label_smoothing
    twin = partial(row.forms["reference"], label_smoothing=smoothing, **row.arguments(train))
    incoming = train_step.updater.scale(torch.ones((), device=train_step.world.device))  # the loss scale

    def run(loss_of: Callable[[Tensor], Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.detach().requires_grad_()
        loss = loss_of(logits)
        return loss, torch.autograd.grad(loss * incoming, logits)[0]

    def check(logits: Tensor, labels: Tensor) -> None:
        criterion = train_step.criterion
        compare(lambda x: criterion.plain(x, labels, smoothing)[0], twin, logits, labels)
        if train_step.mixer or train.balance == "weights":
            share = logits.new_full((), 0.375, dtype=torch.float32)
            soft = soft_labels(labels, share, logits.shape[1])
            compare(lambda x: criterion.mixed(x, labels, share, smoothing)[0], twin, logits, soft)
        if train_step.config.distill.teacher:  # for which another image's logits stand in
            taught = logits.roll(1, 0).float().softmax(1)
            compare(lambda x: criterion.soft_cross_entropy(x, taught), reference.cross_entropy, logits, taught)

    def compare(
        fused_loss: Callable[[Tensor], Tensor], stock_loss: Callable[..., Tensor], logits: Tensor, target: Tensor
    ) -> None:
        exact_target = target.double() if target.is_floating_point() else target
        fused = run(fused_loss, logits)
        stock = run(lambda x: stock_loss(x.float(), target), logits)
        exact = run(lambda x: stock_loss(x, exact_target), logits.double())
        # The gradient is probability - target. Scaling errors by their sum gives unlikely classes equal weight.
        if train.loss == "bce" and stock_loss is twin:
            terms = (
                2 * logits.double().sigmoid() * incoming / (len(logits) if train.bce_sum_classes else logits.numel())
            )
        else:
            terms = 2 * logits.double().softmax(1) * incoming / len(logits)
        record(Results("value", fused[0], stock[0], exact[0], scale=exact[0].clamp(min=1)))
        record(Results("gradient", fused[1], stock[1], exact[1], scale=terms - exact[1]))

    _on_logits(train_step, batch, check)


def tap_accuracy(train_step: TrainStep, batch: Batch, record: Record) -> None:
    def check(logits: Tensor, labels: Tensor) -> None:
        is_label = _ranking(logits) == labels[:, None]
        exact = torch.stack([is_label[:, :1].sum(), is_label[:, :5].sum()])
        if train_step.mixer:  # the mixed-label path counts hits with a separate kernel
            _, hits = train_step.criterion.mixed(logits, labels, logits.new_ones((), dtype=torch.float32), 0.0)
            record(Results("top-1 and top-5 counts", hits[:2], exact, exact))
        for score in (train_step.criterion.plain, train_step.criterion.for_validation):
            record(Results("top-1 and top-5 counts", score(logits, labels)[1][:2], exact, exact))

    _on_logits(train_step, batch, check)


def _on_logits(train_step: TrainStep, batch: Batch, check: Callable[[Tensor, Tensor], None]) -> None:
    def hook(_model: object, _inputs: object, logits: Tensor) -> None:
        if logits.isfinite().all():
            for case in _cases(logits.detach(), batch.labels):
                check(*case)

    train_step.model.register_forward_hook(hook)


def _cases(logits: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The step's own logits and labels, then cases that an untrained model lacks: confident logits and top-k hits."""
    yield logits, labels
    wide = logits.float()
    spread = wide.std(1, correction=0, keepdim=True).clamp(min=1e-6)
    confident = (4 * (wide - wide.mean(1, keepdim=True)) / spread).to(logits.dtype)  # tiny gradients, as late in a run
    ranking = _ranking(confident)
    for rank in (0, 1, 4, 5):  # either side of top-1 and of top-5
        yield confident, ranking[:, min(rank, logits.shape[1] - 1)].contiguous()


def _ranking(logits: Tensor) -> Tensor:
    """Classes from best to worst. topk is avoided because its order for ties is unspecified."""
    return logits.argsort(dim=1, descending=True, stable=True)

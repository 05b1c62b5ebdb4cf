"""What the `ops=` group chooses. Nothing else in the trainer knows which path it is on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ops
from engine.config import Config
from engine.errors import UserError
from engine.updater import FusedUpdater, StockUpdater, Updater
from ops import apex, reference
from ops.backend import backend_of

_LOSSES: dict[str, Callable[..., Any]] = {
    "fused": ops.softmax_cross_entropy,
    "reference": reference.cross_entropy,
    "apex": apex.cross_entropy,
}
_APEX_OPS = ("loss", "optimizer")


class OpSet:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.choices = {
            op: "reference" if choice == "apex" and op not in _APEX_OPS else choice
            for op, choice in dataclasses.asdict(config.ops).items()
        }
        if "apex" in self.choices.values():
            try:
                apex.require_apex()
            except ImportError as error:
                raise UserError(str(error)) from error

    def backends(self) -> dict[str, str]:
        """For each op, what really runs."""
        return {op: backend_of(op, self.device) if choice == "fused" else choice for op, choice in self.choices.items()}

    def score(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The mean loss, and [top-1 hits, top-5 hits, images]."""
        loss, accuracy = self.choices["loss"], self.choices["accuracy"]
        if loss == accuracy == "fused" and backend_of("loss", self.device) == backend_of("accuracy", self.device):
            return ops.cross_entropy_with_hits(logits, labels, label_smoothing=label_smoothing)
        count_hits = ops.count_hits if accuracy == "fused" else reference.count_hits
        return _LOSSES[loss](logits, labels, label_smoothing=label_smoothing), count_hits(logits, labels, topk=(1, 5))

    def updater(self, model: nn.Module) -> Updater:
        optim, precision, choice = self.config.optim, self.config.precision, self.choices["optimizer"]
        assert optim.lr is not None
        norms = [p for module in model.modules() if isinstance(module, nn.BatchNorm2d) for p in module.parameters()]
        others = [p for p in model.parameters() if not any(p is norm for norm in norms)]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": norms, "weight_decay": optim.norm_weight_decay}]
        settings: dict[str, Any] = {
            "momentum": optim.momentum,
            "weight_decay": optim.weight_decay,
            "nesterov": optim.nesterov,
        }
        if choice == "fused":
            fused = ops.FusedSGD(groups, optim.lr, **settings, max_grad_norm=optim.max_grad_norm)
            return FusedUpdater(fused, precision, self.device)
        make_sgd = apex.make_sgd if choice == "apex" else torch.optim.SGD
        return StockUpdater(make_sgd(groups, optim.lr, **settings), precision, self.device, optim.max_grad_norm)

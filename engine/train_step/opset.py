"""What the `ops=` group chooses. The step and the loop are the same on every path."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.data.augment import MEAN, STD
from halfstep.engine.config import Config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.conv_plan import ConvPlan, conv_mode
from halfstep.engine.train_step.conv_units import units_of
from halfstep.engine.train_step.mixing import soft_labels
from halfstep.engine.train_step.updater import FusedUpdater, StockUpdater, Updater
from halfstep.models.resnet import NormLayer, ResNet
from halfstep.ops import apex, reference
from halfstep.ops.backend import backend_of, uses_kernels
from halfstep.ops.tiles import Tiles, tiles_for

_LOSSES: dict[str, Callable[..., Any]] = {
    "fused": ops.softmax_cross_entropy,
    "reference": reference.cross_entropy,
    "apex": apex.cross_entropy,
}
_APEX_OPS = ("loss", "optimizer")


class OpSet:
    def __init__(self, config: Config, world: DistributedContext, convs: ConvPlan | None = None) -> None:
        """Without `convs`, nothing has been timed, and ops.conv=auto takes the choice that needs no clock."""
        self.config, self.convs = config, convs
        self.device = world.device
        self.mean, self.std = (255 * torch.tensor(values, device=world.device) for values in (MEAN, STD))
        self._sync_norm = config.train.sync_batch_norm and world.size > 1
        self.choices = {
            op: "reference" if choice == "apex" and op not in _APEX_OPS else choice
            for op, choice in dataclasses.asdict(config.ops).items()
        }
        mode = conv_mode(config, world.device)
        fuses_any = any(convs.tiles.values()) if convs and mode != "reference" else mode == "fused"
        self.choices["conv"] = "fused" if fuses_any else "reference"
        if config.optim.name == "adamw":  # torch's own is fused already
            self.choices["optimizer"] = "reference"
        if "apex" in self.choices.values():
            try:
                apex.require_apex()
            except ImportError as error:
                raise UserError(str(error)) from error

    def backends(self) -> dict[str, str]:
        """For each op, what really runs."""
        ran = {op: backend_of(op, self.device) if choice == "fused" else choice for op, choice in self.choices.items()}
        if self.choices["conv"] == "fused" and self.config.precision.name == "fp32":
            ran["conv"] = "portable"  # the kernels take 16-bit operands
        return ran

    def conv_tiles(self, model: ResNet, image_size: int) -> dict[str, Tiles]:
        """What to give `model.use_kernels`."""
        if self.choices["conv"] != "fused":
            return {}
        if self.convs:
            return self.convs.tiles[min(self.convs.tiles, key=lambda size: abs(size - image_size))]
        return dict.fromkeys(units_of(model, image_size), tiles_for(self.device)[0])

    def normalize(self, pixels: Tensor, mix: Tensor | None = None) -> Tensor:
        # Padding the input pays only where tensor cores read it.
        if self.choices["input"] == "fused" and uses_kernels("input", self.device):
            return ops.normalize_images(pixels, self.mean, self.std, dtype=DTYPES[self.config.precision.name], mix=mix)
        return reference.normalize_images(pixels, self.mean, self.std, mix)

    def norm_layer(self) -> NormLayer:
        if self.choices["norm"] == "fused":
            return partial(ops.FusedBatchNormAct, sync=self._sync_norm)
        if self._sync_norm and self.device.type != "cuda":
            raise UserError("torch's SyncBatchNorm needs GPUs. On CPUs, train.sync_batch_norm needs ops.norm=fused.")
        return reference.SyncBatchNormAct if self._sync_norm else reference.BatchNormAct

    def pool_layer(self) -> type[reference.MaxPool]:
        return ops.FusedMaxPool if self.choices["norm"] == "fused" else reference.MaxPool

    def score(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The mean loss, and [top-1 hits, top-5 hits, images]."""
        loss, accuracy = self.choices["loss"], self.choices["accuracy"]
        if loss == accuracy == "fused" and backend_of("loss", self.device) == backend_of("accuracy", self.device):
            return ops.cross_entropy_with_hits(logits, labels, label_smoothing=label_smoothing)
        return _LOSSES[loss](logits, labels, label_smoothing=label_smoothing), self._hits(logits, labels)

    def score_mixed(
        self, logits: Tensor, labels: Tensor, share: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """For images that are `share` themselves and the rest the one before. A hit names the larger part."""
        loss_of = partial(_LOSSES[self.choices["loss"]], logits, label_smoothing=label_smoothing)
        others = labels.roll(1)
        if self.choices["loss"] == "apex":  # which takes no soft labels
            loss = share * loss_of(labels) + (1 - share) * loss_of(others)
        else:
            loss = loss_of(soft_labels(labels, share, logits.shape[1]))
        return loss, self._hits(logits, torch.where(share >= 0.5, labels, others))

    def _hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        count_hits = ops.count_hits if self.choices["accuracy"] == "fused" else reference.count_hits
        return count_hits(logits, labels, topk=(1, 5))

    def updater(self, model: nn.Module) -> Updater:
        optim, precision, choice = self.config.optim, self.config.precision, self.choices["optimizer"]
        assert optim.lr is not None
        norms = [p for module in model.modules() if isinstance(module, nn.BatchNorm2d) for p in module.parameters()]
        others = [p for p in model.parameters() if not any(p is norm for norm in norms)]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": norms, "weight_decay": optim.norm_weight_decay}]
        if optim.name == "adamw":
            adamw = torch.optim.AdamW(
                groups, optim.lr, (optim.momentum, 0.999), weight_decay=optim.weight_decay, fused=True
            )
            return StockUpdater(adamw, precision, self.device, optim.max_grad_norm)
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

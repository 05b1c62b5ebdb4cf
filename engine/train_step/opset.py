"""The op implementations that `ops=` selects. The step and the loop are the same for every choice."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.config import OpsConfig, OptimConfig, PrecisionConfig, TrainConfig
from halfstep.engine.config.registry import LOSSES, OPS, OPTIMIZERS, Op
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.convs import ConvPlan, conv_mode, units_of
from halfstep.engine.train_step.mixing import soft_labels
from halfstep.engine.train_step.updater import FusedUpdater, StockUpdater, Updater
from halfstep.models.resnet import NormLayer, ResNet
from halfstep.ops import apex, reference
from halfstep.ops.runtime.backend import backend_of, uses_kernels
from halfstep.ops.tiles import Tiles, tiles_for

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class OpSet:
    class_weights: Tensor | None = None  # of each image's training loss, by its label
    is_channels_last = True  # whether the model takes such images

    def __init__(
        self,
        chosen: OpsConfig,
        precision: PrecisionConfig,
        train: TrainConfig,
        optim: OptimConfig,
        world: DistributedContext,
        convs: ConvPlan | None = None,
    ) -> None:
        """Without `convs`, nothing has been timed, and ops.conv=auto takes the choice that needs no timing."""
        self._precision, self._loss, self._optim, self.convs = precision, train.loss, optim, convs
        self._loss_arguments = LOSSES[train.loss].arguments(train)
        self.device, self.dtype = world.device, DTYPES[precision.name]
        self.mean, self.std = (255 * torch.tensor(values, device=world.device) for values in (MEAN, STD))
        self._sync_norm = train.sync_batch_norm and world.size > 1
        mode = conv_mode(chosen, precision.name, world.device)
        fuses_any = any(convs.tiles.values()) if convs and mode != "reference" else mode == "fused"
        asked = vars(chosen) | {"conv": "fused" if fuses_any else "reference"}
        self.choices = {op: choice if choice in self.rows[op].forms else "reference" for op, choice in asked.items()}
        # Resolved here, since torch.compile cannot trace an import.
        self._forms = {op: resolve_name(self.rows[op].forms[choice]) for op, choice in self.choices.items()}
        one_pass = self.rows["loss"].forms.get("with hits")
        is_wanted = self.choices["loss"] == self.choices["accuracy"] == "fused"
        self._loss_with_hits = resolve_name(one_pass) if one_pass and is_wanted else None
        if "apex" in self.choices.values():
            try:
                apex.require_apex()
            except ImportError as error:
                raise UserError(str(error)) from error

    @property
    def rows(self) -> dict[str, Op]:  # not stored, since rows hold lambdas and a step must pickle
        return OPS | {"loss": LOSSES[self._loss], "optimizer": OPTIMIZERS[self._optim.name]}

    def backends(self) -> dict[str, str]:
        """For each op, the backend that actually runs."""
        ran = {op: backend_of(op, self.device) if choice == "fused" else choice for op, choice in self.choices.items()}
        if self.choices["conv"] == "fused" and self.dtype == torch.float32:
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
        if pixels.is_floating_point():  # from a dataset that has normalised them, which leaves only the mixing
            images = reference.normalize_images(pixels.clone(), pixels.new_zeros(()), pixels.new_ones(()), mix)
            return images if self.is_channels_last else images.contiguous()
        # Padding the input pays only where tensor cores read it.
        if self.choices["input"] == "fused" and uses_kernels("input", self.device):
            return self._forms["input"](pixels, self.mean, self.std, dtype=self.dtype, mix=mix)
        images = reference.normalize_images(pixels, self.mean, self.std, mix)
        return images if self.is_channels_last else images.contiguous()

    def norm_layer(self) -> NormLayer:
        if self.choices["norm"] == "fused":
            return partial(self._forms["norm"], sync=self._sync_norm)
        if self._sync_norm and self.device.type != "cuda":
            raise UserError("torch's SyncBatchNorm needs GPUs. On CPUs, train.sync_batch_norm needs ops.norm=fused.")
        return reference.SyncBatchNormAct if self._sync_norm else self._forms["norm"]

    def pool_layer(self) -> type[reference.MaxPool]:
        return ops.FusedMaxPool if self.choices["norm"] == "fused" else reference.MaxPool

    def score(self, logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The mean loss, and [top-1 hits, top-5 hits, images]."""
        options = {"label_smoothing": label_smoothing, **self._loss_arguments}
        if self._loss_with_hits and backend_of("loss", self.device) == backend_of("accuracy", self.device):
            return self._loss_with_hits(logits, labels, **options)
        return self._forms["loss"](logits, labels, **options), self._hits(logits, labels)

    def score_for_validation(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Plain cross-entropy whatever the run trains with, so that runs can be compared."""
        if self._loss == "cross_entropy":
            return self.score(logits, labels)
        return reference.cross_entropy(logits.float(), labels), self._hits(logits, labels)

    def score_mixed(
        self, logits: Tensor, labels: Tensor, share: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """For images mixed with the previous one, keeping `share`. Hits are counted against the dominant label."""
        loss_of = partial(self._forms["loss"], logits, label_smoothing=label_smoothing, **self._loss_arguments)
        others = labels.roll(1)
        if self.choices["loss"] == "apex":  # apex's loss takes no soft labels
            loss = share * loss_of(labels) + (1 - share) * loss_of(others)
        elif self.class_weights is None:
            loss = loss_of(soft_labels(labels, share, logits.shape[1]))
        else:
            # torch's `weight` would also weigh the smoothing, which then pulls every image towards the rarest class.
            own = soft_labels(labels, torch.ones_like(share), logits.shape[1])
            own = (own * (1 - label_smoothing) + label_smoothing / logits.shape[1]) * self.class_weights[labels, None]
            loss = loss_of(own * share + own.roll(1, 0) * (1 - share), label_smoothing=0.0)
        return loss, self._hits(logits, torch.where(share >= 0.5, labels, others))

    def _hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._forms["accuracy"](logits, labels, topk=(1, 5))

    def updater(self, model: nn.Module) -> Updater:
        optim = self._optim
        arguments = OPTIMIZERS[optim.name].arguments(optim)
        make = partial(self._forms["optimizer"], _parameter_groups(model, optim), optim.lr, **arguments)
        if self.choices["optimizer"] == "fused":
            return FusedUpdater(make(max_grad_norm=optim.max_grad_norm), self._precision, self.device)
        return StockUpdater(make(), self._precision, self.device, optim.max_grad_norm)


def _parameter_groups(model: nn.Module, optim: OptimConfig) -> list[dict[str, Any]]:
    """Convolutions and classifier, then norms. Checkpoints number the parameters in this order.

    The classifier and its bias come last among the former, so they keep their numbers in groups of their own.
    """
    norms = dict.fromkeys(p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters())
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if optim.backbone_lr_factor != 1 and not linears:
        raise UserError("optim.backbone_lr_factor takes the last nn.Linear as the classifier, and the model has none.")
    classifier = set(linears[-1].parameters()) if linears else set()
    # Every optimizer multiplies its decay by the rate. A decoupled one is to follow only the schedule.
    divisor = optim.lr if optim.decoupled_decay and optim.lr else 1
    groups: dict[tuple[bool, float, float], list[Tensor]] = {}
    for p in [*(p for p in model.parameters() if p not in norms), *norms]:
        decay = optim.norm_weight_decay if p in norms else optim.weight_decay if p.ndim > 1 else optim.bias_weight_decay
        groups.setdefault((p in norms, decay, 1 if p in classifier else optim.backbone_lr_factor), []).append(p)
    return [
        {"params": params, "weight_decay": decay / divisor, "lr_factor": factor}
        for (_, decay, factor), params in groups.items()
    ]

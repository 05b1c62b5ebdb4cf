"""Picks the form of each op that `ops=` selects. The step and the loop are the same for every choice."""

from functools import partial

import torch
from torch import nn

from halfstep import ops
from halfstep.engine.config import Config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.precision import DTYPES
from halfstep.engine.train_step.convs import ConvPlan, conv_mode, units_of
from halfstep.engine.train_step.registry import LOSSES, OPS, OPTIMIZERS
from halfstep.models import timm_models
from halfstep.models.resnet import NormLayer, ResNet
from halfstep.ops import apex, reference
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.tiles import Tiling, tiles_for


class OpSet:
    def __init__(self, config: Config, world: DistributedContext, convs: ConvPlan | None = None) -> None:
        """Without `convs`, nothing has been timed, and ops.conv=auto takes the choice that needs no timing."""
        self.device, self.dtype, self.convs = world.device, DTYPES[config.precision.name], convs
        self._sync_norm = config.train.sync_batch_norm and world.size > 1
        mode, asked = conv_mode(config.ops, config.precision.name, world.device), vars(config.ops)
        is_timm = config.model.name == "timm"
        if is_timm and not (config.ops.norm == "fused" and timm_models.is_resnet(config.model.architecture)):
            mode, asked = "reference", asked | {"norm": "reference"}
        if convs and mode != "reference":
            fuses_any = any(convs.tiles.values())
        else:
            # ops.fuse does its own timing, and in deterministic runs folds nothing unless it is told to.
            fuses_any = mode == "fused" or (is_timm and mode == "auto" and not config.deterministic)
        asked = asked | {"conv": "fused" if fuses_any else "reference"}
        self._conv_mode = mode
        self.input_channels = 3 if is_timm else 4  # our stem takes a fourth, of zeros, which suits the tensor cores
        rows = OPS | {"loss": LOSSES[config.train.loss], "optimizer": OPTIMIZERS[config.optim.name]}
        self.choices = {op: choice if choice in rows[op].forms else "reference" for op, choice in asked.items()}
        self.forms = {op: rows[op].forms[choice] for op, choice in self.choices.items()}
        self.kernels = {op: row.kernels for op, row in rows.items()}
        if "apex" in self.choices.values():
            try:
                apex.require_apex()
            except ImportError as error:
                raise UserError(str(error)) from error

    def backends(self) -> dict[str, str]:
        """For each op, the backend that actually runs."""
        ran = {op: backend_of(op, self.device) if choice == "fused" else choice for op, choice in self.choices.items()}
        if self.choices["conv"] == "fused" and self.dtype == torch.float32:
            ran["conv"] = "portable"  # the kernels take 16-bit operands
        return ran

    def use_kernels(self, model: nn.Module, image_size: int) -> None:
        """Has the model run the fused norms and convolutions that were chosen, on images of this size."""
        if isinstance(model, ResNet):
            model.use_kernels(self.conv_tiles(model, image_size))
        elif self.choices["norm"] == "fused":  # one of timm's ResNets
            ops.fuse(model, conv=self._conv_mode)

    def conv_tiles(self, model: ResNet, image_size: int) -> dict[str, Tiling]:
        """What to give `model.use_kernels`."""
        if self.choices["conv"] != "fused":
            return {}
        if self.convs:
            return self.convs.tiles[min(self.convs.tiles, key=lambda size: abs(size - image_size))]
        return dict.fromkeys(units_of(model, image_size), tiles_for(self.device)[0])

    def norm_layer(self) -> NormLayer:
        if self.choices["norm"] == "fused":
            return partial(self.forms["norm"], sync=self._sync_norm)
        if self._sync_norm and self.device.type != "cuda":
            raise UserError("torch's SyncBatchNorm needs GPUs. On CPUs, train.sync_batch_norm needs ops.norm=fused.")
        return reference.SyncBatchNormAct if self._sync_norm else self.forms["norm"]

    def pool_layer(self) -> type[reference.MaxPool]:
        return ops.FusedMaxPool if self.choices["norm"] == "fused" else reference.MaxPool

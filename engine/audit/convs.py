"""The checks of the fused convolutions and the fused stem."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.audit.layers import tap_layer
from halfstep.engine.train_step.convs import units_of
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops.conv.autotune.check import three_ways
from halfstep.ops.conv.autotune.units import Unit
from halfstep.ops.runtime.compare import Record

_ELEMENTS = 2**23  # the most to hold in fp64. BatchNorm couples a channel's pixels, so a large layer gets fewer images


def tap_conv(train_step: TrainStep, batch: Batch, record: Record) -> None:
    """The audited step runs unfused, which exposes each unit's tensors. The fused form is then run on the same ones."""
    model, size = train_step.model, batch.pixels.shape[1]
    tiles, in_kernels = train_step.ops.conv_tiles(model, size), train_step.ops.backends()["conv"] != "portable"
    seen: dict[str, Tensor] = {}

    def check(name: str, unit: Unit, inputs: list[Tensor], grads: list[Tensor]) -> None:
        inputs = [seen.pop(name), *inputs[1:]]
        images = max(2, _ELEMENTS // max(each[0].numel() for each in (*inputs, *grads)))
        for results in three_ways(unit, tiles[name], [x[:images] for x in inputs], sum(grads[1:], grads[0])[:images]):
            record(replace(results, where=name))

    for name, unit in units_of(model, size).items():
        if name in tiles and (in_kernels or unit.shape.kind not in ("conv1", "conv2")):
            first, last = (unit.norm, model.maxpool) if unit.shape.kind == "stem" else (unit.conv, unit.norm)
            tap_layer(last, partial(check, name, unit.copy()))
            first.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs[0].detach()}))

"""The checks of the fused convolutions and the fused stem."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.audit.layers import tap_layer
from halfstep.engine.train_step.convs import units_of
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops.conv.autotune.check import three_ways
from halfstep.ops.conv.autotune.units import Unit
from halfstep.ops.runtime.compare import Record

_ELEMENTS = 2**23  # the most to hold in fp64. BatchNorm couples a channel's pixels, so a large layer gets fewer images
_PORTABLE = ("stem", "conv3", "shortcut")  # the kinds that do not need the kernels


def tap_conv(train_step: TrainStep, batch: Batch, record: Record) -> None:
    """The audited step runs unfused, which exposes each unit's tensors. The fused form is then run on the same ones."""
    model, size = train_step.model, batch.pixels.shape[1]
    tiles, in_kernels = train_step.ops.conv_tiles(model, size), train_step.ops.backends()["conv"] != "portable"
    units = {name: unit for name, unit in units_of(model, size).items() if name in tiles}
    twins = {name: _as_it_runs(name, unit.copy(), tiles) for name, unit in units.items()}  # before any has a hook
    seen: dict[str, Tensor] = {}

    def check(name: str, unit: Unit, inputs: list[Tensor], grads: list[Tensor]) -> None:
        inputs, grad = [seen.pop(name).to(grads[0].dtype), *inputs[1:]], sum(grads[1:], grads[0])
        if unit.previous:  # it is checked when conv3's gradient arrives, with noise of that size as its own
            noise = torch.randn(len(grad), unit.shape.outputs, *grad.shape[2:], device=grad.device)
            grad = (noise * grad.float().square().mean().sqrt()).to(grad.dtype)
        images = max(2, _ELEMENTS // max(each[0].numel() for each in (*inputs, *grads)))
        for results in three_ways(unit, tiles[name], [x[:images] for x in inputs], grad[:images]):
            record(replace(results, where=name))

    for name, unit in units.items():
        if in_kernels or unit.shape.kind in _PORTABLE:
            tapped = unit.previous or unit
            first, last = (unit.norm, model.maxpool) if unit.shape.kind == "stem" else (tapped.conv, tapped.norm)
            tap_layer(last, partial(check, name, twins[name]))
            first.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs[0].detach()}))


def _as_it_runs(name: str, unit: Unit, fused: Container[str]) -> Unit:
    """Beside a shortcut that stays with torch, conv1 gets the gradient of every pixel."""
    if unit.shape.kind in ("conv1", "junction") and f"{name.rpartition('.')[0]}.downsample.0" not in fused:
        return replace(unit, shape=replace(unit.shape, stride=1))
    return unit

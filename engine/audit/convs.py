"""The checks of the fused convolutions and the fused stem."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from data.batches import Batch
from engine.audit.compare import Results
from engine.audit.layers import tap_layer
from engine.audit.registry import Record, audits
from engine.convs.units import Unit, units_of
from engine.precision import autocast
from engine.step import Learner
from ops.conv_norm import every_nth_pixel
from ops.reference import BatchNormAct
from ops.tiles import Tiles

_ELEMENTS = 2**23  # of a layer to hold in fp64. BatchNorm ties its channels' pixels together, so it gets fewer images
_GRADIENTS = ("norm weight gradient", "norm bias gradient", "weight gradient")


@audits("conv", kernels=["batch_norm", "fold", "fold_algebra", "gates", "grouped", "matmul", "max_pool", "pointwise"])
def tap_conv(learner: Learner, batch: Batch, record: Record) -> None:
    """The watched step runs by layers, which shows each unit's tensors. Its fused form then gets the same ones."""
    model, size = learner.model, batch.pixels.shape[1]
    tiles, in_kernels = learner.ops.conv_tiles(model, size), learner.ops.backends()["conv"] != "portable"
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


@torch.enable_grad()
def three_ways(unit: Unit, tiles: Tiles, inputs: Sequence[Tensor], grad: Tensor) -> Iterator[Results]:
    """All that the unit computes from these inputs and this gradient: fused, by stock PyTorch, and in fp64."""
    dtype, own = inputs[0].dtype, unit.copy()
    leaves = [each.detach().requires_grad_() for each in inputs]
    gates = own.gates_of(inputs[0])

    def run() -> Sequence[Tensor]:
        pixels = every_nth_pixel(leaves[0], unit.shape.stride) if unit.shape.kind == "shortcut" else leaves[0]
        return own.fused(tiles, [pixels, *leaves[1:]], gates, fork=True)

    with torch.no_grad():
        own.norm.eval()
        evaluated = run()[0]
    own.norm.train()
    outputs = run()
    grads = _gradients_for(outputs, grad)
    fused = _results(own, evaluated, outputs, leaves, grads)
    stock, exact = (_reference(unit, inputs, grads, fused["output"], each) for each in (dtype, torch.float64))
    is_folded = unit.shape.kind in ("conv3", "shortcut")
    for quantity, value in fused.items():
        # A fold's input gradient goes through factors that are rounded once for all pixels.
        roundings = unit.conv.weight.numel() if is_folded and quantity == "input gradient" else None
        yield Results(
            quantity, value, stock[quantity], exact[quantity],
            precision=dtype, on_tensor_cores=is_folded, roundings=roundings,
        )  # fmt: skip


@torch.no_grad()
def _gradients_for(outputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """`grad` with a part that follows the output. BatchNorm's terms for that are otherwise too small to see."""
    y, size = outputs[0].float(), grad.float().square().mean().sqrt()
    first = grad + 0.25 * size * y / y.square().mean().sqrt().clamp(min=1e-30)
    others = (0.25 * size * torch.randn_like(each, dtype=torch.float32) for each in outputs[1:])
    return [each.to(grad.dtype) for each in (first, *others)]


def _results(
    unit: Unit, evaluated: Tensor, outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor]
) -> dict[str, Tensor]:
    names = [*("input gradient", "residual gradient")[: len(leaves)], *_GRADIENTS]
    return {
        "evaluation output": evaluated,
        "output": outputs[0].detach(),
        "running mean": unit.norm.get_buffer("running_mean"),
        "running variance": unit.norm.get_buffer("running_var"),
        **dict(zip(names, torch.autograd.grad(outputs, [*leaves, *unit.weights], grads), strict=False)),
    }


def _reference(
    unit: Unit, inputs: Sequence[Tensor], grads: Sequence[Tensor], fused_output: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Which ReLU is open and which tap wins is a matter of rounding, so gradients take the fused op's route."""
    shape, twin, half = unit.shape, unit.copy(BatchNormAct), inputs[0].dtype
    twin.conv.weight.data = twin.conv.weight.data.to(half).to(torch.promote_types(dtype, torch.float32))
    twin.norm.to(twin.conv.weight.dtype).relu = False
    leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
    x = leaves[0].where(inputs[0] > 0, 0) if shape.gated else leaves[0]

    def run() -> Tensor:
        with autocast(x.device, torch.float32 if dtype == torch.float64 else dtype):
            return twin.norm(x if shape.kind == "stem" else twin.conv(x), *leaves[1:])

    def finish(y: Tensor) -> Tensor:
        y = y.relu() if unit.norm.relu else y
        return F.max_pool2d(y, 3, 2, 1) if shape.kind == "stem" else y

    with torch.no_grad():
        twin.norm.eval()
        evaluated = finish(run())
    twin.norm.train()
    routed = y = run()
    if shape.kind == "stem":
        with torch.no_grad():
            _, winners = F.max_pool2d(unit.copy().norm(inputs[0]), 3, 2, 1, return_indices=True)
        routed = y.flatten(2).gather(2, winners.flatten(2)).view(winners.shape)
    routed = routed.where(~(fused_output <= 0), 0) if unit.norm.relu else routed
    outputs = [routed, every_nth_pixel(x, shape.stride) if shape.kind == "conv1" else routed][: len(grads)]
    results = _results(twin, evaluated, outputs, leaves, [grad.to(dtype) for grad in grads])
    return results | {"output": finish(y.detach())}

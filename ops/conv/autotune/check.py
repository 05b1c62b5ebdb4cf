"""A unit's fused results, beside stock PyTorch's and the exact ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.conv.autotune.units import Unit, random_norm
from halfstep.ops.conv.conv_norm import FEWEST_ROWS, every_nth_pixel, has_kernels
from halfstep.ops.conv.fold import Normalized, normalize_for_fold
from halfstep.ops.reference import BatchNormAct
from halfstep.ops.runtime.compare import Results
from halfstep.ops.runtime.memory_layout import channels_last, rows_of
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.tiles import Tiling, spans_of_at_least

TILES_PER_PROGRAM = 4  # a check has few images, but must reach the later turns of the loops that a full batch takes
_GRADIENTS = ("norm weight gradient", "norm bias gradient", "weight gradient")
_OF_NORM_BEFORE = ("input gradient", *_GRADIENTS[:2])


@torch.enable_grad()
def three_ways(unit: Unit, tiling: Tiling, inputs: Sequence[Tensor], grad: Tensor) -> Iterator[Results]:
    """Every output and gradient of the unit, computed three ways: fused, by stock PyTorch, and in fp64.

    `inputs` are the unit's input and, for conv3 and a junction, the residual and any `drop_path`. Where an op runs
    several layers, each is checked on what the op itself gave it.
    """
    if rows_of(grad) < FEWEST_ROWS and unit.shape.kind not in ("first", "stem"):
        return  # its block runs unfused
    own, kind = unit.copy(), unit.shape.kind
    if kind == "first":  # its weight's gradient is a 16-bit sum over all pixels, which must not overflow
        grad = (F.normalize(grad.float().flatten(), dim=0).view(grad.shape) * grad.shape[1] ** 0.5).to(grad.dtype)
    leaves = [each.detach().requires_grad_() for each in inputs[:2]]
    relu_mask = own.relu_mask_of(inputs[0])
    x = every_nth_pixel(leaves[0], unit.shape.stride) if kind == "shortcut" else leaves[0]

    def run(x: Tensor | Normalized) -> Sequence[Tensor]:
        with autocast(grad.device, grad.dtype), spans_of_at_least(TILES_PER_PROGRAM):
            return own.fused(tiling, [x, *leaves[1:], *inputs[2:]], relu_mask, fork=True)

    fused = {}
    if kind != "junction":  # which only trains
        with torch.no_grad():
            own.norm.eval()
            fused["evaluation output"] = run(x)[0]
        own.norm.train()
    before = _norm_before(x) if kind in ("conv3", "junction") and has_kernels(x) else None
    outputs = run(before._replace(values=x) if before else x)
    grads = _gradients_for(outputs, grad)
    with spans_of_at_least(TILES_PER_PROGRAM):
        torch.autograd.backward(outputs, grads)
    leaf_grads = [leaf.grad for leaf in leaves]

    if unit.previous and own.previous:
        # The shortcut is a view of the whole tensor between the two layers, whose gradient is the residual's.
        between, grad_between = outputs[1].detach().as_strided(inputs[1].shape, _packed(inputs[1])), leaves[1].grad
        assert grad_between is not None
        results = _compared(unit.previous, inputs, [grad_between], _results(own.previous, between, leaf_grads[:1]))
        yield from (replace(each, quantity=f"{each.quantity} of conv3") for each in results)
        unit = Unit(replace(unit.shape, kind="conv1", takes_relu_mask=True), unit.conv, unit.norm)
        inputs, leaf_grads = [between], [grad_between]
    yield from _compared(unit, inputs, grads, fused | _results(own, outputs[0], leaf_grads))
    if before and leaves[0].grad is not None:
        yield from _compared_norm(before, leaves[0].grad)


def _packed(like: Tensor) -> tuple[int, ...]:
    return torch.empty_like(like, device="meta", memory_format=torch.channels_last).stride()


def _norm_before(x: Tensor) -> Normalized:
    """A norm whose backward a folded convolution is to run. Any input serves, since only the gradient connects them."""
    source = (torch.randn_like(x) + 0.5).requires_grad_()
    return normalize_for_fold(random_norm(x.shape[1]).to(x.device), source)


def _compared_norm(fused: Normalized, grad: Tensor) -> Iterator[Results]:
    def gradients(dtype: torch.dtype) -> Sequence[Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        source = fused.source.detach().to(dtype).requires_grad_()
        weight, bias = (each.detach().to(wide).requires_grad_() for each in (fused.norm.weight, fused.norm.bias))
        y = F.batch_norm(source, None, None, weight, bias, training=True, eps=fused.norm.eps)
        return torch.autograd.grad(y, [source, weight, bias], grad.where(fused.values > 0, 0).to(dtype))

    ours = [each.grad for each in (fused.source, fused.norm.weight, fused.norm.bias)]
    for name, *values in zip(_OF_NORM_BEFORE, ours, gradients(grad.dtype), gradients(torch.float64), strict=True):
        yield Results(f"{name} of the norm before", *values, precision=grad.dtype)  # type: ignore[arg-type, misc]


def _compared(
    unit: Unit, inputs: Sequence[Tensor], grads: Sequence[Tensor], fused: dict[str, Tensor]
) -> Iterator[Results]:
    dtype = inputs[0].dtype
    stock, exact = (_reference(unit, inputs, grads, fused["output"], each) for each in (dtype, torch.float64))
    is_folded = unit.shape.kind in ("conv3", "shortcut")
    for quantity, value in fused.items():
        own_count = _count_of(exact[quantity].square())
        roundings = own_count.minimum(exact.get(f"{quantity}'s roundings", own_count)).item()
        yield Results(
            quantity, value, stock[quantity], exact[quantity], exact.get(f"{quantity}'s terms"),
            precision=dtype, on_tensor_cores=is_folded, roundings=roundings,
        )  # fmt: skip


def _count_of(shares: Tensor) -> Tensor:
    """The effective sample size of these weights. Where a few are large, only a few errors count."""
    return (shares.sum().square() / shares.square().sum()).nan_to_num(1)


@torch.no_grad()
def _gradients_for(outputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """Adds to `grad` a part proportional to the output, or BatchNorm's variance term would be too small to check."""
    y, size = outputs[0].float(), grad.float().square().mean().sqrt()
    first = grad + 0.25 * size * y / y.square().mean().sqrt().clamp(min=1e-30)
    others = (0.25 * size * torch.randn_like(each, dtype=torch.float32) for each in outputs[1:])
    return [each.to(grad.dtype) for each in (first, *others)]


def _results(unit: Unit, output: Tensor, input_grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """After a training pass and its backward."""
    names = [*("input gradient", "residual gradient")[: len(input_grads)], *_GRADIENTS]
    grads = [*input_grads, *(weight.grad for weight in unit.weights)]
    return {
        "output": output.detach(),
        "running mean": unit.norm.get_buffer("running_mean"),
        "running variance": unit.norm.get_buffer("running_var"),
        **{name: cast(Tensor, grad) for name, grad in zip(names, grads, strict=False)},
    }


def _reference(
    unit: Unit, inputs: Sequence[Tensor], grads: Sequence[Tensor], fused_output: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The unfused results. ReLU masks and max-pool indices depend on rounding, so backward uses the fused op's."""
    shape, twin, half = unit.shape, unit.copy(BatchNormAct), inputs[0].dtype
    twin.conv.weight.data = twin.conv.weight.data.to(half).to(torch.promote_types(dtype, torch.float32))
    twin.norm.to(twin.conv.weight.dtype).relu = False
    leaves = [each.detach().to(dtype).requires_grad_() for each in inputs[:2]]
    x = leaves[0].where(inputs[0] > 0, 0) if shape.takes_relu_mask else leaves[0]

    def run() -> tuple[Tensor, Tensor]:
        with autocast(x.device, torch.float32 if dtype == torch.float64 else dtype):
            z = x if shape.kind == "stem" else twin.conv(x)
            return z, twin.norm(z, *leaves[1:], *inputs[2:])

    def finish(y: Tensor) -> Tensor:
        y = y.relu() if unit.norm.relu else y
        return F.max_pool2d(y, 3, 2, 1) if shape.kind == "stem" else y

    with torch.no_grad():
        twin.norm.eval()
        evaluated = finish(run()[1])
    twin.norm.train()
    z, y = run()
    routed = y
    y.register_hook(channels_last)
    if shape.kind == "stem":
        with torch.no_grad():
            _, winners = F.max_pool2d(unit.copy().norm(inputs[0]), 3, 2, 1, return_indices=True)
        routed = y.flatten(2).gather(2, winners.flatten(2)).view(winners.shape)
    routed = routed.where(~(fused_output <= 0), 0) if unit.norm.relu else routed
    outputs = [routed, every_nth_pixel(x, shape.stride) if shape.kind == "conv1" else routed][: len(grads)]
    grads = [grad.to(dtype) for grad in grads]
    terms = {}
    if dtype == torch.float64:
        (grad_y,) = torch.autograd.grad(outputs, y, grads, retain_graph=True)
        for drop_path in inputs[2:]:
            grad_y = grad_y * drop_path[:, None, None, None]
        terms = _conditioning(twin, leaves[0], z, grad_y)
    torch.autograd.backward(outputs, grads)
    results = _results(twin, finish(y.detach()), [leaf.grad for leaf in leaves])
    return results | {"evaluation output": evaluated} | terms


def _conditioning(unit: Unit, x: Tensor, z: Tensor, grad_y: Tensor) -> dict[str, Tensor]:
    """The scales and rounding-error counts against which the input and weight gradients are measured."""
    with torch.no_grad():
        grad_z = grad_y * (unit.norm.weight * (z.var((0, 2, 3), correction=0) + unit.norm.eps).rsqrt())[:, None, None]
    # The gradients before BatchNorm subtracts its mean and variance terms, which nearly cancel them over few pixels.
    parts = torch.autograd.grad(z, [x, *unit.weights[2:]], grad_z, retain_graph=True)
    names = ("input gradient's terms", "weight gradient's terms")
    found = {name: part.square().mean().sqrt() for name, part in zip(names, parts, strict=False)}
    found["weight gradient's roundings"] = _count_of(grad_z.square())
    if unit.shape.kind in ("conv3", "shortcut"):
        # Folded weights are rounded once for all pixels. This is each weight's contribution to the input gradient.
        shares = torch.einsum("bohw,bihw->oi", grad_z, every_nth_pixel(parts[0], unit.shape.stride))
        found["input gradient's roundings"] = _count_of(shares * unit.conv.weight.detach().flatten(1))
    return found

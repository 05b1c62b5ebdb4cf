"""The checks of the norm layers, the max pool and the input."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.train_step.normalizer import resized_by_stock
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops import reference
from halfstep.ops.reference import BatchNormAct, MaxPool
from halfstep.ops.runtime.compare import Record, Results
from halfstep.ops.runtime.memory_layout import channels_last

_PIXELS = (0, 2, 3)
_PIECE = 2**21  # elements of a layer to hold in fp64 at once, as long as that makes at most 8 pieces


def tap_input(train_step: TrainStep, batch: Batch, record: Record) -> None:
    mean, std, size = train_step.normalize.mean, train_step.normalize.std, batch.pixels.shape[1]
    # Apply mixup and cutmix together. A random draw could leave the images nearly unchanged.
    mix = mean.new_tensor([0.3, size // 4, size // 8, size // 2, size - 3]) if train_step.mixer else None
    fused = train_step.normalize(batch.pixels, mix)
    stock = reference.normalize_images(resized_by_stock(batch.pixels), mean, std, mix).to(fused.dtype)
    exact = reference.normalize_images(resized_by_stock(batch.pixels, torch.float64), mean.double(), std.double(), mix)
    padding = (0, 0, 0, 0, 0, fused.shape[1] - 3)
    record(Results("output", fused, F.pad(stock, padding), F.pad(exact, padding)))


def tap_norm(train_step: TrainStep, _batch: Batch, record: Record, *, is_frozen: bool = False) -> None:
    """With `is_frozen`, the layers are checked as they train on their running statistics."""
    for name, layer in train_step.model.named_modules():
        if isinstance(layer, BatchNormAct):
            tap_layer(layer, partial(_check_norm, name, copy.deepcopy(layer).train(not is_frozen), record))
        elif isinstance(layer, MaxPool):
            tap_layer(layer, partial(_check_pool, name, copy.deepcopy(layer), record))


def tap_layer(layer: BatchNormAct | MaxPool, check: Callable[[list[Tensor], list[Tensor]], None]) -> None:
    """In the backward pass, gives `check` the layer's inputs and the gradient of each output that was used.

    A norm's inputs are `x`, then any residual, then any `keep`.
    """
    compute = layer.compute

    def tapped(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (output.view_as(output) for output in compute(*arguments))  # so each gets its own gradient
        inputs = [each.detach() for each in arguments if each is not None]
        inputs[2:] = map(_audited_keep, inputs[2:])

        def on_gradients(grads: Sequence[Tensor | None]) -> None:
            hook.remove()  # it and the graph form a cycle that gc cannot see, which would leak the weights
            check(inputs, [grad for grad in grads if grad is not None])
            inputs.clear()  # the hook outlives this layer's backward pass, and should not keep its activations

        hook = torch.autograd.graph.register_multi_grad_hook((first, second), on_gradients)
        return first, second

    layer.compute = tapped  # type: ignore[method-assign, assignment]


def _audited_keep(keep: Tensor) -> Tensor:
    """Drops every third image. The step's own factors may all be nearly 1, which would hide a fault."""
    return (torch.arange(len(keep), device=keep.device) % 3 != 1) * 1.25


def _pieces(x: Tensor) -> list[slice]:
    """Slices of channels, each small enough to hold in fp64."""
    channels = x.shape[1]
    width = -(-channels // min(8, -(-x.numel() // _PIECE)))
    return [slice(start, start + width) for start in range(0, channels, width)]


def _where(name: str, piece: slice, x: Tensor) -> str:
    return name if piece == slice(0, x.shape[1]) else f"{name}, channels from {piece.start}"


@torch.enable_grad()
def _check_pool(name: str, layer: MaxPool, record: Record, inputs: list[Tensor], given: list[Tensor]) -> None:
    def both_ways(pool: MaxPool, x: Tensor, *grads: Tensor) -> list[Tensor]:
        outputs = pool(x := x.detach().requires_grad_(), fork=True)
        return [outputs[0].detach(), *torch.autograd.grad(outputs[: len(grads)], x, grads)]

    (x,), fused = inputs, both_ways(layer, *inputs, *given)
    for piece in _pieces(x):
        stock, exact = (
            both_ways(MaxPool(), *(each[:, piece].to(dtype) for each in (x, *given)))
            for dtype in (x.dtype, torch.float64)
        )
        for quantity, value, *twins in zip(("pooled output", "pooled gradient"), fused, stock, exact, strict=True):
            record(Results(quantity, value[:, piece], twins[0], twins[1], where=_where(name, piece, x)))


def _check_norm(name: str, layer: BatchNormAct, record: Record, inputs: list[Tensor], given: list[Tensor]) -> None:
    fused = _both_ways(copy.deepcopy(layer), inputs, given)
    for piece in _pieces(inputs[0]):
        own_inputs = [each[:, piece] for each in inputs[:2]] + inputs[2:]
        # The sign of a value near 1e-8 depends on rounding, so all gradients use the fused op's ReLU mask.
        exact_gated = torch.stack([grad[:, piece].double() for grad in given]).sum(0)
        if layer.relu:
            exact_gated.masked_fill_(fused["output"][:, piece] <= 0, 0)
        stock_gated = exact_gated.to(given[0].dtype)
        # The other gradients are sums over the rounded, masked gradient, which is checked separately.
        gated = fused["residual gradient"][:, piece] if len(inputs) > 1 else stock_gated
        stock, exact = (_reference(layer, piece, own_inputs, gated, dtype) for dtype in (gated.dtype, torch.float64))
        stock["residual gradient"], exact["residual gradient"] = stock_gated, exact_gated
        of_branch = gated * inputs[2][:, None, None, None] if inputs[2:] else gated
        scales = _scales(layer, piece, own_inputs[0], of_branch, exact)
        where = _where(name, piece, inputs[0])
        for quantity, value in fused.items():
            value = value[:, piece] if value.ndim == 4 else value[piece]
            record(Results(quantity, value, stock[quantity], exact[quantity], scales.get(quantity), where))


@torch.enable_grad()
def _both_ways(layer: BatchNormAct, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    leaves, keep = [each.detach().requires_grad_() for each in inputs[:2]], inputs[2:]
    residual = leaves[1] if leaves[1:] else None
    mode = layer.training
    with torch.no_grad():
        results = {"evaluation output": layer.eval()(*leaves, *keep)}
    outputs = layer.train(mode).compute(leaves[0], residual, keep[0] if keep else None)
    gradients = torch.autograd.grad(outputs[: len(grads)], [layer.weight, layer.bias, *leaves], grads)
    names = ("weight gradient", "bias gradient", "input gradient", "residual gradient")
    return results | {
        "output": outputs[0].detach(),
        "running mean": layer.get_buffer("running_mean"),
        "running variance": layer.get_buffer("running_var"),
        **dict(zip(names, gradients, strict=False)),
    }


def _reference(
    layer: BatchNormAct, piece: slice, inputs: Sequence[Tensor], gated: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    twin = BatchNormAct(gated.shape[1], relu=False).to(gated.device, torch.promote_types(dtype, torch.float32))
    twin.load_state_dict({key: value[piece] if value.ndim else value for key, value in layer.state_dict().items()})
    *images, gated = (channels_last(each.to(dtype)) for each in (*inputs[:2], gated))
    results = _both_ways(twin.train(layer.training), [*images, *inputs[2:]], [gated])
    return results | {name: results[name].relu_() for name in ("output", "evaluation output") if layer.relu}


@torch.no_grad()
def _scales(layer: BatchNormAct, piece: slice, x: Tensor, gated: Tensor, exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """Per-channel error scales for the results that are prone to cancellation: the magnitude of their terms."""
    variance = x.double().var(_PIXELS, correction=0)
    length = gated.double().square().sum(_PIXELS).sqrt()
    typical = length / (x.numel() / x.shape[1]) ** 0.5
    spread: Tensor | float = 1.0  # of the normalised values
    if not layer.training:
        variance = exact["running variance"]
        centred = x.double() - exact["running mean"][:, None, None]
        spread = (centred.square().mean(_PIXELS) / (variance + layer.eps)).sqrt()
    return {
        "running mean": exact["running mean"].abs() + (layer.momentum or 0) * variance.sqrt(),
        "running variance": exact["running variance"],
        "weight gradient": exact["weight gradient"].abs() + length * spread,
        "bias gradient": exact["bias gradient"].abs() + length,
        "input gradient": (typical * layer.weight[piece].abs() * (variance + layer.eps).rsqrt())[:, None, None],
    }

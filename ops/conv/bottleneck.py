"""The stem and the bottleneck on fused ops, and the conditions for using those."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from halfstep.ops.batch_norm import has_usual_settings, is_synced
from halfstep.ops.conv import conv_norm
from halfstep.ops.conv.conv_norm import FEWEST_ROWS, BlockOutput, ConvNorm, every_nth_pixel
from halfstep.ops.max_pool import norm_and_pool
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import Tiles

# A block's input, once for its branch and once for its shortcut. The layer that made it adds their gradients.
Fork = tuple[Tensor, Tensor]
# A block's convolutions, each with its norm: conv1, conv2, conv3 and any downsample.0.
Pairs = Mapping[str, tuple[Any, Any]]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_hooked(module: nn.Module) -> bool:
    """Whether the module has hooks, which need it to be called with ordinary tensors."""
    return any(getattr(module, hooks) or getattr(every_module, f"_global{hooks}") for hooks in _HOOKS)


def can_skip(x: Tensor, stride: int, *layers: nn.Module) -> bool:
    """Whether a fused op may use these layers' parameters instead of calling the layers."""
    if x.ndim != 4 or x.numel() == 0 or any(is_hooked(layer) for layer in layers):
        return False
    norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
    if not all(has_usual_settings(norm) for norm in norms):
        return False
    if any(norm.weight.dtype != torch.promote_types(x.dtype, torch.float32) for norm in norms):
        return False
    if all(norm.training for norm in norms):
        # Synced ranks must all take the same path, whatever their batch sizes.
        return any(is_synced(norm) for norm in norms) or rows_of(every_nth_pixel(x, stride)) >= FEWEST_ROWS
    needs_grad = x.requires_grad or any(weight.requires_grad for layer in layers for weight in layer.parameters())
    return not any(norm.training for norm in norms) and not (needs_grad and torch.is_grad_enabled())


def as_fork(x: Fork | BlockOutput) -> Fork:
    return x.fork() if isinstance(x, BlockOutput) else x


def stem(norm: Any, pool: Any, x: Tensor, fused: bool) -> Fork | BlockOutput:
    """BatchNorm, ReLU and max pool. The portable form is the layers themselves."""
    if not (can_skip(x, 1, norm, pool) and norm.relu):
        return pool(norm(x), fork=True)
    first, second = norm_and_pool(norm, x) if fused and conv_norm.has_kernels(x) else pool(norm(x), fork=True)
    return BlockOutput(first, second=second)


def pairs_of(block: Any) -> Pairs:
    pairs = {"conv1": (block.conv1, block.bn1), "conv2": (block.conv2, block.bn2), "conv3": (block.conv3, block.bn3)}
    if isinstance(block.downsample, nn.Sequential):
        pairs["downsample.0"] = (block.downsample[0], block.downsample[1])
    return pairs


def shortcut_stride(pairs: Pairs) -> int:
    return pairs["downsample.0"][0].stride[0] if "downsample.0" in pairs else 1


def bottleneck(block: Any, x: Fork | BlockOutput, tiles: Mapping[str, Tiles]) -> Fork | BlockOutput:
    """The output of one of our own blocks, fused as far as its hooks and its norms' settings allow."""
    pairs = pairs_of(block)
    layers = [layer for pair in pairs.values() for layer in pair]
    has_usual_relus = all(getattr(norm, "relu", False) == (name != "downsample.0") for name, (_, norm) in pairs.items())
    if not (has_usual_relus and can_skip(x[0], block.conv2.stride[0], block.downsample, *layers)):
        return block.by_layers(as_fork(x))
    return fused_bottleneck(pairs, x, tiles, block.drop_path, _call_norm, block.downsample)


def _call_norm(norm: nn.Module, *inputs: Tensor | None) -> Fork:
    return norm(*inputs, fork=True)


def fused_bottleneck(
    pairs: Pairs,
    x: Fork | BlockOutput,
    tiles: Mapping[str, Tiles],
    drop_path: Tensor | None,
    norm_act: Callable[..., Fork],
    downsample: Callable[[Tensor], Tensor],
    pool: Callable[[Tensor], Tensor] | None = None,
) -> BlockOutput:
    """A bottleneck, with some of its convolutions as fused ops and the rest as layers.

    Args:
        pairs: The block's layers.
        x: Its input, (N, C, H, W).
        tiles: For each convolution that runs fused. conv1, conv3 and the shortcut's are named together or not at all.
        drop_path: Float (N,), the branch's factor for each image, or None.
        norm_act: Runs a norm and its ReLU, given the norm, its input, and any residual and `drop_path`.
        downsample: Runs the shortcut's convolution and norm.
        pool: Runs before those, as in ResNet-D.

    Returns:
        The block's output.
    """
    (conv1, bn1), (conv2, bn2), (conv3, bn3) = pairs["conv1"], pairs["conv2"], pairs["conv3"]
    fused, stride = _prepare(pairs, tiles, x[0]), shortcut_stride(pairs)

    if "conv1" in fused and isinstance(x, BlockOutput):
        branch, shortcut = conv_norm.pointwise(fused["conv1"], x, stride)
    else:
        branch, shortcut = as_fork(x)
        branch = norm_act(bn1, conv1(branch))[0]
        shortcut = every_nth_pixel(shortcut, stride) if "conv3" in fused else shortcut

    if "conv2" not in fused:
        branch = norm_act(bn2, conv2(branch))[0]
    elif "conv2" in tiles:
        branch = conv_norm.grouped(fused["conv2"], branch)
    else:
        branch = norm_act(bn2, conv_norm.stock_convolution(fused["conv2"], branch))[0]

    shortcut = shortcut if pool is None else pool(shortcut)
    if "conv3" not in fused:
        first, second = norm_act(bn3, conv3(branch), downsample(shortcut), drop_path)
        return BlockOutput(first, second=second)
    if "downsample.0" in fused:
        shortcut = conv_norm.folded(fused["downsample.0"], shortcut, relu=False).values
    return conv_norm.folded(fused["conv3"], branch, shortcut, drop_path, relu=True)


def _prepare(pairs: Pairs, tiles: Mapping[str, Tiles], x: Tensor) -> dict[str, ConvNorm]:
    if conv_norm.has_kernels(x):
        names = [name for name in pairs if name in tiles or "conv3" in tiles]  # an unfused conv2 joins the weight cast
    else:
        names = [name for name in tiles if name in ("conv3", "downsample.0")]  # only these have a portable form
    layers = conv_norm.conv_norms([(*pairs[name], tiles.get(name)) for name in names], x.dtype) if names else []
    return dict(zip(names, layers, strict=True))

"""The bottleneck on fused ops, and the conditions for using those."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from halfstep.ops.batch_norm import has_usual_settings, is_synced
from halfstep.ops.conv import conv_norm
from halfstep.ops.conv.conv_norm import FEWEST_ROWS, BlockOutput, ConvNorm, every_nth_pixel
from halfstep.ops.conv.fold import Normalized, OpenBlock, folded, junction, normalize_for_fold
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import WIDEST_JUNCTION, Tiling

# A block's input, once for its branch and once for its shortcut. The layer that made it adds their gradients.
Fork = tuple[Tensor, Tensor]
# What one block hands to the next. The first element of each has the shape and the type of that input.
BlockInput = Fork | BlockOutput | OpenBlock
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


def closed(x: BlockInput) -> Fork | BlockOutput:
    return x.close() if isinstance(x, OpenBlock) else x


def as_fork(x: BlockInput) -> Fork:
    x = closed(x)
    return x.fork() if isinstance(x, BlockOutput) else x


def pairs_of(block: Any) -> Pairs:
    pairs = {"conv1": (block.conv1, block.bn1), "conv2": (block.conv2, block.bn2), "conv3": (block.conv3, block.bn3)}
    if isinstance(block.downsample, nn.Sequential):
        pairs["downsample.0"] = (block.downsample[0], block.downsample[1])
    return pairs


def shortcut_stride(pairs: Pairs) -> int:
    return pairs["downsample.0"][0].stride[0] if "downsample.0" in pairs else 1


def cast_together(blocks: Iterable[Any], x: Tensor) -> dict[nn.Conv2d, Tensor]:
    """What each of our own blocks would cast in a launch of its own, for inputs of the type of `x`."""
    convs = [pairs_of(block)[name][0] for block in blocks for name in _cast_in(pairs_of(block), block.tiles, x)]
    return dict(zip(convs, conv_norm.rounded_weights(convs, x.dtype), strict=True))


def bottleneck(block: Any, x: BlockInput, rounded: Mapping[nn.Conv2d, Tensor] | None = None) -> BlockInput:
    """The output of one of our own blocks, fused as far as its hooks and its norms' settings allow."""
    pairs = pairs_of(block)
    layers = [layer for pair in pairs.values() for layer in pair]
    has_usual_relus = all(getattr(norm, "relu", False) == (name != "downsample.0") for name, (_, norm) in pairs.items())
    x = x if block.bn1.training else closed(x)
    if not (has_usual_relus and can_skip(x[0], block.conv2.stride[0], block.downsample, *layers)):
        return block.by_layers(as_fork(x))
    return fused_bottleneck(pairs, x, block.tiles, block.drop_path, _call_norm, block.downsample, rounded=rounded)


def _call_norm(norm: nn.Module, *inputs: Tensor | None) -> Fork:
    return norm(*inputs, fork=True)


def fused_bottleneck(
    pairs: Pairs,
    x: BlockInput,
    tiles: Mapping[str, Tiling],
    drop_path: Tensor | None,
    norm_act: Callable[..., Fork],
    downsample: Callable[[Tensor], Tensor],
    pool: Callable[[Tensor], Tensor] | None = None,
    rounded: Mapping[nn.Conv2d, Tensor] | None = None,
) -> BlockOutput | OpenBlock:
    """A bottleneck, with some of its convolutions as fused ops and the rest as layers.

    Args:
        pairs: The block's layers.
        x: Its input, (N, C, H, W).
        tiles: For each convolution that runs fused. conv1 and conv3 are named together, and the shortcut's only with
            them. `junction` runs conv1 with the conv3 of the block before.
        drop_path: Float (N,), the branch's factor for each image, or None.
        norm_act: Runs a norm and its ReLU, given the norm, its input, and any residual and `drop_path`.
        downsample: Runs the shortcut's convolution and norm.
        pool: Runs before those, as in ResNet-D.
        rounded: From `cast_together`. Without it, the block casts its own weights.

    Returns:
        The block's output.
    """
    (conv1, bn1), (conv2, bn2), (conv3, bn3) = pairs["conv1"], pairs["conv2"], pairs["conv3"]
    fused = _prepare(pairs, tiles, x[0], rounded)
    stride = shortcut_stride(pairs) if "downsample.0" in tiles else 1  # a layer skips pixels by itself
    trains_folded = "conv1" in fused and bn1.training

    if trains_folded and "junction" in tiles and isinstance(x, OpenBlock):
        branch, shortcut = junction(x, fused["conv1"], stride, tiles["junction"])
    elif "conv1" in fused and isinstance(x := closed(x), BlockOutput):
        branch, shortcut = conv_norm.pointwise(fused["conv1"], x, stride)
    else:
        branch, shortcut = as_fork(x)
        branch, shortcut = norm_act(bn1, conv1(branch))[0], every_nth_pixel(shortcut, stride)

    middle: Tensor | Normalized
    if "conv2" in fused and "conv2" in tiles:
        if trains_folded:
            middle = normalize_for_fold(bn2, *conv_norm.grouped_convolution(fused["conv2"], branch))
        else:
            middle = conv_norm.grouped(fused["conv2"], branch)
    else:
        branch = conv_norm.stock_convolution(fused["conv2"], branch) if "conv2" in fused else conv2(branch)
        middle = normalize_for_fold(bn2, branch) if trains_folded else norm_act(bn2, branch)[0]

    shortcut = shortcut if pool is None else pool(shortcut)
    if "conv3" not in fused:
        first, second = norm_act(bn3, conv3(middle), downsample(shortcut), drop_path)
        return BlockOutput(first, second=second)
    if "downsample.0" in tiles:
        shortcut = folded(fused["downsample.0"], shortcut, relu=False).values
    else:
        shortcut = downsample(shortcut)
    output = OpenBlock(shortcut, fused["conv3"], middle, drop_path)
    return output if trains_folded and conv3.weight.shape[1] <= WIDEST_JUNCTION else output.close()


def _cast_in(pairs: Pairs, tiles: Mapping[str, Tiling], x: Tensor) -> list[str]:
    """The convolutions whose weights the block casts itself."""
    if not conv_norm.has_kernels(x):
        return [name for name in ("conv3", "downsample.0") if name in tiles]  # only these have a portable form
    return [name for name in pairs if name in tiles or (name == "conv2" and "conv3" in tiles)]


def _prepare(
    pairs: Pairs, tiles: Mapping[str, Tiling], x: Tensor, rounded: Mapping[nn.Conv2d, Tensor] | None
) -> dict[str, ConvNorm]:
    names = _cast_in(pairs, tiles, x)
    convs = [pairs[name][0] for name in names]
    weights = conv_norm.rounded_weights(convs, x.dtype) if rounded is None else [rounded[conv] for conv in convs]
    return {
        name: ConvNorm.of(*pairs[name], weight, tiles.get(name)) for name, weight in zip(names, weights, strict=True)
    }

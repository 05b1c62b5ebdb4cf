"""Recognises torchvision's and timm's ResNet modules, without importing either.

A module is read again at every call, since its layers may be replaced, frozen or hooked after `fuse`.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from halfstep.ops.batch_norm import has_usual_settings
from halfstep.ops.conv.bottleneck import Pairs, is_hooked
from halfstep.ops.plain_norm import FusedBatchNorm2d

_TORCHVISION, _TIMM = "torchvision.models.resnet", "timm.models.resnet"
_NORMS, _RELU, _NOTHING = (nn.BatchNorm2d, FusedBatchNorm2d), (nn.ReLU,), (nn.Identity,)
# The types that each of a block's children may have. A subclass could compute anything.
_CHILDREN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("conv1", "conv2", "conv3"), (nn.Conv2d,)),
    **dict.fromkeys(("bn1", "bn2", "bn3"), _NORMS),
    **dict.fromkeys(("relu", "act1", "act2", "act3"), _RELU),
    **dict.fromkeys(("drop_block", "aa", "se"), _NOTHING),
    "downsample": (nn.Sequential, nn.Identity),
}


class Block(NamedTuple):
    pairs: Pairs  # without conv3 in a basic block
    pool: Any  # before the shortcut's convolution, or None
    drop_path: Any


def kind_of(cls: type) -> str | None:
    """`block`, `torchvision` or `timm` if the class runs the library's own code, as a subclass may."""
    origin = _origin(cls, "forward")
    if origin in [f"{library}.{block}" for library in (_TORCHVISION, _TIMM) for block in ("BasicBlock", "Bottleneck")]:
        return "block"
    if origin == _origin(cls, "_forward_impl") == f"{_TORCHVISION}.ResNet":
        return "torchvision"
    return "timm" if origin == _origin(cls, "forward_features") == f"{_TIMM}.ResNet" else None


def _origin(cls: type, method: str) -> str:
    """The class in whose source the method stands. Unlike its name, this is not copied by a wrapper."""
    function: Any = getattr(cls, method, None)
    if not hasattr(function, "__code__"):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname.removesuffix(f'.{method}')}"


def must_be_called(module: nn.Module) -> bool:
    return is_hooked(module) or "forward" in module.__dict__ or module._compiled_call_impl is not None


def read_block(module: Any) -> Block | str:
    """The block's layers, or why it cannot be fused."""
    for name, child in module._modules.items():  # named_children leaves out a layer's second name
        if child is None:
            continue
        if name == "drop_path":
            is_timms = (type(child).__module__, type(child).__name__) == ("timm.layers.drop", "DropPath")
            if not is_timms and type(child) is not nn.Identity:
                return f"drop_path is {type(child).__name__}"
        elif fault := _fault(name, child, _CHILDREN.get(name, ())):
            return fault
    pairs = {"conv1": (module.conv1, module.bn1), "conv2": (module.conv2, module.bn2)}
    if hasattr(module, "conv3"):
        pairs["conv3"] = (module.conv3, module.bn3)
    pool = None
    if type(module.downsample) is nn.Sequential:
        layers = list(module.downsample)
        if len(layers) not in (2, 3):
            return f"downsample has {len(layers)} layers"
        conv, norm = pairs["downsample.0"] = layers[-2], layers[-1]
        if fault := _fault("downsample's convolution", conv, (nn.Conv2d,)) or _fault("downsample's norm", norm, _NORMS):
            return fault
        pool = layers[0] if len(layers) == 3 and type(layers[0]) is not nn.Identity else None
    drop_path = getattr(module, "drop_path", None)
    return Block(pairs, pool, None if type(drop_path) is nn.Identity else drop_path)


def stem_fault(norm: Any, relu: Any, pool: Any) -> str | None:
    """Why the layers after the first convolution cannot be fused."""
    fault = _fault("bn1", norm, _NORMS) or _fault("its ReLU", relu, _RELU) or _fault("maxpool", pool, (nn.MaxPool2d,))
    if fault:
        return fault
    window = [_pair(each) for each in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)]
    is_usual = window == [(3, 3), (2, 2), (1, 1), (1, 1)] and not (pool.ceil_mode or pool.return_indices)
    return None if is_usual else "maxpool has another window"


def has_hooked_layer(module: nn.Module) -> bool:
    return any(must_be_called(child) or has_hooked_layer(child) for child in module.children())


def can_fold(block: Block, x: Tensor | None = None) -> bool:
    """Whether it is a bottleneck of the usual geometry, and fits `x`. The kernels would not notice a mismatch."""
    if "conv3" not in block.pairs or not all(_is_usual(name, *pair) for name, pair in block.pairs.items()):
        return False
    conv1, conv2, conv3 = (block.pairs[name][0] for name in ("conv1", "conv2", "conv3"))
    inputs, outputs, stride = conv1.weight.shape[1], conv3.weight.shape[0], conv2.stride
    if x is not None and (x.shape[1], x.device) != (inputs, conv1.weight.device):
        return False
    if conv1.stride != (1, 1) or conv3.stride != (1, 1) or stride not in ((1, 1), (2, 2)):
        return False
    if (conv1.weight.shape[0], conv3.weight.shape[1]) != (conv2.weight.shape[1] * conv2.groups, conv2.weight.shape[0]):
        return False
    if "downsample.0" not in block.pairs:
        return (inputs, stride) == (outputs, (1, 1))
    shortcut = block.pairs["downsample.0"][0]
    if block.pool is not None and not _halves(block.pool, stride):
        return False
    return shortcut.weight.shape[:2] == (outputs, inputs) and shortcut.stride == ((1, 1) if block.pool else stride)


def _fault(name: str, layer: Any, types: tuple[type, ...]) -> str | None:
    if type(layer) not in types:
        return f"{name} is {type(layer).__name__}"
    if types is _NORMS and not has_usual_settings(layer):
        return f"{name} lacks a scale, a shift, running statistics or a momentum"
    if hasattr(layer, "weight") and type(layer.weight) is not nn.Parameter:  # pruned, sharded, or a replica's
        return f"the weight of {name} is not a plain Parameter"
    return None


def _is_usual(name: str, conv: Any, norm: Any) -> bool:
    """Whether the convolution has no bias, and keeps its input's size apart from its stride."""
    window = ((3, 3), conv.dilation) if name == "conv2" else ((1, 1), (0, 0))
    if (conv.weight.shape[2:], conv.padding) != window or (name != "conv2" and conv.groups != 1):
        return False
    return conv.bias is None and conv.padding_mode == "zeros" and norm.weight.shape == conv.weight.shape[:1]


def _halves(pool: Any, stride: tuple[int, int]) -> bool:
    """Whether it is ResNet-D's pool, whose output has the size of the branch's."""
    if type(pool) is not nn.AvgPool2d or not pool.ceil_mode or stride != (2, 2):
        return False
    return [_pair(each) for each in (pool.kernel_size, pool.stride, pool.padding)] == [(2, 2), (2, 2), (0, 0)]


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value)

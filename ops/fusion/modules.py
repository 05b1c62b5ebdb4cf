"""The fused forward passes. Each class is mixed into a module's own, whose forward runs if anything is unusual."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.conv.autotune.units import Shape, shapes_of, shrunk
from halfstep.ops.conv.bottleneck import BlockInput, as_fork, can_skip, closed, fused_bottleneck
from halfstep.ops.conv.conv_norm import FEWEST_ROWS, BlockOutput, has_kernels
from halfstep.ops.conv.fold import OpenBlock
from halfstep.ops.fusion import plans
from halfstep.ops.fusion.plans import Plan
from halfstep.ops.fusion.recognise import Block, can_fold, has_hooked_layer, must_be_called, read_block, stem_fault
from halfstep.ops.max_pool import FusedMaxPool, norm_and_pool
from halfstep.ops.plain_norm import for_stock_norms, is_plain_call, norm_act, with_static_shape
from halfstep.ops.runtime.backend import KERNEL_TYPES, uses_kernels
from halfstep.ops.runtime.memory_layout import channels_last
from halfstep.ops.tiles import Tiling

_POOL = FusedMaxPool()
_mixed: dict[type, type["Fused"]] = {}


class Fused(nn.Module):
    mixin: type["Fused"]
    unfused_class: type[nn.Module]
    fused_conv = "auto"
    fused_plans: tuple[Plan, ...] = ()

    def __reduce_ex__(self, _protocol: Any) -> Any:
        """Pickle cannot find a mixed class by name. Plans are left out, since they may not suit the next card."""
        state = {name: value for name, value in self.__getstate__().items() if name != "fused_plans"}
        return _blank, (self.mixin, self.unfused_class), state

    def __prepare_scriptable__(self) -> nn.Module:
        plain = copy.copy(self)
        plain._modules = dict(self._modules)  # torch.jit.script replaces the children in turn
        plain.unfuse()
        return plain

    def unfuse(self) -> None:
        for name in ("fused_conv", "fused_plans"):
            self.__dict__.pop(name, None)
        self.__class__ = self.unfused_class  # type: ignore[assignment]

    def _gains_on(self, x: Tensor) -> bool:
        """Without kernels the module's own forward is the fastest, and the portable form runs only on request."""
        return self.fused_conv == "fused" or uses_kernels("norm", x.device)

    def _tiles(self, shapes: dict[str, Shape], x: Tensor, training: bool, later: Sequence[Any]) -> dict[str, Tiling]:
        """Which of its units run fused. `later` holds the modules that follow, since blocks are chosen together."""
        if shapes and plans.needs_timing(self.fused_conv, x):
            setting = plans.setting_of(x, training, shapes)
            for plan in self.fused_plans:
                if plan.serves(setting, x):
                    return plan.tiles
            if plans.may_time_now(x):
                _plan([self, *later], x, training)
                return self.fused_plans[-1].tiles
        return plans.untimed(self.fused_conv, shapes, x)


def mixed(mixin: type[Fused], cls: type[nn.Module]) -> type[Fused]:
    if cls not in _mixed:
        members = {"mixin": mixin, "unfused_class": cls, "__module__": __name__}
        _mixed[cls] = type(f"Fused{cls.__name__}", (mixin, cls), members)
    return _mixed[cls]


def _blank(mixin: type[Fused], cls: type[nn.Module]) -> Fused:
    return object.__new__(mixed(mixin, cls))


class FusedBlock(Fused):
    def forward(self, x: Tensor) -> Tensor:
        block = self.layers_for(x)
        return super().forward(x) if block is None else _plain(self.run(block, BlockOutput(x), ()))

    def layers_for(self, x: Tensor) -> Block | None:
        """None if the block's own forward must run."""
        if not (is_plain_call(x) and self._gains_on(x) and _has_convolutions_type(x)) or has_hooked_layer(self):
            return None
        block = read_block(self)
        return None if isinstance(block, str) else block

    def run(self, block: Block, x: BlockInput, later: Sequence[Any]) -> BlockInput:
        pairs = block.pairs
        x = x if pairs["conv1"][1].training else closed(x)
        values = with_static_shape(x[0])
        drop_path = None
        if block.drop_path is not None and block.drop_path.training:  # the same draw as it would make for the branch
            drop_path = block.drop_path(values.new_ones(len(values), 1, 1, 1)).flatten()

        def downsample(shortcut: Tensor) -> Tensor:
            if "downsample.0" not in pairs:
                return shortcut
            conv, norm = pairs["downsample.0"]
            return norm_act(norm, conv(shortcut), relu=False)[0]

        (conv1, bn1), (conv2, bn2) = pairs["conv1"], pairs["conv2"]
        if "conv3" not in pairs:
            branch, shortcut = as_fork(x)
            branch = conv2(norm_act(bn1, conv1(branch))[0])
            shortcut = downsample(shortcut if block.pool is None else block.pool(shortcut))
            first, second = norm_act(bn2, branch, shortcut, drop_path)
            return BlockOutput(first, second=second)
        tiles, layers = {}, [layer for pair in pairs.values() for layer in pair]
        # A folded convolution ignores `drop_path` in evaluation, but frozen norms do not turn timm's drop path off.
        drops_in_evaluation = drop_path is not None and not bn1.training
        if can_fold(block, values) and can_skip(values, conv2.stride[0], *layers) and not drops_in_evaluation:
            previous = x.layer.weight.shape[1] if isinstance(x, OpenBlock) else 0
            tiles = self._tiles(shapes_of(pairs, 1, previous), values, bn1.training, later)
        return fused_bottleneck(pairs, x, tiles, drop_path, norm_act, downsample, block.pool)


class FusedStage(Fused):
    def forward(self: Any, input: Tensor) -> Tensor:
        return _run(list(self), BlockOutput(input)) if is_plain_call(input) else super().forward(input)


class FusedNetwork(Fused):
    def stem(self) -> list[Any]:
        raise NotImplementedError

    def _features(self: Any, images: Tensor) -> Tensor:
        x = self.conv1(for_stock_norms(channels_last(with_static_shape(images))))  # a deep stem has norms of its own
        norm, relu, pool = self.stem()
        later: list[nn.Module] = []
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            later += list(stage) if _can_inline(stage, FusedStage) else [stage]
        if stem_fault(norm, relu, pool) or any(must_be_called(layer) for layer in (norm, relu, pool)):
            return _run(later, BlockOutput(pool(relu(norm(x)))))
        can_fuse = has_kernels(x) and can_skip(x, 1, norm) and norm.weight.shape == x.shape[1:2]
        if can_fuse and self._tiles(_stem_shapes(x, 1), x, norm.training, later):
            first, second = norm_and_pool(norm, x)
        else:
            first, second = _POOL.compute(norm_act(norm, x)[0])
        return _run(later, BlockOutput(first, second=second))


class FusedTorchvision(FusedNetwork):
    def stem(self) -> list[Any]:
        return [self.bn1, self.relu, self.maxpool]

    def _forward_impl(self: Any, x: Tensor) -> Tensor:
        if not (is_plain_call(x) and self._gains_on(x)):
            return super()._forward_impl(x)  # type: ignore[misc]
        return self.fc(self.avgpool(self._features(x)).flatten(1))


class FusedTimm(FusedNetwork):
    def stem(self) -> list[Any]:
        return [self.bn1, self.act1, self.maxpool]

    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing or not (is_plain_call(x) and self._gains_on(x)):
            return super().forward_features(x)  # type: ignore[misc]
        return self._features(x)


def _can_inline(module: nn.Module, mixin: type[Fused]) -> bool:
    """Whether its parent may run its insides directly, since nothing else waits for its input or its output."""
    return isinstance(module, mixin) and not must_be_called(module)


def _run(modules: list[Any], x: BlockInput) -> Tensor:
    """Fused blocks pass their outputs on directly. Anything else is called as usual, on a plain tensor."""
    for place, module in enumerate(modules):
        block = module.layers_for(x[0]) if _can_inline(module, FusedBlock) else None
        x = BlockOutput(module(_plain(x))) if block is None else module.run(block, x, modules[place + 1 :])
    return _plain(x)


def _plain(x: BlockInput) -> Tensor:
    values = as_fork(x)[0]  # or whatever a module of the user's returned
    return for_stock_norms(values) if isinstance(values, Tensor) else values


def _has_convolutions_type(x: Tensor) -> bool:
    """Whether autocast would leave `x` as it is."""
    if x.is_meta or x.dtype not in KERNEL_TYPES or not torch.is_autocast_enabled(x.device.type):
        return x.is_floating_point()
    return x.dtype == torch.get_autocast_dtype(x.device.type)


def _stem_shapes(x: Tensor, size: int) -> dict[str, Shape]:
    return {"bn1": Shape("stem", x.shape[1], x.shape[1], size)}


def _plan(modules: list[Any], x: Tensor, training: bool) -> None:
    """Gives the first module a plan for `x`, and the blocks after it theirs, as far as their inputs can be foreseen."""
    height, width = x.shape[2:]
    steps: list[tuple[Fused, int, dict[str, Shape]]] = []
    previous = 0
    for module in modules:
        size = round(math.sqrt(height * width))  # units are timed on squares
        if not steps and isinstance(module, FusedNetwork):
            shapes, stride = _stem_shapes(x, size), 2
        else:
            block = module.layers_for(x) if not steps or _can_inline(module, FusedBlock) else None
            if block is None or not can_fold(block) or block.pairs["conv1"][1].training != training:
                break
            shapes, stride = shapes_of(block.pairs, size, previous), block.pairs["conv2"][0].stride[0]
        steps.append((module, height * width, shapes))
        height, width = shrunk(height, stride), shrunk(width, stride)
        previous = shapes["conv3"].inputs if "conv3" in shapes else 0
    wanted = {
        f"{place}.{name}": shape
        for place, (_, _, shapes) in enumerate(steps)
        if all(len(x) * shape.size**2 >= FEWEST_ROWS for shape in shapes.values())  # or it cannot be checked
        for name, shape in shapes.items()
    }
    tiles = plans.timed(modules[0].fused_conv, wanted, x, training)
    for place, (module, area, shapes) in enumerate(steps):
        own = {name: tiles[f"{place}.{name}"] for name in shapes if f"{place}.{name}" in tiles}
        module.fused_plans += (Plan(plans.setting_of(x, training, shapes), len(x), area, own),)

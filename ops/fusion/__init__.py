"""Runs a torchvision or timm ResNet on the fused ops, and leaves its layers as they are. See docs/reference/ops.md."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from halfstep.ops.conv.autotune.units import shapes_of
from halfstep.ops.fusion.modules import Fused, FusedBlock, FusedNetwork, FusedStage, FusedTimm, FusedTorchvision, mixed
from halfstep.ops.fusion.plans import Plan
from halfstep.ops.fusion.recognise import can_fold, has_hooked_layer, kind_of, must_be_called, read_block, stem_fault

Model = TypeVar("Model", bound=nn.Module)

_MIXINS: dict[str | None, type[Fused]] = {"block": FusedBlock, "torchvision": FusedTorchvision, "timm": FusedTimm}


def fuse(model: Model, *, conv: str = "auto") -> Model:
    """Fuses every ResNet, stage and block in `model`, in place. Its parameters, buffers and results stay the same.

    Args:
        model: A torchvision or timm ResNet, a part of one, or any module that holds some.
        conv: How convolutions run: "auto" (the faster form of each, timed at the first call), "fused" or "reference".

    Returns:
        `model` itself.
    """
    if conv not in ("auto", "fused", "reference"):
        raise ValueError(f"conv must be auto, fused or reference, not {conv!r}")
    for module in reversed(list(model.modules())):  # a stage after its blocks
        if mixin := _mixin_for(module):
            module.__class__ = mixed(mixin, type(module))
        if isinstance(module, Fused) and module.fused_conv != conv:
            module.fused_conv, module.fused_plans = conv, ()
    if not any(line.startswith("fused") for line in fusion_report(model).values()):
        warnings.warn("ops.fuse found nothing that it can fuse: see ops.fusion_report(model).", stacklevel=2)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns `model`."""
    for module in model.modules():
        if isinstance(module, Fused):
            module.unfuse()
    return model


def plans_of(model: nn.Module) -> dict[str, tuple[Plan, ...]]:
    """What its fused modules have chosen by timing so far, by their names."""
    return {name: module.fused_plans for name, module in model.named_modules() if isinstance(module, Fused)}


def use_plans(model: nn.Module, plans: Mapping[str, tuple[Plan, ...]]) -> None:
    """`plans` are those of another copy of `model`, on the same device."""
    for name, module in model.named_modules():
        if isinstance(module, Fused) and name in plans:
            module.fused_plans = plans[name]


def fusion_report(model: nn.Module) -> dict[str, str]:
    """Says what `fuse` has done to `model`.

    Returns:
        For each stem (under its norm's name) and residual block, `fused: …` with how, or `left alone: …` with why.
    """
    report = {}
    for name, module in model.named_modules():
        if all(hasattr(module, layer) for layer in ("conv1", "bn1", "maxpool", "layer1")):
            report[f"{name}.bn1".lstrip(".")] = _describe(module)
        elif all(hasattr(module, layer) for layer in ("conv1", "conv2", "downsample")):
            report[name] = _describe(module)
    return report


def _mixin_for(module: nn.Module) -> type[Fused] | None:
    if isinstance(module, Fused):
        return None
    if type(module) is nn.Sequential:
        return FusedStage if any(isinstance(child, FusedBlock) for child in module) else None
    mixin = _MIXINS.get(kind_of(type(module)))
    return None if mixin is FusedBlock and isinstance(read_block(module), str) else mixin


def _describe(module: Any) -> str:
    kind = kind_of(getattr(module, "unfused_class", type(module)))
    if kind is None:
        return f"left alone: {type(module).__name__} has a forward of its own"
    if kind == "block" and isinstance(block := read_block(module), str):
        return f"left alone: {block}"
    if not isinstance(module, Fused):
        return "left alone: not given to ops.fuse"
    if isinstance(module, FusedNetwork):
        if fault := stem_fault(*module.stem()):
            return f"left alone: {fault}"
        is_hooked = any(must_be_called(layer) for layer in module.stem())
        units = ["maxpool"]
    else:
        assert not isinstance(block, str)
        is_hooked = has_hooked_layer(module)
        units = list(shapes_of(block.pairs, 1, 0)) if can_fold(block) else []
    if is_hooked:
        return "left alone: one of its layers has a hook"
    if module.fused_plans:  # the latest timing
        units = [name for name in units if name.replace("maxpool", "bn1") in module.fused_plans[-1].tiles]
    if not units or module.fused_conv == "reference":
        return "fused: norms"
    line = f"fused: norms, {', '.join(sorted(units))}"
    if module.fused_conv == "auto" and not module.fused_plans:
        return f"{line} (if timed as faster)"
    return line

"""timm's classifiers. Their architectures are named `timm/NAME`, since timm has a `resnet50` too."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

from halfstep import ops

PREFIX = "timm/"


def is_timm(architecture: str) -> bool:
    return architecture.startswith(PREFIX)


def plain_name(architecture: str) -> str:
    return architecture.removeprefix(PREFIX)


def build(architecture: str, num_classes: int, size: int | None = None, **options: Any) -> nn.Module:
    """A channels-last model with random weights.

    Args:
        architecture: Such as `timm/resnet50d`.
        num_classes: The classifier's outputs.
        size: The side of its images. It matters only to a model that is built for one size, such as a ViT.
        options: For `timm.create_model`.
    """
    import timm

    overlay = {"input_size": (3, size, size)} if size else None
    model = timm.create_model(
        plain_name(architecture), num_classes=num_classes, pretrained_cfg_overlay=overlay, **options
    )
    return model.to(memory_format=torch.channels_last)


def skeleton(architecture: str, num_classes: int = 1, size: int | None = None) -> Any:
    """The layers and their shapes, with no memory behind them."""
    with torch.device("meta"):
        return build(architecture, num_classes, size)


@functools.cache
def is_resnet(architecture: str) -> bool:
    """Whether it is of timm's ResNet class, and has layers that `ops.fuse` takes."""
    from timm.models import ResNet

    model = skeleton(architecture)
    if not isinstance(model, ResNet):
        return False
    with warnings.catch_warnings(action="ignore"):  # that it found none
        report = ops.fusion_report(ops.fuse(model))
    return any(line.startswith("fused") for line in report.values())


def published_statistics(architecture: str) -> list[tuple[tuple[float, ...], tuple[float, ...]]]:
    """Each different mean and deviation among timm's weights for it."""
    import timm

    configs: list[Any] = [*map(timm.get_pretrained_cfg, timm.list_pretrained(f"{plain_name(architecture)}.*"))]
    return sorted({(tuple(config.mean), tuple(config.std)) for config in configs})


def config_entries(architecture: str) -> dict[str, Any]:
    """What timm needs in an export's `pretrained_cfg` to build the model again, or to give it another classifier."""
    own = skeleton(architecture).pretrained_cfg
    return {key: own[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in own}

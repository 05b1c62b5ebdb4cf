"""Where a run's training crops are resized: by its loader workers, or by the step's input kernel."""

from dataclasses import replace

import torch

from halfstep.data.batches import BatchSource, TrainImages
from halfstep.engine.config import Config
from halfstep.engine.runtime.errors import UserError


def with_resizing(source: BatchSource, config: Config, device: torch.device) -> BatchSource:
    """The training images, resized where `data.resize_on` says."""
    asked, obstacle = config.data.resize_on, _obstacle(source, config)
    if asked == "device" and obstacle:
        raise UserError(f"data.resize_on=device does not go with {obstacle}. Set data.resize_on=auto or host.")
    if not isinstance(source, TrainImages):
        return source
    has_kernel = device.type == "cuda" and config.ops.input == "fused"
    on_device = asked == "device" or (asked == "auto" and has_kernel and not obstacle)
    return replace(source, resize_on="device" if on_device else "host")


def describe_resizing(source: BatchSource, config: Config, device: torch.device) -> str | None:
    """For a run's header."""
    if not isinstance(source, TrainImages):
        return None
    text = f"on the {source.resize_on}"
    if device.type == "cuda" and config.data.resize_on == "auto" and source.resize_on == "host":
        text += f", because of {_obstacle(source, config) or f'ops.input={config.ops.input}'}"
    sizes = dict.fromkeys([*source.sizes, source.size])
    for side in source.split.smaller:
        if served := [str(size) for size in sizes if source.split.smaller_side_for(size) == side]:
            text += f"; crops of {' and '.join(served)} px come from the pack's {side} px images"
    return text


def _obstacle(source: BatchSource, config: Config) -> str | None:
    """The setting that needs the resized pixels on the host, or a resize that the kernel does not have."""
    if not isinstance(source, TrainImages):
        return "data=synthetic" if config.data.name == "synthetic" else "a Dataset of your own"
    allowed = {"policy": "none", "padding": 0, "erasing": 0, "color_jitter": 0, "hue": 0, "interpolation": "bilinear"}
    for key, value in allowed.items():
        if (chosen := getattr(config.augment, key)) != value:
            return f"augment.{key}={chosen}"
    return "data.fit=pad" if config.data.fit == "pad" else None

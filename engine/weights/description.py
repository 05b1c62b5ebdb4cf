"""The weights' metadata. It is stored as timm's config.json, which the hub also uses."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.data.augment import MEAN, STD
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.models.imagenet import english_name

INTERPOLATIONS = ("bilinear", "bicubic")
_MAX_SIDE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side to `resize`, crop the centre to `size`, scale to 0..1, then normalise."""

    size: int = 224
    resize: int = 256
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD

    def __str__(self) -> str:
        return f"{self.size} px cropped from {self.resize}, {self.interpolation}"

    def normalize(self, pixels: Tensor) -> Tensor:
        """Normalises (N, 3, H, W) pixel values in 0..255."""
        mean, std = (torch.tensor(values, device=pixels.device).view(3, 1, 1) for values in (self.mean, self.std))
        return (pixels / 255 - mean) / std


@dataclass(frozen=True)
class Description:
    """A field is None if the source does not specify it."""

    architecture: str | None = None
    classes: list[str] | None = None
    preprocessing: Preprocessing | None = None
    caveats: tuple[str, ...] = ()  # what the source asks for and halfstep cannot do


def from_timm_config(text: str | bytes, where: str) -> Description:
    try:
        config = json.loads(text)  # bytes may have a byte order mark, or be UTF-16
        if "architecture" not in config:
            raise UserError(f"{where} does not describe a timm model. Use weights with torchvision's or timm's names.")
        settings = config.get("pretrained_cfg", config)  # early files are flat
        arguments = set(config.get("model_args", ())) - {"num_classes", "drop_rate", "drop_path_rate"}
        if config.get("global_pool", "avg") != "avg":
            arguments.add("global_pool")
        if arguments:
            raise UserError(f"{where} changes the network's {', '.join(sorted(arguments))}, which halfstep cannot.")
        preprocessing, caveats = _preprocessing(settings)
        return Description(str(config["architecture"]), _classes(config.get("label_names")), preprocessing, caveats)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"cannot read {where} as a timm config: {error}.") from error


def to_timm_config(
    architecture: str, num_classes: int, classes: list[str] | None, preprocessing: Preprocessing
) -> dict[str, Any]:
    size, resize = preprocessing.size, preprocessing.resize
    crop_pct = size / resize
    if math.floor(size / crop_pct) < resize:  # timm rounds this quotient down
        crop_pct = math.nextafter(crop_pct, 0)
    english = {name: english_name(name) for name in classes or ()}
    return {
        "architecture": architecture,
        "num_classes": num_classes,
        **({"label_names": classes} if classes else {}),
        **({"label_descriptions": english} if english and all(english.values()) else {}),
        "resize": resize,  # for readers other than timm
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "crop_pct": crop_pct,
            "crop_mode": "center",
            "interpolation": preprocessing.interpolation,
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": num_classes,
            "first_conv": "conv1",
            "classifier": "fc",
        },
    }


def _classes(names: Any) -> list[str] | None:
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    if names is not None and not isinstance(names, list):
        raise ValueError("label_names is not a list")
    return [str(name) for name in names] if names else None


def _preprocessing(settings: dict[str, Any]) -> tuple[Preprocessing | None, tuple[str, ...]]:
    if "input_size" not in settings:
        return None, ()
    _, height, width = map(int, settings["input_size"])
    crop_pct, interpolation = float(settings.get("crop_pct", 0.875)), settings.get("interpolation", "bicubic")
    mean, std = (tuple(map(float, settings.get(key, usual))) for key, usual in (("mean", MEAN), ("std", STD)))
    if not (crop_pct > 0 and 8 <= height <= _MAX_SIDE * min(crop_pct, 1)):
        raise ValueError("input_size or crop_pct is out of range")
    if len(mean) != 3 or len(std) != 3 or not min(std) > 0:
        raise ValueError("mean and std need three values each, and std's must be above 0")
    caveats = []
    if height != width or crop_pct > 1 or settings.get("crop_mode", "center") != "center":
        caveats.append("the weights ask for another crop than the centre square that is taken")
    if interpolation not in INTERPOLATIONS:
        caveats.append(f"the weights ask for {printable(str(interpolation))} resizing, and get bicubic")
        interpolation = "bicubic"
    return Preprocessing(height, math.floor(height / min(crop_pct, 1)), interpolation, mean, std), tuple(caveats)

"""The weights' metadata. It is stored as timm's config.json, which the hub also uses."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep.data.augment.crops import MEAN, STD, centre_crop, mean_colour
from halfstep.data.images.decode import Picture
from halfstep.data.images.deep import ValueRange, as_range
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.models import timm_models
from halfstep.models.imagenet import english_name

INTERPOLATIONS = ("bilinear", "bicubic")
OTHER_CROP = "the weights ask for another input than a resized centre square"
_CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}  # timm's name for each fit
_MAX_SIDE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize` as `fit` says, crop the centre to `size`, scale to 0..1, then normalise."""

    size: int = 224
    resize: int = 256
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD
    fit: str = "crop"
    value_range: ValueRange | None = None  # of deep grey images
    round_down: bool = False  # the crop's offset, as transformers does. torchvision and timm round to even.

    def __str__(self) -> str:
        crop = f" cropped from {self.resize}" if self.fit == "crop" or self.resize != self.size else ""
        fit = {"crop": "", "squash": ", squashed", "pad": ", padded"}[self.fit]
        statistics = f", mean {list(self.mean)}, std {list(self.std)}" if (self.mean, self.std) != (MEAN, STD) else ""
        values = ", deep values from {:g} to {:g}".format(*self.value_range) if self.value_range else ""
        return f"{self.size} px{crop}{fit}, {self.interpolation}{statistics}{values}"

    def crop(self, picture: Picture) -> Tensor:
        """uint8 (1, 3, size, size)."""
        fill = mean_colour(self.mean)
        return centre_crop(
            picture, self.resize, self.size, self.interpolation, fit=self.fit, fill=fill, round_down=self.round_down
        )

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
    global_pool: str | None = None


def from_timm_config(text: str | bytes, where: str) -> Description:
    try:
        config = json.loads(text)  # bytes may have a byte order mark, or be UTF-16
        if "architecture" not in config:
            raise UserError(f"{where} does not describe a timm model. Use weights with torchvision's or timm's names.")
        settings = config.get("pretrained_cfg") or config  # early files are flat
        settings = settings | {"value_range": config.get("value_range")}  # kept outside, where timm allows other keys
        arguments = set(config.get("model_args") or ()) - {"num_classes", "drop_rate", "drop_path_rate"}
        if arguments:
            raise UserError(f"{where} changes the network's {', '.join(sorted(arguments))}, which halfstep cannot.")
        preprocessing, caveats = preprocessing_of(settings, round_down=config.get("round_down") is True)
        classes = classes_of(config.get("id2label") or config.get("label_names"))  # transformers' key, and timm's
        return Description(str(config["architecture"]), classes, preprocessing, caveats, config.get("global_pool"))
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"cannot read {where} as a timm config: {error}.") from error


def to_timm_config(
    architecture: str, num_classes: int, classes: list[str] | None, preprocessing: Preprocessing
) -> dict[str, Any]:
    size, resize = preprocessing.size, preprocessing.resize
    crop_pct = size / resize
    if math.floor(size / crop_pct) < resize:  # timm rounds this quotient down
        crop_pct = math.nextafter(crop_pct, 0)
    is_timm = timm_models.is_timm(architecture)
    layers = timm_models.config_entries(architecture) if is_timm else {"first_conv": "conv1", "classifier": "fc"}
    english = {name: english_name(name) for name in classes or ()}
    return {
        "architecture": timm_models.plain_name(architecture),
        "num_classes": num_classes,
        **({"label_names": classes} if classes else {}),
        **({"label_descriptions": english} if english and all(english.values()) else {}),
        "resize": resize,  # for readers other than timm
        **({"value_range": list(preprocessing.value_range)} if preprocessing.value_range else {}),
        **({"round_down": True} if preprocessing.round_down else {}),
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "crop_pct": crop_pct,
            "crop_mode": _CROP_MODES[preprocessing.fit],
            "interpolation": preprocessing.interpolation,
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": num_classes,
            **layers,
        },
    }


def classes_of(names: Any) -> list[str] | None:
    """None for transformers' placeholders, `LABEL_0` and so on, which name nothing."""
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    if names is not None and not isinstance(names, list):
        raise ValueError("the class names are not a list")
    if not names or names == [f"LABEL_{index}" for index in range(len(names))]:
        return None
    return [str(name) for name in names]


def preprocessing_of(settings: dict[str, Any], *, round_down: bool) -> tuple[Preprocessing | None, tuple[str, ...]]:
    if "input_size" not in settings:
        return None, ()
    _, height, width = map(int, settings["input_size"])
    crop_pct, interpolation = float(settings.get("crop_pct", 0.875)), settings.get("interpolation", "bicubic")
    mean, std = (tuple(map(float, settings.get(key, usual))) for key, usual in (("mean", MEAN), ("std", STD)))
    if not (crop_pct > 0 and 8 <= height <= _MAX_SIDE * min(crop_pct, 1)):
        raise ValueError("the input size or crop_pct is out of range")
    if len(mean) != 3 or len(std) != 3 or not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise ValueError("mean and std need three finite values each, and std's must be above 0")
    caveats = []
    fit = next((fit for fit, mode in _CROP_MODES.items() if mode == settings.get("crop_mode", "center")), None)
    if height != width or crop_pct > 1 or not fit:
        caveats.append(OTHER_CROP)
    if interpolation not in INTERPOLATIONS:
        caveats.append(f"the weights ask for {printable(str(interpolation))} resizing, and get bicubic")
        interpolation = "bicubic"
    resize = math.floor(height / min(crop_pct, 1))
    ends = as_range(settings.get("value_range"))
    return Preprocessing(height, resize, interpolation, mean, std, fit or "crop", ends, round_down), tuple(caveats)

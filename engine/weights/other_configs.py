"""What transformers and other trainers state about their ResNets: the strides, the classes and the preprocessing."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.description import OTHER_CROP, Description, Preprocessing, classes_of, preprocessing_of
from halfstep.models.imagenet import SYNSETS, english_name
from halfstep.models.weights import StateDict

PREPROCESSOR = "preprocessor_config.json"

# The settings that change what transformers' ResNet computes and none of its shapes, with the values that are ours.
_COMPUTED = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False, "hidden_act": "relu"}
_CLASS_KEYS = ("class_to_idx", "idx_to_class", "classes", "CLASSES", "class_names")


def from_transformers(config_path: Path | None) -> Description:
    if config_path is None:
        return Description(caveats=("no config.json goes with these weights, so the default strides are assumed",))
    with _json_in(config_path) as config:
        network = config.get("backbone_config") or config
        for key, ours in _COMPUTED.items():
            is_unused = key == "downsample_in_bottleneck" and network.get("layer_type") == "basic"
            if (network.get(key) or ours) != ours and not is_unused:
                raise UserError(
                    f"{config_path} has {key}={json.dumps(network[key])}, and halfstep's ResNets compute only "
                    f"{key}={json.dumps(ours)}. The weights would fit, and give wrong answers."
                )
        description = Description(classes=_as_classes(classes_of(config.get("id2label"))))
    if not (path := config_path.with_name(PREPROCESSOR)).is_file():
        return description
    with _json_in(path) as settings:
        preprocessing, caveats = _preprocessing(settings)
    return dataclasses.replace(description, preprocessing=preprocessing, caveats=caveats)


def classes_beside(content: Mapping[str, Any], name: str, state: StateDict, outputs: int) -> list[str] | None:
    """The class names beside the tensors. OpenMMLab's config is Python source, which is searched but not run."""
    meta = content["meta"] if isinstance(content.get("meta"), Mapping) else {}
    source, is_bottleneck = meta.get("cfg") or meta.get("config"), "layer1.0.conv3.weight" in state
    if is_bottleneck and isinstance(source, str) and re.search(r"""\bstyle\s*=\s*['"]caffe""", source):
        raise UserError(f"{name} has style='caffe', which strides in the 1×1 convolution. halfstep's ResNets do not.")
    places = (place for place in (meta.get("dataset_meta"), meta, content) if isinstance(place, Mapping))
    for names in (place.get(key) for place in places for key in _CLASS_KEYS):
        if isinstance(names, Mapping):  # from index to name, or the reverse
            by_index = {**names, **{index: each for each, index in names.items() if isinstance(index, int)}}
            names = [by_index.get(index) for index in range(len(names))]
        # They may be the dataset type's, which stay ImageNet's if a user changed only the head.
        if isinstance(names, list | tuple) and list(map(type, names)) == [str] * outputs:
            return _as_classes(classes_of(list(names)))
    return None


@contextmanager
def _json_in(path: Path) -> Iterator[Any]:
    try:
        with file_errors("read", path):
            yield json.loads(path.read_bytes())
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else printable(str(error))
        raise UserError(f"cannot read {path} as a transformers config: {cause}.") from error


def _as_classes(labels: list[str] | None) -> list[str] | None:
    """ImageNet's labels, such as `tench, Tinca tinca`, become its synsets."""
    if not labels:
        return None
    is_imagenet = len(labels) == len(SYNSETS) and all(
        str(english_name(synset)).casefold().startswith(label.split(",")[0].casefold())
        for label, synset in zip(labels, SYNSETS, strict=True)
    )
    return list(SYNSETS) if is_imagenet else labels


def _preprocessing(settings: dict[str, Any]) -> tuple[Preprocessing | None, tuple[str, ...]]:
    """In timm's terms. The defaults are those of ConvNeXt's processor, which is the one for transformers' ResNets."""
    settings = {key: value for key, value in settings.items() if value is not None}
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or "ConvNext"
    size, crop = settings.get("size", 384), settings.get("crop_size") if settings.get("do_center_crop") else None
    if kind.startswith("ConvNext"):
        height = width = _sides(size)[0]
        crop_pct, is_squashed = (settings.get("crop_pct", 0.875), False) if height < 384 else (1, True)
    else:
        height, width = _sides(crop or size)
        crop_pct = height / (_sides(size)[0] + 0.5 * bool(crop))  # the resize is this quotient, rounded down
        is_squashed = "height" in size if isinstance(size, dict) else not crop
    # Its mean and deviation apply after its own rescaling, and ours after a division by 255.
    scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    mean, std = (mean, std) if settings.get("do_normalize", True) else (0, 1)
    mean, std = ([each / scale for each in (rgb if isinstance(rgb, list) else [rgb] * 3)] for rgb in (mean, std))
    preprocessing, caveats = preprocessing_of(
        {
            "input_size": (3, height, width),
            "crop_pct": crop_pct,
            "crop_mode": "squash" if is_squashed else "center",
            "interpolation": Image.Resampling(settings.get("resample", 3)).name.lower(),
            "mean": mean,
            "std": std,
        },
        round_down=True,
    )
    if not kind.startswith("ConvNext"):
        caveats += (f"only the sizes, filter and statistics of {printable(kind)} are followed",)
    if not settings.get("do_resize", True):
        caveats += (OTHER_CROP,)
    return preprocessing, caveats


def _sides(size: Any) -> tuple[int, int]:
    if not isinstance(size, dict):
        return int(size), int(size)
    return (int(size["height"]), int(size["width"])) if "height" in size else _sides(size["shortest_edge"])

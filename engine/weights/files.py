"""Reads a file of weights, whatever its suffix says. Nothing here runs pickled code."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from halfstep.data.augment.crops import FITS, MEAN, STD
from halfstep.data.images.deep import as_range
from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.config import OWN_MODEL, ModelConfig
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights.checksums import check_hub_blob, check_torchvision_name
from halfstep.engine.weights.description import Description, Preprocessing, from_timm_config
from halfstep.engine.weights.unpickling import SAFE_GLOBALS

HUB_NAMES = ("model.safetensors", "pytorch_model.bin")
METADATA_KEY = "config"  # under which an export carries its own config.json


def weights_in(folder: Path) -> Path:
    """The weights file in a run's folder, an export or a copy of a hub repository."""
    names = ("checkpoints/best.pt", "best.pt", *HUB_NAMES, "checkpoints/last.pt")  # a study's runs keep only the last
    if found := next((folder / name for name in names if (folder / name).is_file()), None):
        return found
    raise UserError(f"{folder} is a folder that has none of {', '.join(names)}. Name the file of weights.")


def config_beside(path: Path) -> Path | None:
    """The config.json beside `path`. It applies only to weights files with the hub's standard names."""
    config = path.with_name("config.json")
    return config if path.name in HUB_NAMES and config.is_file() else None


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), int) and "classes" in content


def read_file(path: Path) -> tuple[Any, Description]:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull.")
    check_hub_blob(path)
    is_zip = head.startswith(b"PK\3\4")
    content, description = _read_safetensors(path) if head[8:9] == b"{" else _read_torch(path, is_zip)
    if description == Description() and (config := config_beside(path)):
        text = config.read_bytes()
        # Other programs write a config.json too, and one of transformers' may have a class of that name.
        if b'"architecture"' in text.replace(b"\0", b"") and b'"hidden_sizes"' not in text:
            description = from_timm_config(text, str(config))
    return content, description


def _read_safetensors(path: Path) -> tuple[Any, Description]:
    try:
        with safe_open(path, "pt") as file:
            content = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
            config = (file.metadata() or {}).get(METADATA_KEY, "")
    except SafetensorError as error:
        raise UserError(f"{path} is cut short or damaged: {error}.") from error
    return content, from_timm_config(config, f"the header of {path}") if '"architecture"' in config else Description()


def _read_torch(path: Path, is_zip: bool) -> tuple[Any, Description]:
    with path.open("rb") as file:
        if is_zip:
            checkpoint.check_archive(file, path)
        else:  # the format before torch 1.6 has no checksums of its own
            check_torchvision_name(path)
        mmap = is_zip and path.suffix != ".safetensors"
        try:
            with torch.serialization.safe_globals(SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
                content = torch.load(path if mmap else file, map_location="cpu", weights_only=True, mmap=mmap)
        except Exception as error:  # pickle and torch each raise different exceptions
            raise UserError(f"{path} {_why_unreadable(str(error), is_zip)}") from error
    if is_checkpoint(content):
        return _read_checkpoint(checkpoint.check_format(content, path), path)
    architecture = content.get("arch") if isinstance(content, dict) else None
    return content, Description(architecture.split(".")[0] if isinstance(architecture, str) else None)


def _why_unreadable(complaint: str, is_zip: bool) -> str:
    advice = "Where you trust it, save only its tensors: torch.save(model.state_dict(), FILE)."
    if name := re.search(r"GLOBAL (\S+)", complaint):
        return f"holds pickled objects, such as {printable(name[1])}, and loading them could run any code. {advice}"
    if is_zip and "Unsupported operand" in complaint:
        return f"was saved with a pickle_protocol that torch cannot load safely. {advice}"
    return "is cut short, or is neither a PyTorch nor a safetensors file of weights."


def _read_checkpoint(saved: checkpoint.Checkpoint, path: Path) -> tuple[Any, Description]:
    classes = saved["classes"] or []
    if not isinstance(classes, list | tuple) or not all(isinstance(name, str | int) for name in classes):
        raise UserError(f"the classes in {path} are not a list of plain strings. Save the file again with such a list.")
    if "config" not in saved:  # cut down to the keys that other programs need
        return saved, Description(classes=saved["classes"])
    try:
        model, data = saved["config"]["model"], saved["config"]["data"]
        architecture = ModelConfig(model["name"], model.get("arch"), model.get("stem", ModelConfig.stem)).architecture
        if architecture.startswith(OWN_MODEL) and data["name"] == "custom":  # whose transforms were the user's too
            return saved, Description(architecture, saved["classes"])
        size, resize, fit = data["eval_size"], data["eval_resize"], data.get("fit", "crop")
        if fit not in FITS:
            raise UserError(f"{path} was trained with data.fit={fit}, which this halfstep lacks. Upgrade halfstep.")
        mean, std = tuple(data.get("mean") or MEAN), tuple(data.get("std") or STD)
        ends = as_range(data.get("value_range"))
        preprocessing = Preprocessing(size, resize, data.get("interpolation", "bilinear"), mean, std, fit, ends)
        return saved, Description(architecture, saved["classes"], preprocessing)
    except (KeyError, TypeError) as error:
        raise UserError(f"the config in {path} is not halfstep's. Save the file again without it.") from error

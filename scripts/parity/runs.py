"""Reads finished runs from their folders."""

import json
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from engine.errors import UserError
from scripts.parity.arms import Settings, settings_of

_RESULT_FIELDS = ("top1", "ips", "backends", "device", "ranks", "train_images", "val_images")


@dataclass(frozen=True)
class DataSet:
    """What recognises a data set under any path."""

    train_images: int
    val_images: int
    classes: list[str]

    def difference_from(self, other: "DataSet") -> str:
        if (self.train_images, self.val_images) != (other.train_images, other.val_images):
            return (
                f"{self.train_images:,} training and {self.val_images:,} validation images, "
                f"not {other.train_images:,} and {other.val_images:,}"
            )
        odd = sorted(set(self.classes) ^ set(other.classes))
        return f"the class {odd[0]!r} is in only one of them" if odd else "the classes are in another order"


@dataclass(frozen=True)
class Run:
    folder: Path
    seed: int
    settings: Settings
    data_root: str | None
    data_set: DataSet
    result: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def checkpoint(self) -> Path:
        return _checkpoint_in(self.folder)

    def weights(self) -> dict[str, torch.Tensor]:
        return _open_checkpoint(self.folder)["model"]

    def top1_by_epoch(self) -> dict[float, float]:
        return {line["epoch"]: line["val/top1"] for line in self.metrics if "val/top1" in line}


def is_finished(folder: Path) -> bool:
    return (folder / "result.json").is_file()


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """The runs in or below `paths`, each once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [
            config.parent
            for config in sorted(path.rglob("config.yaml"))
            if (is_finished(config.parent) or (config.parent / "checkpoints").is_dir())
        ]
        if not found:
            raise UserError(f"there is no run in {path}. Give --runs the folders that hold config.yaml, or a parent.")
        folders |= {folder.resolve(): folder for folder in found}
    return [load_run(folder) for folder in folders.values()]


def load_run(folder: Path) -> Run:
    if not is_finished(folder):
        # Never skipped: runs that crash are not a random sample, and leaving them out would flatter their arm.
        raise UserError(f"{folder} has not finished: it has no result.json. Wait for it, or train it again.")
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        result = json.loads((folder / "result.json").read_bytes())
        metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
        if missing := [field for field in _RESULT_FIELDS if field not in result]:
            raise KeyError(missing[0])
        return Run(
            folder,
            config["seed"],
            settings_of(config) | {"device": "cpu" if result["device"] == "cpu" else "cuda"},  # what `auto` came to
            config["data"]["root"],
            DataSet(result["train_images"], result["val_images"], _open_checkpoint(folder)["classes"]),
            result,
            metrics,
        )
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}. A run is judged with its files.") from error
    except (KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise UserError(f"the files in {folder} are damaged, or not halfstep's: {cause}.") from error


def _checkpoint_in(folder: Path) -> Path:
    # Not best.pt: picking an epoch by its validation score would reward the noisier arm.
    return folder / "checkpoints" / "last.pt"


def _open_checkpoint(folder: Path) -> dict[str, Any]:
    path = _checkpoint_in(folder)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is missing or damaged. Copy it again, or train that run again.") from error

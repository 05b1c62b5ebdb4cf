"""Finds the folders of runs and reads their files. Any release may have written them."""

import json
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from halfstep.engine.config.keys import settings_of
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.scripts.checkpoint_metadata import read_metadata
from halfstep.scripts.options import walk

_METADATA = ("config", "step", "best", "ips", "hardware", "setups", "classes", "data_fingerprint", "val_fingerprint")


class Run:
    """The folder of a run or an evaluation. Each file is read once, when first needed, and only tensors need torch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.finished = (folder / "result.json").is_file()
        # Not best.pt: picking an epoch by its validation score would reward the noisier run.
        self.checkpoint_path = folder / "checkpoints" / "last.pt"

    @cached_property
    def config(self) -> dict[str, Any]:
        """As nested dicts, with only the keys that its release knew."""
        with self.damage_explained():
            return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    @cached_property
    def result(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        if not self.finished:
            return {}
        with self.damage_explained():
            return json.loads((self.folder / "result.json").read_bytes())

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        path = self.folder / "metrics.jsonl"
        if not path.exists():
            return []
        with self.damage_explained():
            content = path.read_bytes()
            if not self.finished:  # the last line may be half written
                content = content.rpartition(b"\n")[0]
            return [json.loads(line) for line in content.splitlines()]

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What the last checkpoint says about the run."""
        try:
            return read_metadata(self.checkpoint_path, _METADATA)
        except ValueError as error:
            raise self._lost_checkpoint() from error

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that determine its result, except the seed, by dotted key. A finished run's device is never `auto`."""
        with self.damage_explained():
            settings = settings_of(self.config)
            if self.finished:
                settings["device"] = "cpu" if self.result["device"] == "cpu" else "cuda"
            return settings

    @property
    def seed(self) -> int:
        return self.config["seed"]

    def curve(self, tag: str) -> list[Any]:
        return [line[tag] for line in self.metrics if line.get(tag) is not None]

    def top1_by_epoch(self) -> dict[float, float]:
        return {line["epoch"]: line["val/top1"] for line in self.metrics if "val/top1" in line}

    def load_checkpoint(self) -> dict[str, Any]:
        """With its checksums verified."""
        import torch

        from halfstep.engine.checkpoints.checkpoint import DamagedCheckpoint, check_archive

        path = self.checkpoint_path
        try:
            with path.open("rb") as file:
                check_archive(file, path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, DamagedCheckpoint, pickle.UnpicklingError) as error:
            raise self._lost_checkpoint() from error

    def _lost_checkpoint(self) -> UserError:
        return UserError(f"{self.checkpoint_path} is missing or damaged. Copy it again, or train that run again.")

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        """Inside, a file that cannot be read, or that lacks a field, raises a UserError that names the folder."""
        try:
            with file_errors("read", self.folder, "A run is judged with its files."):
                yield
        except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).splitlines()[0]
            raise UserError(f"the files in {self.folder} are damaged, or not halfstep's: {cause}.") from error


def find_runs(paths: Iterable[Path], advice: str, *, with_evaluations: bool = False) -> list[Run]:
    """The runs in or below `paths`, each once. A path without any is an error, which ends with `advice`."""
    modes = ("train", "eval") if with_evaluations else ("train",)
    folders: dict[Path, Path] = {}
    for path in paths:
        listings = walk(path) if os.path.isdir(path) else ()
        found = [folder for folder, files in listings if _mode_of(folder, files) in modes]
        if not found:
            raise UserError(f"there is no run in {path}. {advice}")
        for folder in sorted(found, key=_natural_order):
            folders.setdefault(folder.resolve(), folder)
    return [Run(folder) for folder in folders.values()]


def _mode_of(folder: Path, files: list[str]) -> str | None:
    """Of the job that wrote to `folder`, if one did."""
    if "config.yaml" not in files:
        return None
    if (folder / "checkpoints").is_dir():
        return "train"
    if "per_class.csv" in files:
        return "eval"
    return "train" if "result.json" in files else None


def _natural_order(folder: Path) -> list[str]:
    """So that a sweep's job 10 follows its job 9."""
    return [part.zfill(20) if part.isdigit() else part for part in folder.parts]

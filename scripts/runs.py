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
from halfstep.scripts.options import walk

_METADATA = ("config", "step", "best", "ips", "hardware", "setups", "classes", "data_fingerprint", "val_fingerprint")


class Run:
    """A run's folder. Each file is read once, when it is first needed, and only the checkpoint needs torch."""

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
        checkpoint = self.load_checkpoint(verify=False)
        return {key: checkpoint[key] for key in _METADATA if key in checkpoint}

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

    def load_checkpoint(self, *, verify: bool = True) -> dict[str, Any]:
        """Its tensors are read only if they are used, or to `verify` their checksums."""
        path = self.checkpoint_path
        problem = f"{path} is missing or damaged. Copy it again, or train that run again."
        if not os.path.exists(path):
            raise UserError(problem)

        import torch

        from halfstep.engine.checkpoints.checkpoint import DamagedCheckpoint, check_archive

        try:
            if verify:
                with path.open("rb") as file:
                    check_archive(file, path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, DamagedCheckpoint, pickle.UnpicklingError) as error:
            raise UserError(problem) from error

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        """Inside, a file that cannot be read, or that lacks a field, raises a UserError that names the folder."""
        try:
            with file_errors("read", self.folder, "A run is judged with its files."):
                yield
        except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).splitlines()[0]
            raise UserError(f"the files in {self.folder} are damaged, or not halfstep's: {cause}.") from error


def find_runs(paths: Iterable[Path], advice: str) -> list[Run]:
    """The runs in or below `paths`, each once. A path without any is an error, which ends with `advice`."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [folder for folder, files in walk(path) if _is_run(folder, files)] if os.path.isdir(path) else []
        if not found:
            raise UserError(f"there is no run in {path}. {advice}")
        for folder in sorted(found, key=_natural_order):
            folders.setdefault(folder.resolve(), folder)
    return [Run(folder) for folder in folders.values()]


def _is_run(folder: Path, files: list[str]) -> bool:
    if "config.yaml" not in files:
        return False
    is_evaluation = "per_class.csv" in files  # an evaluation has a config.yaml and a result.json too
    return (folder / "checkpoints").is_dir() or ("result.json" in files and not is_evaluation)


def _natural_order(folder: Path) -> list[str]:
    """So that a sweep's job 10 follows its job 9."""
    return [part.zfill(20) if part.isdigit() else part for part in folder.parts]

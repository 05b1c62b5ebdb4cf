"""Reads finished runs from their folders."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from halfstep.engine.config.settings import settings_of
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity.arms import Settings, differing
from halfstep.scripts.runs import (
    is_finished,
    last_checkpoint,
    open_checkpoint,
    read_config,
    read_metrics,
    read_result,
    reading,
    run_folders,
)

_RESULT_FIELDS = ("top1", "steps", "ips", "backends", "device", "ranks", "train_images", "val_images", "setups")


@dataclass(frozen=True)
class Dataset:
    """Identifies a dataset independently of its path."""

    train_images: int
    val_images: int
    classes: list[str]
    fingerprint: str  # of the training images' names, labels and order

    def difference_from(self, other: "Dataset") -> str:
        if (self.train_images, self.val_images) != (other.train_images, other.val_images):
            return (
                f"{self.train_images:,} training and {self.val_images:,} validation images, "
                f"not {other.train_images:,} and {other.val_images:,}"
            )
        if self.classes == other.classes:
            return "the training images have other names or labels, or another order, so the batches differ"
        odd = sorted(set(self.classes) ^ set(other.classes))
        return f"the class {odd[0]!r} is in only one of them" if odd else "the classes are in another order"


DataSet = Dataset  # its released name


@dataclass(frozen=True)
class Run:
    folder: Path
    seed: int
    settings: Settings
    data_root: str | None
    dataset: Dataset
    result: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def checkpoint(self) -> Path:
        return last_checkpoint(self.folder)

    def weights(self) -> dict[str, torch.Tensor]:
        return open_checkpoint(self.folder, verify=True)["model"]

    def top1_by_epoch(self) -> dict[float, float]:
        return {line["epoch"]: line["val/top1"] for line in self.metrics if "val/top1" in line}


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """The runs in or below `paths`, each once."""
    return [
        load_run(each) for each in run_folders(paths, "Give --runs the folders that hold config.yaml, or a parent.")
    ]


def settings_so_far(folder: Path) -> Settings | None:
    """The settings of an unfinished run, if it has a checkpoint to resume from."""
    if not any(folder.glob("checkpoints/*.pt")):
        return None
    with reading(folder):
        return settings_of(read_config(folder))


def load_run(folder: Path) -> Run:
    if not is_finished(folder):
        # Never skipped: runs that crash are not a random sample, and leaving them out would bias their arm upwards.
        raise UserError(f"{folder} has not finished: it has no result.json. Wait for it, or train it again.")
    with reading(folder):
        config, result, metrics = read_config(folder), read_result(folder), read_metrics(folder)
        if missing := [field for field in _RESULT_FIELDS if field not in result]:
            raise KeyError(missing[0])
        saved = open_checkpoint(folder)
        _require_own_checkpoint(folder, saved, config, result["steps"])
        run = Run(
            folder,
            config["seed"],
            settings_of(config) | {"device": "cpu" if result["device"] == "cpu" else "cuda"},  # `auto`, resolved
            config["data"]["root"],
            Dataset(result["train_images"], result["val_images"], saved["classes"], saved["data_fingerprint"]),
            result,
            metrics,
        )
        _require_no_switch(run)
        return run


def _require_own_checkpoint(folder: Path, saved: dict[str, Any], config: dict[str, Any], steps: int) -> None:
    """Refuses a checkpoint that is not the run's last, such as one copied during training or from another run."""
    found, expected = (
        settings_of(settings) | {"seed": settings["seed"], "step": step}
        for settings, step in ((saved["config"], saved["step"]), (config, steps))
    )
    if keys := differing(found, expected):
        raise UserError(
            f"{last_checkpoint(folder)} is not the end of that run: it has {keys[0]}={found.get(keys[0])}, "
            f"not {expected.get(keys[0])}. Copy it again."
        )


def _require_no_switch(run: Run) -> None:
    final = run.settings | {key: run.result[key] for key in ("backends", "ranks")}
    for setup in run.result["setups"]:
        earlier, latest = (
            _spelt_out({key: each[key] for key in setup if key != "from_step"}) for each in (setup, final)
        )
        if keys := differing(earlier, latest):
            raise UserError(
                f"{run.folder} resumed with {keys[0]}={latest[keys[0]]} after training with "
                f"{keys[0]}={earlier[keys[0]]}, so it belongs to neither arm. Train it again."
            )


def _spelt_out(setup: Settings) -> Settings:
    return {f"ops.{op}": backend for op, backend in setup.pop("backends").items()} | setup

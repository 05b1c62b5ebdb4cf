"""What a run must have to take part in a study: an end, its own last checkpoint, and one setup throughout."""

from dataclasses import dataclass
from typing import Any

from halfstep.engine.config.keys import settings_of
from halfstep.engine.config.overrides import Settings
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity.arms import differing
from halfstep.scripts.runs import Run

_RESULT_FIELDS = ("top1", "steps", "ips", "backends", "device", "ranks", "train_images", "val_images", "setups")


@dataclass(frozen=True)
class DataIdentity:
    """Identifies a dataset independently of its path."""

    train_images: int
    val_images: int  # with any that are left out of the score
    classes: list[str]
    fingerprint: str  # of the training images' names, labels and order

    @classmethod
    def of(cls, run: Run) -> "DataIdentity":
        result, metadata = run.result, run.metadata
        val_images = result["val_images"] + result.get("copied_val_images", 0)
        return cls(result["train_images"], val_images, metadata["classes"], metadata["data_fingerprint"])

    @classmethod
    def of_dataset(cls, data: Dataset) -> "DataIdentity":
        return cls(len(data.train), len(data.val) + data.left_out, data.classes, data.fingerprint)

    def difference_from(self, other: "DataIdentity") -> str:
        if (self.train_images, self.val_images) != (other.train_images, other.val_images):
            return (
                f"{self.train_images:,} training and {self.val_images:,} validation images, "
                f"not {other.train_images:,} and {other.val_images:,}"
            )
        if self.classes == other.classes:
            return "the training images have other names or labels, or another order, so the batches differ"
        odd = sorted(set(self.classes) ^ set(other.classes))
        return f"the class {odd[0]!r} is in only one of them" if odd else "the classes are in another order"


def require_eligible(run: Run) -> None:
    """A run is never skipped: those that crash are not a random sample, and leaving them out would flatter an arm."""
    if not run.finished:
        raise UserError(f"{run.folder} has not finished: it has no result.json. Wait for it, or train it again.")
    with run.damage_explained():
        _require_fields(run.result, *_RESULT_FIELDS)
        _require_fields(run.config["data"], "root")
        _require_fields(run.metadata, "classes", "data_fingerprint")
        if not run.metrics:
            raise ValueError("metrics.jsonl is missing or empty")
        _require_own_checkpoint(run)
        _require_one_setup(run)


def _require_fields(content: dict[str, Any], *fields: str) -> None:
    for field in fields:
        if field not in content:
            raise KeyError(field)


def _require_own_checkpoint(run: Run) -> None:
    """Refuses a checkpoint that is not the run's last, such as one copied during training or from another run."""
    saved_config = run.metadata["config"]
    found = settings_of(saved_config) | {"seed": saved_config["seed"], "step": run.metadata["step"]}
    expected = settings_of(run.config) | {"seed": run.seed, "step": run.result["steps"]}
    if keys := differing(found, expected):
        raise UserError(
            f"{run.checkpoint_path} is not the end of that run: it has {keys[0]}={found.get(keys[0])}, "
            f"not {expected.get(keys[0])}. Copy it again."
        )


def _require_one_setup(run: Run) -> None:
    final = run.settings | {"backends": run.result["backends"], "ranks": run.result["ranks"]}
    for setup in run.result["setups"]:
        earlier = _as_settings(setup)
        latest = _as_settings({key: final[key] for key in setup if key != "from_step"})
        if keys := differing(earlier, latest):
            raise UserError(
                f"{run.folder} resumed with {keys[0]}={latest[keys[0]]} after training with "
                f"{keys[0]}={earlier[keys[0]]}, so it belongs to neither arm. Train it again."
            )


def _as_settings(setup: dict[str, Any]) -> Settings:
    backends = {f"ops.{op}": backend for op, backend in setup["backends"].items()}
    return backends | {key: value for key, value in setup.items() if key not in ("backends", "from_step")}

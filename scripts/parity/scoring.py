"""One evaluator for both arms: stock PyTorch in fp32, so that no op under test scores its own work."""

import dataclasses
import functools
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.batches import Batch
from halfstep.data.indexing.trace import Trace
from halfstep.data.readers.packed import is_pack
from halfstep.engine.config import Config
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import settings_of
from halfstep.engine.config.overrides import as_override
from halfstep.engine.job import open_loaders, tune_process
from halfstep.engine.loading.datasets import without_known
from halfstep.engine.loading.loaders import DataLoaders, are_too_many
from halfstep.engine.runtime.distributed import join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json, write_text
from halfstep.engine.runtime.text import printable
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.weights.seen import trace_of
from halfstep.scripts.parity.eligibility import DataIdentity
from halfstep.scripts.runs import Run

EVALUATOR = ("ops=reference", "precision=fp32")
PLACEMENT = ("data.root", "data.workers", "device")  # the keys that say where the evaluator runs

_BATCH_SIZE = 64
_MOST_DAMAGED = 0.01  # of the validation images


@dataclass(frozen=True)
class Score:
    top1: float
    top5: float
    diverged: bool
    guessing_top1: float  # the top-1 of always predicting the commonest class


class Evaluator:
    def __init__(self, placement: Sequence[str], cache: Path, arms: Sequence[Run] = ()) -> None:
        """`placement` holds overrides of the PLACEMENT keys. `arms` has a run of each.

        An image that either arm's teacher or initial weights were trained on is scored for neither.
        """
        self._placement = placement
        traces = [trace for run in arms if (trace := trace_of(run.load_checkpoint()))]
        self._trace = functools.reduce(Trace.after, traces) if traces else None
        self._cache = cache
        self._scores = _read_cache(cache)
        self._opened: dict[tuple[str, ...], tuple[DataLoaders, TrainStep]] = {}

    def score(self, run: Run) -> Score:
        overrides = self._overrides(run)
        with run.checkpoint_path.open("rb") as checkpoint:
            digest = hashlib.file_digest(checkpoint, "sha256")
        digest.update(ascii(overrides).encode())
        if self._trace:
            digest.update(self._trace.exact.tobytes())
        key = digest.hexdigest()
        if key not in self._scores:
            print(printable(f"Scoring {run.checkpoint_path}"), flush=True)
            self._scores[key] = self._evaluate(run, overrides)
            write_text(self._cache, to_json({key: dataclasses.asdict(each) for key, each in self._scores.items()}))
        return self._scores[key]

    def _overrides(self, run: Run) -> tuple[str, ...]:
        keys = [
            "model.name",
            "model.arch",
            "model.stem",
            *(key for key in settings_of(Config()) if key.startswith("data.")),
        ]
        return (
            *EVALUATOR,
            *(as_override(key, run.settings[key]) for key in keys if key in run.settings),
            f"train.batch_size={min(_BATCH_SIZE, run.result['train_images'])}",
            *self._placement,
        )

    def _evaluate(self, run: Run, overrides: tuple[str, ...]) -> Score:
        if overrides not in self._opened:
            self._opened[overrides] = _open(overrides, run, self._trace)
        loaders, train_step = self._opened[overrides]
        try:
            train_step.model.load_state_dict(run.load_checkpoint()["model"])
        except RuntimeError as error:
            raise UserError(f"{run.checkpoint_path} does not hold the model that its config.yaml describes.") from error
        labels: Counter[int] = Counter()

        def counted(batches: Iterable[Batch]) -> Iterator[Batch]:
            for batch in batches:
                labels.update(batch.labels.tolist())
                yield batch

        with closing(loaders):
            score, _ = loaders.validate(lambda batches: train_step.evaluate(counted(batches)))
        # Both arms get a damaged image wrong, which shrinks the gap between them.
        damaged = loaders.val_damage.known
        if are_too_many(len(damaged), score.images, _MOST_DAMAGED):
            raise UserError(
                f"{len(damaged):,} of the {score.images:,} validation images are damaged, such as "
                f"{next(iter(damaged.values()))}\nThat would hide a gap. Repair them, and repeat the command."
            )
        return Score(score.top1, score.top5, not math.isfinite(score.loss), 100 * max(labels.values()) / score.images)


def _open(overrides: Sequence[str], run: Run, trace: Trace | None) -> tuple[DataLoaders, TrainStep]:
    overrides = [*overrides, "data.max_damaged=1"]  # a comparison has a limit of its own
    config = load_config(overrides)
    # Whichever split was chosen for a pack is its `val`.
    is_renamed = config.data.val_split and config.data.root and is_pack(Path(config.data.root).expanduser())
    if is_renamed:
        config = load_config([*overrides, "data.val_split=null"])
    world = join_world(config.device)
    tune_process(config, world.device)
    loaders = open_loaders(config, world)
    # Nothing is trained here, so a copy in another layout will do.
    trained_on = DataIdentity.of(run)
    here = dataclasses.replace(DataIdentity.of_dataset(loaders.data), fingerprint=trained_on.fingerprint)
    if here != trained_on:
        raise UserError(
            f"{config.data.root or config.data.name} is not the data of {run.folder}: "
            f"{here.difference_from(trained_on)}. Point data.root at the same dataset."
        )
    if trace and loaders.data.trace:
        loaders = open_loaders(config, world, without_known(loaders.data, trace, config.data))
    if is_renamed and loaders.data.val_fingerprint != run.metadata["val_fingerprint"]:
        raise UserError(
            f"{config.data.root} does not hold the validation images of {run.folder}. "
            f"Pack the dataset with --val-split {run.settings['data.val_split']}."
        )
    return loaders, TrainStep(config, len(loaders.data.classes), world)


def _read_cache(path: Path) -> dict[str, Score]:
    try:
        return {key: Score(**fields) for key, fields in json.loads(path.read_bytes()).items()}
    except (OSError, AttributeError, TypeError, ValueError):
        return {}

"""Trains a study's runs into its folder, keeping those that have finished."""

import dataclasses
import fcntl
import hashlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.config import Config
from halfstep.engine.config.keys import settings_of
from halfstep.engine.config.overrides import Settings, as_override
from halfstep.engine.job import open_loaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.files import atomic_write, to_json, write_text
from halfstep.scripts.parity.arms import Arm, has_fused_ops, known_beforehand
from halfstep.scripts.parity.eligibility import DataIdentity, require_eligible
from halfstep.scripts.parity.inputs import require_same_inputs
from halfstep.scripts.parity.matching import Pair, before_it_existed, listed, mismatches, pair_by_seed
from halfstep.scripts.parity.statistics import FEWEST_SEEDS
from halfstep.scripts.processes import ROOT, Process, python
from halfstep.scripts.runs import Run

PLAN_FILE = "study.json"
LOCK_FILE = ".parity.lock"  # it also marks the folder as a study's

# The trainer's message ends where another rank repeats it, or where torchrun starts its own report.
_ERROR = re.compile(r"^error: (.+?)(?=error: |^\[?[IWE]\d{4} |^\[rank|^Traceback|\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Plan:
    """What is fixed before the first run, so that the test cannot be adjusted to suit the results."""

    terms: dict[str, str | float]  # by the option that sets each
    sizes: list[int]  # every --seeds that the study has had
    source: str  # a digest of the code that trains
    pinned: Settings = dataclasses.field(default_factory=dict)  # in place of `auto`, for keys newer than the study
    keep_checkpoints: bool = False  # once asked for, it holds for the study's later runs too

    @property
    def looks(self) -> int:
        """How many times the study has been tested with enough seeds to pass, including this time."""
        return max(1, sum(size >= FEWEST_SEEDS for size in self.sizes))

    @property
    def source_has_changed(self) -> bool:
        return self.source != _source_digest()


@dataclass(frozen=True)
class Study:
    folder: Path
    configs: dict[Arm, Config]
    shared: Sequence[str]  # the overrides of both arms
    seeds: range
    margin: float
    ranks: int
    audit: bool
    keep_checkpoints: bool

    def open_data(self) -> DataIdentity:
        """Finds mistakes in either arm's data and batch size now, and not after the other arm's run."""
        for config in self.configs.values():
            loaders = open_loaders(config, DistributedContext(torch.device("cpu"), size=self.ranks))
        return DataIdentity.of_dataset(loaders.data)

    def complete(self, dataset: DataIdentity, lock: int) -> tuple[Plan, list[Pair]]:
        plan = self._agree_on_plan(dataset)
        for number, (arm, seed) in enumerate(self.schedule(), 1):
            folder = arm.run_folder(self.folder, seed)
            heading = f"[{number}/{2 * len(self.seeds)}] {arm.role} ({arm.variant}), seed {seed}"
            if Run(folder).finished:
                print(f"{heading}: already finished", flush=True)
                continue
            print(f"\n{heading}", flush=True)
            overrides = [*self._overrides(arm, plan), f"seed={seed}", f"audit.at_start={self.audit}"]
            train(folder, overrides, self.ranks, lock)
            if not plan.keep_checkpoints:  # a run that had finished before is left as it is: its files may be in use
                keep_last_weights(Run(folder))
        runs = {arm: [Run(arm.run_folder(self.folder, seed)) for seed in self.seeds] for arm in self.configs}
        for run in itertools.chain(*runs.values()):
            require_eligible(run)
        return plan, pair_by_seed(runs)

    def schedule(self) -> Iterator[tuple[Arm, int]]:
        """Fused ops go first, so that a failed audit wastes no training.

        Then the arms alternate in going first, so that a machine that heats up or gets busy slows both equally.
        """
        baseline, candidate = self.configs
        arms = [candidate, baseline] if has_fused_ops(settings_of(self.configs[candidate])) else [baseline, candidate]
        for seed in self.seeds:
            yield from ((arm, seed) for arm in arms)
            arms.reverse()

    def has_begun(self) -> bool:
        """Whether its folder holds this study's plan, and a run with its settings on its data."""
        arm, seed = next(self.schedule())
        run = Run(arm.run_folder(self.folder, seed))
        with suppress(UserError):  # the folder lacks them, or they are damaged
            plan = _read_plan(self.folder / PLAN_FILE)
            changes = mismatches(plan.terms, self._terms)
            changes += mismatches(run.settings, known_beforehand(self._overrides(arm, plan), run))
            return not changes and run.config["data"]["root"] == self.configs[arm].data.root
        return False

    @property
    def _terms(self) -> dict[str, str | float]:
        terms: dict[str, str | float] = {f"--{arm.role}": arm.variant for arm in self.configs}
        return terms | {"--margin": self.margin, "--ranks": self.ranks, "seed": self.seeds.start}

    def _agree_on_plan(self, dataset: DataIdentity) -> Plan:
        terms = self._terms
        plan, path = Plan(terms, [len(self.seeds)], _source_digest()), self.folder / PLAN_FILE
        # Until a run has saved there is nothing to protect, and the user may be correcting a mistake.
        if any(self.folder.glob("*/seed_*/checkpoints/*.pt")) or any(self.folder.glob("*/seed_*/result.json")):
            earlier = _read_plan(path)
            earlier = dataclasses.replace(earlier, pinned=self._newer_than_first_run() | earlier.pinned)
            changes = mismatches(earlier.terms, terms) or self._changes_to_runs(earlier, dataset)
            if len(self.seeds) < earlier.sizes[-1]:
                changes.append(f"--seeds={earlier.sizes[-1]}, not {len(self.seeds)}")
            if changes:
                raise UserError(
                    f"the study in {self.folder} has {listed(changes)}.\nRepeat its command, or choose another --dir."
                )
            plan = dataclasses.replace(earlier, sizes=sorted({*earlier.sizes, len(self.seeds)}))
        if self.keep_checkpoints:
            plan = dataclasses.replace(plan, keep_checkpoints=True)
        write_text(path, to_json(dataclasses.asdict(plan), indent=2))
        return plan

    def _overrides(self, arm: Arm, plan: Plan) -> list[str]:
        settings = settings_of(self.configs[arm])
        pinned = [as_override(key, value) for key, value in plan.pinned.items() if settings.get(key) == "auto"]
        return [*self.shared, *arm.overrides, *pinned]

    def _newer_than_first_run(self) -> Settings:
        """What an earlier release did for the keys that are now `auto`, so that a study's later runs do the same."""
        arm, seed = next(self.schedule())
        first = Run(arm.run_folder(self.folder, seed))
        if not (first.folder / "config.yaml").exists():
            return {}
        automatic = [key for key, value in settings_of(self.configs[arm]).items() if value == "auto"]
        return {key: before_it_existed(key, first.settings) for key in automatic if key not in first.settings}

    def _changes_to_runs(self, plan: Plan, dataset: DataIdentity) -> list[str]:
        for arm, seed in self.schedule():
            run = Run(arm.run_folder(self.folder, seed))
            if run.finished:
                require_eligible(run)
            elif not any(run.folder.glob("checkpoints/*.pt")):
                continue
            # An unfinished run counts too, since the trainer would let it resume with other ops.
            if changes := mismatches(run.settings, known_beforehand(self._overrides(arm, plan), run)):
                return changes
            if run.finished and DataIdentity.of(run) != dataset:
                return [f"other data: {DataIdentity.of(run).difference_from(dataset)}"]
            if run.finished and seed == self.seeds.start:  # the later ones were trained after this very check
                require_same_inputs(run, self.configs[arm])
        return []


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Makes `folder`, and keeps other studies out of it. Gives the lock's file descriptor."""
    with file_errors("write to", folder, "Choose another --dir."):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK_FILE).open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for the other process that is using {folder}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # some cluster file systems have no locks
        yield lock.fileno()


def _read_plan(path: Path) -> Plan:
    try:
        return Plan(**json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(
            f"{path.parent} holds runs, but no readable {path.name}. Judge them with --runs, or choose another --dir."
        ) from error


def _source_digest() -> str:
    files = (path for part in ("data", "engine", "models", "ops") for path in sorted((ROOT / part).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def train(folder: Path, overrides: Sequence[str], ranks: int, lock: int) -> None:
    """Trains one run in its own process, so that no arm inherits the other's caches, tuning or memory.

    The run holds the file descriptor `lock` too, so the study stays locked for as long as anything writes to it.
    """
    command = python(str(ROOT / "train.py"), *overrides, as_override("run.dir", str(folder)), ranks=ranks)
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "stderr.log"
    with log.open("wb") as stderr, Process(command, stderr=stderr, pass_fds=[lock], start_new_session=False) as process:
        try:
            code = process.wait()
        finally:
            process.terminate()  # not kill: torchrun needs the chance to stop its ranks
    stderr_text = log.read_text(errors="replace")
    if code or not Run(folder).finished:
        cause = _why_stopped(code, stderr_text)
        raise UserError(f"{cause}\nThe study stops here, and the same command resumes it. See {log}")
    sys.stderr.write(stderr_text)  # warnings, such as a kernel that fell back


def keep_last_weights(run: Run) -> None:
    """A study scores last.pt, and never resumes a run that has finished."""
    last = run.checkpoint_path
    saved = checkpoint.read(last)  # first, so that nothing is deleted if it is damaged
    with file_errors("delete", last.parent):
        for name in checkpoint.NAMES:
            if name != last.name:
                last.with_name(name).unlink(missing_ok=True)
    del saved["optimizer"]
    serialised = io.BytesIO()  # torch.save would not say that the disk is full
    torch.save(saved, serialised)
    with atomic_write(last) as file:
        file.write(serialised.getbuffer())
    print(f"Kept only {last.name}, without its optimizer state. --keep-checkpoints keeps everything.", flush=True)


def _why_stopped(code: int, stderr_text: str) -> str:
    if error := _ERROR.search(stderr_text):
        return error[1].strip()
    if code < 0:
        return f"the run was killed by signal {-code}."
    return f"the run stopped with exit code {code}." if code else "the run reached run.time_limit_minutes."

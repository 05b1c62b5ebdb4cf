"""`halfstep bench kill`: kills a run at random moments, and checks that it ends as an uninterrupted one does."""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from halfstep.scripts.options import at_least
from halfstep.scripts.processes import TrainingJob
from halfstep.scripts.runs import Run

SAVE_EVERY = 3
SMALL_RUN = ["model=resnet18", "data.image_size=24", "train.batch_size=48", "train.epochs=3", "data.workers=1"]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="halfstep bench kill", description=__doc__)
    parser.add_argument("--kills", type=at_least(1), default=30)
    parser.add_argument("--ranks", type=at_least(1), default=1)
    parser.add_argument("--seed", type=int, default=0, help="for the times of the kills")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the run, which is small by default")
    options = parser.parse_intermixed_args(argv)
    settings = [*SMALL_RUN, *options.overrides, "deterministic=true", "log.every_steps=1"]
    with tempfile.TemporaryDirectory() as scratch:
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        last_step = _finish([*settings, f"run.dir='{whole}'"], options.ranks)
        settings += [f"run.dir='{killed}'", f"checkpoint.every_steps={SAVE_EVERY}"]
        rng = random.Random(options.seed)
        targets = sorted(rng.randint(1, max(1, last_step - 2 * SAVE_EVERY)) for _ in range(options.kills))
        outcomes = [_kill_once(settings, options.ranks, killed, target, rng) for target in targets]
        _finish(settings, options.ranks)
        differences = _differences(Run(whole), Run(killed))
    print(
        f"{options.ranks} ranks, {last_step} steps: {len(outcomes) - outcomes.count('too late')} kills, "
        f"{outcomes.count('in a save')} of them in a save."
    )
    print(f"These differ: {', '.join(differences)}" if differences else "Weights, momentum and curves are identical.")
    return 1 if differences or "too late" in outcomes else 0


def _finish(settings: list[str], ranks: int) -> int:
    with TrainingJob(settings, ranks) as job:
        return max(job.steps(), default=0)


def _kill_once(settings: list[str], ranks: int, folder: Path, target: int, rng: random.Random) -> str:
    draft, aims_at_save = folder / "checkpoints" / ".last.pt.partial", rng.random() < 0.5
    draft.unlink(missing_ok=True)
    with TrainingJob(settings, ranks) as job:
        step = next((step for step in job.steps() if step >= target), None)
        while aims_at_save and not draft.exists() and job.process.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02 if aims_at_save else 0.2))
        running = job.process.poll() is None
    if not running:
        outcome = "too late"
    elif any(draft.parent.glob(".*.partial")):
        outcome = "in a save"
    else:
        outcome = "in a step"
    print(f"killed after step {step}, {outcome}", flush=True)
    draft.with_name(".best.pt.partial").unlink(missing_ok=True)
    return outcome


def _differences(whole: Run, killed: Run) -> list[str]:
    expected, actual = whole.load_checkpoint(), killed.load_checkpoint()
    differences = [] if _curves(whole) == _curves(killed) else ["metrics.jsonl"]
    for part in ("model", "optimizer", "scaler", "rank_statistics", "step", "val", "best"):
        try:
            torch.testing.assert_close(_numbers(actual, part), _numbers(expected, part), rtol=0, atol=0)
        except AssertionError:
            differences.append(part)
    return differences


def _numbers(saved: dict[str, Any], part: str) -> object:
    return saved[part]["state"] if part == "optimizer" else saved[part]


def _curves(run: Run) -> list[dict[str, float]]:
    return [{tag: value for tag, value in line.items() if not tag.startswith("perf/")} for line in run.metrics]

"""What is known of a run so far, and what sets several runs apart."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from halfstep.engine.config.cli import GROUPS
from halfstep.engine.config.overrides import Settings, fewest_for
from halfstep.engine.config.settings import affects_result, flatten, typed
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts import runs


@dataclass
class Row:
    run: str
    name: str | None
    seed: int
    finished: bool
    epochs: float  # so far
    top1: float | None
    best_top1: float | None
    ema_top1: float | None
    ips: float | None
    train_seconds: float | None
    time_is_estimated: bool
    peak_memory: float | None
    skipped_steps: int | None
    speedup: float | None = None  # over the first setting's mean
    settings: Settings = field(default_factory=dict)  # those in which the runs differ


@dataclass(frozen=True)
class Run:
    row: Row
    chosen: Settings  # as a command line would give them
    config: Settings  # all of them
    scored_on: dict[str, Any]  # like the next two, it has only the facts that this run recorded
    trained_on: dict[str, Any]
    timed_on: dict[str, Any]
    curve: list[tuple[float, float, float]]  # each evaluation's epoch, seconds and top-1
    is_mixed: bool  # it resumed with other ops, ranks or device


def read_run(folder: Path) -> Run:
    with runs.reading(folder):
        saved_config = runs.read_config(folder)
        try:
            config, chosen = flatten(typed(saved_config)), fewest_for(saved_config)
        except OmegaConfBaseException as error:
            raise ValueError(f"{error}. A newer halfstep may have written them") from error
        finished = runs.is_finished(folder)
        result = runs.read_result(folder) if finished else {}
        lines = runs.read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
        saved: dict[str, Any] = {}
        with suppress(UserError):  # a young run has none, and an archived one may have lost it
            saved = runs.open_checkpoint(folder)
        facts = saved | result

        def curve(tag: str) -> list[Any]:
            return [line[tag] for line in lines if line.get(tag) is not None]

        def latest(key: str, tag: str) -> Any:
            return result[key] if key in result else next(reversed(curve(tag)), None)

        seconds = _seconds_at_each(lines)
        row = Row(
            run=str(folder),
            name=config["run.name"],
            seed=config["seed"],
            finished=finished,
            epochs=lines[-1]["epoch"] if lines else 0,
            top1=latest("top1", "val/top1"),
            best_top1=result.get("best_top1", max(curve("val/top1") + curve("val_ema/top1"), default=None)),
            ema_top1=latest("ema_top1", "val_ema/top1"),
            ips=facts.get("ips") or latest("ips", "perf/ips"),
            train_seconds=result.get("train_seconds", seconds[-1] if seconds else None),
            time_is_estimated=bool(lines) and "perf/train_seconds" not in lines[0],
            peak_memory=max(curve("perf/peak_memory"), default=None),
            skipped_steps=latest("skipped_steps", "optim/skipped_steps"),
        )
        setup = facts.get("setups", [{}])[-1]
        val_images = result.get("val_images") or (saved.get("best") or {}).get("images")
        return Run(
            row,
            chosen,
            config,
            _known(classes=saved.get("classes"), images=val_images, names=saved.get("val_fingerprint")),
            _known(images=result.get("train_images"), names=saved.get("data_fingerprint")),
            _known(
                hardware=facts.get("hardware"),
                device=result.get("device"),
                kind=setup.get("device"),
                ranks=setup.get("ranks"),
            ),
            [
                (line["epoch"], at, line["val/top1"])
                for line, at in zip(lines, seconds, strict=True)
                if "val/top1" in line
            ],
            len(facts.get("setups", ())) > 1,
        )


def _seconds_at_each(lines: list[dict[str, Any]]) -> list[float]:
    """The first release logged no clock. Its steps' times add up to one, without the evaluations."""
    seconds, step, total = [], 0, 0.0
    for line in lines:
        if "perf/batch_cost" in line:
            step, total = line["step"], total + (line["step"] - step) * line["perf/batch_cost"]
        seconds.append(total := line.get("perf/train_seconds", total))
    return seconds


def _known(**facts: Any) -> dict[str, Any]:
    return {name: fact for name, fact in facts.items() if fact}


def grouped(found: Sequence[Run]) -> list[list[Run]]:
    """The seeds of each setting, in the order met. Fills in each row's differing settings and its speed-up."""
    values = [run.config | run.chosen for run in found]
    keys = dict.fromkeys(key for run in found for key in run.chosen if affects_result(key) or key == "data.root")
    differing = [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]
    groups: list[list[Run]] = []
    for run, own in zip(found, values, strict=True):
        run.row.settings = {key: own.get(key) for key in sorted(differing, key=lambda key: key not in GROUPS)}
        home = next((group for group in groups if all(_is_another_seed(run, other) for other in group)), None)
        if home is None:
            groups.append(home := [])
        home.append(run)
    if baseline := [run.row.ips for run in groups[0] if run.row.ips]:
        for run in found:
            run.row.speedup = run.row.ips and run.row.ips * len(baseline) / sum(baseline)
    return groups


def _is_another_seed(run: Run, other: Run) -> bool:
    """A mean over runs that are still under way, or that ran on other data or hardware, would mislead."""
    ours, theirs = run.row, other.row
    is_alike = not (run.is_mixed or other.is_mixed) and not any(
        _conflict(getattr(run, kind), getattr(other, kind)) for kind in _WARNINGS
    )
    return (
        ours.settings == theirs.settings and ours.seed != theirs.seed and ours.finished and theirs.finished and is_alike
    )


_WARNINGS = {
    "scored_on": "were scored on different data, so their top-1 cannot be compared",
    "trained_on": "were trained on different images",
    "timed_on": "were timed on different hardware, so their speeds cannot be compared",
}


def warnings_about(found: Sequence[Run]) -> list[str]:
    said = [
        f"{run.row.run} changed its ops, ranks or device on a resume. Its time covers every setup."
        for run in found
        if run.is_mixed
    ]
    for kind, problem in _WARNINGS.items():
        for first, second in itertools.combinations(found, 2):
            if fact := _conflict(getattr(first, kind), getattr(second, kind)):
                sides = [getattr(run, kind)[fact] for run in (first, second)]
                detail = f"other {fact}" if fact in ("classes", "names") else f"{fact}: {sides[0]} against {sides[1]}"
                said.append(f"{first.row.run} and {second.row.run} {problem} ({detail}).")
                break
    return said


def _conflict(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    return next((name for name in first if name in second and first[name] != second[name]), None)

"""Each run's figures so far, and what sets several runs apart."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from halfstep.engine.config.cli import GROUPS
from halfstep.engine.config.keys import affects_result, flatten, typed
from halfstep.engine.config.overrides import Settings, fewest_for
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.runs import Run

# The conditions that runs must share to be compared, and the warning if they do not.
_WARNINGS = {
    "validation": "were scored on different data, so their top-1 cannot be compared",
    "training": "were trained on different images",
    "hardware": "were timed on different hardware, so their speeds cannot be compared",
}


@dataclass
class Summary:
    run: Run
    figures: dict[str, Any]  # under their names in --json. None where one is not known yet
    config: Settings  # every key, with defaults for those that are newer than the run
    overrides: Settings  # as a command line would give that config
    conditions: dict[str, dict[str, Any]]  # for each key of _WARNINGS. None where the run did not record a fact
    changed_setup: bool  # it resumed with other ops, ranks or device
    evaluations: list[tuple[float, float, float]]  # each one's epoch, seconds of training and top-1
    settings: Settings = field(default_factory=dict)  # those in which the compared runs differ


def summarize(run: Run) -> Summary:
    try:
        saved = run.metadata
    except UserError:  # a young run has no checkpoint, and an archived one may have lost it
        saved = {}
    with run.damage_explained():
        try:
            config, overrides = flatten(typed(run.config)), fewest_for(run.config)
        except OmegaConfBaseException as error:
            raise ValueError(f"{error}. A newer halfstep may have written them") from error
        facts = saved | run.result
        seconds = _seconds_at_each_line(run)
        return Summary(
            run=run,
            figures=_figures(run, config, facts.get("ips"), seconds),
            config=config,
            overrides=overrides,
            conditions=_conditions(facts),
            changed_setup=len(facts.get("setups", ())) > 1,
            evaluations=[
                (line["epoch"], elapsed, line["val/top1"])
                for line, elapsed in zip(run.metrics, seconds, strict=True)
                if "val/top1" in line
            ],
        )


def _figures(run: Run, config: Settings, ips: float | None, seconds: list[float]) -> dict[str, Any]:
    def latest(key: str, tag: str) -> Any:
        curve = run.curve(tag)
        return run.result.get(key, curve[-1] if curve else None)

    best_so_far = max(run.curve("val/top1") + run.curve("val_ema/top1"), default=None)
    return {
        "run": str(run.folder),
        "name": config["run.name"],
        "seed": config["seed"],
        "finished": run.finished,
        "epochs": run.metrics[-1]["epoch"] if run.metrics else 0,
        "top1": latest("top1", "val/top1"),
        "best_top1": run.result.get("best_top1", best_so_far),
        "ema_top1": latest("ema_top1", "val_ema/top1"),
        "ips": ips or latest("ips", "perf/ips"),
        "train_seconds": run.result.get("train_seconds", seconds[-1] if seconds else None),
        "time_is_estimated": bool(run.metrics) and "perf/train_seconds" not in run.metrics[0],
        "peak_memory": max(run.curve("perf/peak_memory"), default=None),
        "skipped_steps": latest("skipped_steps", "optim/skipped_steps"),
        "speedup": None,  # over the first group's mean, which `group_seeds` knows
    }


def _conditions(facts: dict[str, Any]) -> dict[str, dict[str, Any]]:
    setup = facts.get("setups", [{}])[-1]
    best = facts.get("best") or {}
    return {
        "validation": {
            "classes": facts.get("classes"),
            "images": facts.get("val_images") or best.get("images"),
            "names": facts.get("val_fingerprint"),
        },
        "training": {"images": facts.get("train_images"), "names": facts.get("data_fingerprint")},
        "hardware": {
            "hardware": facts.get("hardware"),
            "device": facts.get("device"),
            "kind": setup.get("device"),
            "ranks": setup.get("ranks"),
        },
    }


def _seconds_at_each_line(run: Run) -> list[float]:
    """The first release logged no clock. Its steps' times add up to one, without the evaluations."""
    seconds, step, total = [], 0, 0.0
    for line in run.metrics:
        if "perf/batch_cost" in line:
            total += (line["step"] - step) * line["perf/batch_cost"]
            step = line["step"]
        total = line.get("perf/train_seconds", total)
        seconds.append(total)
    return seconds


def group_seeds(summaries: Sequence[Summary]) -> list[list[Summary]]:
    """The seeds of each setting, in the order met. Fills in each run's differing settings and its speed-up."""
    _fill_in_settings(summaries)
    groups: list[list[Summary]] = []
    for summary in summaries:
        for group in groups:
            if all(_is_another_seed(summary, other) for other in group):
                group.append(summary)
                break
        else:
            groups.append([summary])
    baseline = known_values(groups[0], "ips")
    for summary in summaries:
        if baseline and summary.figures["ips"]:
            summary.figures["speedup"] = summary.figures["ips"] / statistics.fmean(baseline)
    return groups


def known_values(group: Sequence[Summary], figure: str) -> list[Any]:
    return [summary.figures[figure] for summary in group if summary.figures[figure] is not None]


def _fill_in_settings(summaries: Sequence[Summary]) -> None:
    values = [summary.config | summary.overrides for summary in summaries]
    chosen = dict.fromkeys(key for summary in summaries for key in summary.overrides)
    keys = [key for key in chosen if affects_result(key) or key == "data.root"]
    differing = [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]
    differing.sort(key=lambda key: key not in GROUPS)
    for summary, own in zip(summaries, values, strict=True):
        summary.settings = {key: own.get(key) for key in differing}


def _is_another_seed(first: Summary, second: Summary) -> bool:
    """A mean over runs that are still under way, or that ran on other data or hardware, would mislead."""
    if any(summary.changed_setup or not summary.run.finished for summary in (first, second)):
        return False
    if any(_conflict(first, second, condition) for condition in _WARNINGS):
        return False
    return first.settings == second.settings and first.figures["seed"] != second.figures["seed"]


def warnings_about(summaries: Sequence[Summary]) -> list[str]:
    warnings = [
        f"{summary.run.folder} changed its ops, ranks or device on a resume. Its time covers every setup."
        for summary in summaries
        if summary.changed_setup
    ]
    for condition, problem in _WARNINGS.items():
        for first, second in itertools.combinations(summaries, 2):
            if conflict := _conflict(first, second, condition):
                warnings.append(f"{first.run.folder} and {second.run.folder} {problem} ({conflict}).")
                break
    return warnings


def _conflict(first: Summary, second: Summary, condition: str) -> str | None:
    """In words, the first fact that both runs recorded and that differs."""
    for fact, ours in first.conditions[condition].items():
        theirs = second.conditions[condition][fact]
        if ours and theirs and ours != theirs:
            return f"other {fact}" if fact in ("classes", "names") else f"{fact}: {ours} against {theirs}"
    return None

"""The figures of one run so far, or of one evaluation."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from halfstep.engine.config.keys import flatten, typed
from halfstep.engine.config.overrides import Settings, fewest_for
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.runs import Run


@dataclass(eq=False)
class Summary:
    run: Run
    figures: dict[str, Any]  # under their names in --json. None where one is not known yet, or does not apply
    config: Settings  # every key, with defaults for those that are newer than the run
    overrides: Settings  # as a command line would give that config, but for the seed
    conditions: dict[str, dict[str, Any]]  # that runs must share to be compared. None where a fact was not recorded
    changed_setup: bool  # it resumed with other ops, ranks or device
    top1_curve: list[tuple[float, float, float]]  # each validation's epoch, seconds of training and top-1
    settings: Settings = field(default_factory=dict)  # those in which the compared runs differ

    @property
    def is_evaluation(self) -> bool:
        return self.config["mode"] == "eval"


def summarize(run: Run) -> Summary:
    try:
        saved = run.metadata
    except UserError:  # a young run has no checkpoint, and an archived one may have lost it
        saved = {}
    with run.damage_explained():
        try:
            config = flatten(typed(run.config))
            overrides = fewest_for(run.config | {"seed": 0})  # so that seeds share Hydra's slow work, which is cached
        except OmegaConfBaseException as error:
            raise ValueError(f"{error}. A newer halfstep may have written them") from error
        if config["mode"] == "eval" and not run.finished:
            raise UserError(f"the evaluation in {run.folder} has not finished: it has no result.json.")
        facts = saved | run.result
        seconds = _seconds_at_each_line(run)
        figures = _figures(run, config, facts, seconds)
        return Summary(
            run=run,
            figures=figures,
            config=config,
            overrides=overrides,
            conditions=_conditions(facts, figures["ranks"]),
            changed_setup=len(facts.get("setups", ())) > 1,
            top1_curve=[
                (line["epoch"], elapsed, line["val/top1"])
                for line, elapsed in zip(run.metrics, seconds, strict=True)
                if "val/top1" in line
            ],
        )


def _figures(run: Run, config: Settings, facts: dict[str, Any], seconds: list[float]) -> dict[str, Any]:
    def latest(key: str, tag: str) -> Any:
        curve = run.curve(tag)
        return run.result.get(key, curve[-1] if curve else None)

    epochs = run.metrics[-1]["epoch"] if run.metrics else 0
    best_so_far = max(run.curve("val/top1") + run.curve("val_ema/top1"), default=None)
    ranks = facts.get("ranks") or _last_setup(facts).get("ranks")
    return {
        "run": str(run.folder),
        "name": config["run.name"],
        "seed": config["seed"],
        "finished": run.finished,
        "epochs": None if config["mode"] == "eval" else epochs,
        "top1": latest("top1", "val/top1"),
        "best_top1": run.result.get("best_top1", best_so_far),
        "ema_top1": latest("ema_top1", "val_ema/top1"),
        "ips": facts.get("ips") or latest("ips", "perf/ips"),
        "train_seconds": run.result.get("train_seconds", seconds[-1] if seconds else None),
        "time_is_estimated": bool(run.metrics) and "perf/train_seconds" not in run.metrics[0],
        "peak_memory": max(run.curve("perf/peak_memory"), default=None),
        "skipped_steps": latest("skipped_steps", "optim/skipped_steps"),
        "speedup": None,  # this and the next two depend on the other runs: see baselines.py
        "baseline": None,
        "is_baseline": False,
        "mode": config["mode"],
        "top5": latest("top5", "val/top5"),
        "balanced_top1": latest("balanced_top1", "val/balanced_top1"),
        "loss": latest("loss", "val/loss"),
        "val_images": _val_images(facts),
        "ranks": ranks,
        "hardware": _hardware(facts, ranks),
    }


def _hardware(facts: dict[str, Any], ranks: int | None) -> str | None:
    """Evaluations and the first release's runs record only the device, which names a GPU but no CPU."""
    if facts.get("hardware"):
        return facts["hardware"]
    return f"{ranks} × {facts['device']}" if "device" in facts else None


def _conditions(facts: dict[str, Any], ranks: int | None) -> dict[str, dict[str, Any]]:
    return {
        "validation": {
            "classes": facts.get("classes"),
            "images": _val_images(facts),
            "names": facts.get("val_fingerprint") or facts.get("names_digest"),
            "classes with images": facts.get("present_classes"),
        },
        "training": {"images": facts.get("train_images"), "names": facts.get("data_fingerprint")},
        "hardware": {
            "hardware": facts.get("hardware"),
            "device": facts.get("device"),
            "kind": _last_setup(facts).get("device"),
            "ranks": ranks,
        },
    }


def _last_setup(facts: dict[str, Any]) -> dict[str, Any]:
    return facts["setups"][-1] if facts.get("setups") else {}


def _val_images(facts: dict[str, Any]) -> int | None:
    best = facts.get("best") or {}
    return facts.get("val_images") or best.get("images")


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

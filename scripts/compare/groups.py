"""What sets several runs apart, and which of them share a row."""

import itertools
from collections.abc import Sequence
from typing import Any

from halfstep.engine.config.cli import GROUPS
from halfstep.engine.config.keys import affects_result
from halfstep.scripts.compare.summaries import Summary

Group = list[Summary]  # the seeds of one setting, which share a row

# The warning for each of a summary's conditions, if two runs do not share it.
_WARNINGS = {
    "validation": "were scored on different data, so their top-1 cannot be compared",
    "training": "were trained on different images",
    "hardware": "were timed on different hardware, so their speeds cannot be compared",
}
# What an evaluation reads, beside the keys of data, ops and precision. Its config has those of training too.
_OF_AN_EVALUATION = {"model", "model.weights", "model.weights_prefix", "model.use_ema", "model.arch", "model.stem"}
_OF_AN_EVALUATION |= {"model.classes", "ops", "precision", "device", "data", "eval.classes", "train.batch_size"}


def fill_in_settings(summaries: Sequence[Summary]) -> None:
    values = [summary.config | summary.overrides for summary in summaries]
    chosen = dict.fromkeys(key for summary in summaries for key in summary.overrides)
    if summaries[0].is_evaluation:
        keys = [key for key in chosen | {"data.eval_size": None} if _bears_on_a_score(key)]
    else:
        keys = [key for key in chosen if affects_result(key) or key in ("data.root", "data.workers")]
    differing = [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]
    differing.sort(key=lambda key: key not in GROUPS)
    for summary, own in zip(summaries, values, strict=True):
        summary.settings = {key: own.get(key) for key in differing}


def _bears_on_a_score(key: str) -> bool:
    if key.startswith(("data.", "ops.", "precision.")):
        return key == "data.root" or (affects_result(key) and key not in ("data.image_size", "data.start_size"))
    return key in _OF_AN_EVALUATION


def group_seeds(summaries: Sequence[Summary]) -> list[Group]:
    """In the order met."""
    groups: list[Group] = []
    for summary in summaries:
        for group in groups:
            if all(_is_another_seed(summary, other) for other in group):
                group.append(summary)
                break
        else:
            groups.append([summary])
    return groups


def known_values(summaries: Sequence[Summary], figure: str) -> list[Any]:
    return [summary.figures[figure] for summary in summaries if summary.figures[figure] is not None]


def label_of(group: Group) -> str:
    folders = known_values(group, "run")
    if len(folders) == 1:
        return folders[0]
    parent = folders[0].rpartition("/")[0] + "/"
    if not all(folder.startswith(parent) for folder in folders):
        return ", ".join(folders)
    return parent + "{" + ",".join(folder.removeprefix(parent) for folder in folders) + "}"


def warnings_about(summaries: Sequence[Summary]) -> list[str]:
    warnings = [
        f"{summary.run.folder} changed its ops, ranks or device on a resume. Its time covers every setup."
        for summary in summaries
        if summary.changed_setup
    ]
    conditions = ["validation"] if summaries[0].is_evaluation else list(_WARNINGS)  # an evaluation is not timed
    for condition in conditions:
        for first, second in itertools.combinations(summaries, 2):
            if conflict := _conflict(first, second, condition):
                warnings.append(f"{first.run.folder} and {second.run.folder} {_WARNINGS[condition]} ({conflict}).")
                break
    return warnings


def _is_another_seed(first: Summary, second: Summary) -> bool:
    """A mean over runs that are still under way, or that ran on other data or hardware, would mislead."""
    if any(summary.is_evaluation or summary.changed_setup or not summary.run.finished for summary in (first, second)):
        return False
    if first.figures["hardware"] != second.figures["hardware"]:
        return False
    if any(_conflict(first, second, condition) for condition in _WARNINGS):
        return False
    return first.settings == second.settings and first.figures["seed"] != second.figures["seed"]


def _conflict(first: Summary, second: Summary, condition: str) -> str | None:
    """In words, the first fact that both runs recorded and that differs."""
    for fact, ours in first.conditions[condition].items():
        theirs = second.conditions[condition][fact]
        if ours and theirs and ours != theirs:
            return f"other {fact}" if fact in ("classes", "names") else f"{fact}: {ours} against {theirs}"
    return None

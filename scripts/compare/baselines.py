"""Chooses the row that each row's speed is measured against."""

import statistics
from collections.abc import Sequence

from halfstep.engine.config.keys import path_of
from halfstep.engine.config.overrides import Settings
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.compare.groups import Group, known_values, label_of
from halfstep.scripts.compare.summaries import Summary

_CHOOSE = "Choose a baseline with halfstep compare --baseline RUN."
_NO_REFERENCE = f"No speed-up, since no run has ops=reference. {_CHOOSE}"
_NO_TWIN = f"No speed-up for a row whose settings none of the reference runs has. {_CHOOSE}"
_NOT_TIMED_ALIKE = "No speed-up unless a row and its baseline are known to have been timed on the same hardware."
_SEVERAL = "Each speed-up is over the baseline that has the row's hardware and, but for ops, its settings."

# What an image costs. Between runs that differ in these, a ratio of images a second says nothing of the ops.
_WORK = {"model.name", "model.arch", "model.stem", "model.freeze_backbone", "distill.teacher"}
_WORK |= {"data.name", "data.image_size", "data.start_size"}


def fill_in_speedups(groups: Sequence[Group], chosen: Sequence[Summary]) -> list[str]:
    """Against the row of the `chosen` runs, or else against ops=reference. Returns notes for under the table."""
    candidates = [_chosen_group(groups, chosen)] if chosen else _reference_groups(groups)
    timed = [group for group in groups if _speed(group)]
    if not candidates:
        return [_NO_REFERENCE] if len(timed) > 1 else []
    if len(candidates) == 1 and _speed(candidates[0]):
        _mark(candidates[0])

    notes = []
    for group in timed:
        suitable = candidates if chosen else _references_for(group, candidates)
        baseline = next((each for each in suitable if _are_timed_alike(each, group)), None)
        if baseline is None:
            notes.append(_NOT_TIMED_ALIKE if suitable else _NO_TWIN)
        elif baseline is not group:
            _mark(baseline)
            _measure(group, baseline)

    if sum(group[0].figures["is_baseline"] for group in groups) > 1:
        notes.insert(0, _SEVERAL)
    return list(dict.fromkeys(notes))


def _chosen_group(groups: Sequence[Group], chosen: Sequence[Summary]) -> Group:
    """One seed stands for its whole row."""
    group, *others = [group for group in groups if any(summary in chosen for summary in group)]
    if others:
        raise UserError(
            f"--baseline holds runs that do not share a row, such as {label_of(group)} and {label_of(others[0])}. "
            "Name one of them."
        )
    if not _speed(group):
        raise UserError(f"--baseline {label_of(group)} has logged no speed yet. Wait for it, or name another run.")
    return group


def _reference_groups(groups: Sequence[Group]) -> list[Group]:
    """Those that have finished come first, since their speed is settled."""
    references = [group for group in groups if path_of(group[0].config) == "reference"]
    return sorted(references, key=lambda group: not group[0].run.finished)


def _references_for(group: Group, references: Sequence[Group]) -> list[Group]:
    """Those that do the same work. If they differ from each other, as in a sweep, each stands for its own settings."""
    alike = [each for each in references if all(each[0].config[key] == group[0].config[key] for key in _WORK)]
    alike.sort(key=lambda each: each[0].config["data.root"] != group[0].config["data.root"])  # a pack loads faster
    if all(_apart_from_ops(each) == _apart_from_ops(alike[0]) for each in alike):
        return alike
    return [each for each in alike if _apart_from_ops(each) == _apart_from_ops(group)]


def _apart_from_ops(group: Group) -> Settings:
    """And from the device's spelling and the data's path, which a cluster's jobs may each have their own of."""
    settings = group[0].settings.items()
    return {key: value for key, value in settings if not key.startswith(("ops", "device", "data.root"))}


def _are_timed_alike(baseline: Group, group: Group) -> bool:
    if baseline is group:
        return True
    hardware = baseline[0].figures["hardware"]
    return bool(_speed(baseline) and hardware) and hardware == group[0].figures["hardware"]


def _speed(group: Group) -> float:
    """0 if none is known."""
    return statistics.fmean(known_values(group, "ips") or [0])


def _mark(baseline: Group) -> None:
    _measure(baseline, baseline)
    for summary in baseline:
        summary.figures["is_baseline"] = True


def _measure(group: Group, baseline: Group) -> None:
    for summary in group:
        if summary.figures["ips"]:
            summary.figures["speedup"] = summary.figures["ips"] / _speed(baseline)
            summary.figures["baseline"] = label_of(baseline)

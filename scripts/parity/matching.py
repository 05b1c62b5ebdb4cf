"""Puts runs into pairs, and refuses those that differ in anything but what is compared."""

import math
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from halfstep.engine.config import Config
from halfstep.engine.config.fields import options_of
from halfstep.engine.config.keys import flatten, settings_of
from halfstep.engine.config.overrides import Settings, as_override
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity.arms import Arm, configs_of, differing, keys_of, known_beforehand
from halfstep.scripts.parity.eligibility import DataIdentity
from halfstep.scripts.runs import Run

_DEFAULTS = flatten(Config())


class Pair(NamedTuple):
    baseline: Run
    candidate: Run


def pair_by_settings(runs: Sequence[Run], arms: Sequence[Arm], shared: Sequence[str]) -> list[Pair]:
    """For runs trained elsewhere: each belongs to the arm whose settings it has."""
    recorded = {key for run in runs for key in run.settings}  # ignore keys that are newer than every run
    expected = {
        arm: {key: value for key, value in settings.items() if key in recorded}
        for arm, settings in _expected_settings(runs, arms, shared).items()
    }
    by_arm: dict[Arm, list[Run]] = {arm: [] for arm in arms}
    for run in runs:
        arm = min(arms, key=lambda arm: len(mismatches(run.settings, expected[arm])))
        if found := mismatches(run.settings, expected[arm]):
            beside = "" if run is runs[0] else f" beside {runs[0].folder}"
            raise UserError(
                f"{run.folder} is neither arm. As the {arm.role} ({arm.variant}){beside}, it has {listed(found)}.\n"
                "Runs may differ only in their seed and in what --baseline and --candidate say."
            )
        by_arm[arm].append(run)
    return pair_by_seed(by_arm)


def pair_by_seed(by_arm: dict[Arm, list[Run]]) -> list[Pair]:
    for arm, runs in by_arm.items():
        if not runs:
            raise UserError(f"no run is the {arm.role} ({arm.variant}). Add its runs, or set --{arm.role}.")
        _require_alike(runs)
    baselines, candidates = map(_by_seed, by_arm.values())
    if single := baselines.keys() ^ candidates.keys():
        run = (baselines | candidates)[min(single)]
        raise UserError(f"{run.folder} has no partner: the other arm has no run with seed={run.seed}.")
    pairs = [Pair(baselines[seed], candidates[seed]) for seed in sorted(baselines)]
    for run in (*baselines.values(), *candidates.values()):
        _require_same_ranks_and_data(run, pairs[0].baseline)
    return pairs


def mismatches(actual: Settings, expected: Settings) -> list[str]:
    """In words, each expected setting that `actual` does not have."""
    found = {key: actual.get(key, before_it_existed(key, actual)) for key in expected}
    return [
        f"{key}={found[key]}, not {value}"
        for key, value in expected.items()
        if not _same(found[key], value) and not _left_to_the_run(key, value, actual)
    ]


def _left_to_the_run(key: str, value: Any, actual: Settings) -> bool:
    """A run records its resolved device and its images' range, and one older than `ops.conv` made a valid choice."""
    if key == "data.value_range":
        return value is None
    return value == "auto" and (key == "device" or key not in actual)


def listed(differences: Sequence[str], most: int = 6) -> str:
    text = "; ".join(differences[:most])
    return f"{text}; and {len(differences) - most} more" if len(differences) > most else text


def _expected_settings(runs: Sequence[Run], arms: Sequence[Arm], shared: Sequence[str]) -> dict[Arm, Settings]:
    """Each arm's settings, taking whatever the arms do not set from the first run that recorded it.

    The configs are composed as the trainer composes them, so derived keys follow the compared ones.
    """
    example, recorded = runs[0], ChainMap(*(run.settings for run in runs))
    named = keys_of([*shared, *(override for arm in arms for override in arm.overrides)])
    groups = [
        f"{group}={example.settings[f'{group}.name']}"
        for group in ("model", "precision", "data", "recipe")
        if group not in named and example.settings.get(f"{group}.name") in options_of(group)
    ]
    # No config of those groups can be composed without these.
    needed = [key for key in ("model.arch", "model.stem", "distill.teacher") if key in example.settings]
    groups += [as_override(key, example.settings[key]) for key in needed if not {key, key.split(".")[0]} & named]
    given = [*groups, as_override("data.root", example.config["data"]["root"]), *shared]
    baseline, candidate = map(settings_of, configs_of(arms, given).values())
    compared = differing(baseline, candidate)
    inherited = [
        as_override(key, recorded[key])
        for key in baseline
        if key in recorded
        and key not in (*compared, *named)
        and not key.endswith(".name")
        and not (key.startswith("ops.") and "ops" in named)
    ]
    from_a_later_release = {key: value for key, value in example.settings.items() if key not in baseline}
    configs_of(arms, [*inherited, *given])  # refuses arms that these settings make alike
    return {arm: known_beforehand([*inherited, *given, *arm.overrides]) | from_a_later_release for arm in arms}


def before_it_existed(key: str, settings: Settings) -> Any:
    """The value implied for a run that predates `key`: `reference` for an op, and the default for anything else."""
    if followed := re.fullmatch(r"\$\{(.+)\}", str(_DEFAULTS.get(key))):  # its default is another key's value
        return settings.get(followed[1], _DEFAULTS[followed[1]])
    return "reference" if key.startswith(("ops.", "backends.")) else _DEFAULTS.get(key)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-12)  # a derived lr may round differently from a typed one
    return first == second


def _require_alike(runs: Sequence[Run]) -> None:
    """Within an arm even the backends must agree: one run whose kernel fell back would dilute the others."""
    first, *others = [run.settings | flatten({"backends": run.result["backends"]}) for run in runs]
    for run, facts in zip(runs[1:], others, strict=True):
        if found := mismatches(facts, {key: before_it_existed(key, first) for key in facts} | first):
            raise UserError(f"{run.folder} cannot share an arm with {runs[0].folder}: it has {listed(found)}.")


def _require_same_ranks_and_data(run: Run, other: Run) -> None:
    # The number of ranks sets how many images each BatchNorm sees.
    if run.result["ranks"] != other.result["ranks"]:
        difference = f"ranks={run.result['ranks']}, not {other.result['ranks']}"
    elif DataIdentity.of(run) != DataIdentity.of(other):
        difference = f"other data: {DataIdentity.of(run).difference_from(DataIdentity.of(other))}"
    else:
        return
    raise UserError(f"{run.folder} cannot be compared with {other.folder}: it has {difference}.")


def _by_seed(runs: Iterable[Run]) -> dict[int, Run]:
    by_seed: dict[int, Run] = {}
    for run in runs:
        if twin := by_seed.get(run.seed):
            raise UserError(f"{twin.folder} and {run.folder} are the same arm with seed={run.seed}. Leave one out.")
        by_seed[run.seed] = run
    return by_seed

"""The two variants (arms) that are compared, and the settings that each resolves to."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.readers.settings import KEYS
from halfstep.engine.config import Config
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import affects_result, flatten, settings_of, updated
from halfstep.engine.config.overrides import Settings, key_of
from halfstep.engine.config.recipe import follow_run, left_to_run, left_to_weights
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.runs import Run

_SHARED_BY_ARMS = (
    "seed",
    "run.dir",
    "data.name",
    "data.root",
    "data.holdout",
    "data.synthetic.",
    *(f"data.{key}" for key in KEYS),
)
_UNSCORED = ("ops.accuracy", "ema.")  # these do not affect the non-EMA weights, so even broken arms would agree


@dataclass(frozen=True)
class Arm:
    role: str  # baseline or candidate
    variant: str  # overrides, as the user wrote them

    @property
    def overrides(self) -> list[str]:
        try:
            return shlex.split(self.variant)
        except ValueError as error:
            raise UserError(f"cannot read --{self.role} {shlex.quote(self.variant)}: {error}.") from error

    def run_folder(self, study: Path, seed: int) -> Path:
        """Its path within the study is the run's name in TensorBoard, and needs no quotes in an override."""
        name = re.sub(r"[^A-Za-z0-9.-]+", "_", f"{self.role} {self.variant}".strip())
        return study / name[:80] / f"seed_{seed}"


def configs_of(arms: Sequence[Arm], shared: Sequence[str]) -> dict[Arm, Config]:
    """Each arm's config. Arms that cannot be compared are refused."""
    if overruled := keys_of(shared).intersection(*(keys_of(arm.overrides) for arm in arms)):
        raise UserError(f"{min(overruled)}= is what the two arms compare. Set it in --baseline or --candidate.")
    configs = {arm: load_config([*shared, *arm.overrides]) for arm in arms}
    if any(config.mode != "train" for config in configs.values()):
        raise UserError("a study compares training runs, so mode=eval does not go with it.")
    if any(config.train.target_top1 or config.train.patience for config in configs.values()):
        raise UserError("train.target_top1 and train.patience stop runs by their score, which would hide a gap.")
    named = keys_of(override for arm in arms for override in arm.overrides)
    for arm, config in configs.items():
        if left := named.intersection(left_to_run(config, keys_of([*shared, *arm.overrides]))):
            raise UserError(f"--{arm.role} leaves {min(left)} to model.weights or to the data. Set it in both arms.")
    compared = differing(*map(flatten, configs.values()))
    if unshared := [key for key in compared if key.startswith(_SHARED_BY_ARMS)]:
        raise UserError(f"both arms need the same {unshared[0]}. Set it outside --baseline and --candidate.")
    compared = [key for key in compared if affects_result(key)]
    if not compared:
        variants = " and ".join(f"--{arm.role} {shlex.quote(arm.variant)}" for arm in arms)
        raise UserError(f"{variants} train the same thing here, so there is nothing to compare.")
    if all(key.startswith(_UNSCORED) for key in compared):
        raise UserError(
            f"{compared[0]} does not change the plain weights, which are what a study scores, so there is nothing to "
            "compare. audit.at_start=true checks the fused accuracy and EMA in any run."
        )
    return configs


def known_beforehand(overrides: Sequence[str], run: Run | None = None) -> Settings:
    """A run's settings, without those that it will take from its initial weights or from the size of its data.

    Given a `run` that has finished with the same weights and data, what the recipe makes of them is known too.
    """
    config, given = load_config(overrides), keys_of(overrides)
    left = left_to_run(config, given)
    if run and run.finished and "recipe.min_steps" in run.settings:  # a release's recipes followed neither
        left = left_to_weights(config, given)
        if "model.weight_rms" in left:
            config = updated(config, {"model.weight_rms": run.settings["model.weight_rms"]})
        config = follow_run(config, given, run.result["train_images"])
    return {key: value for key, value in settings_of(config).items() if key not in left}


def differing(first: Settings, second: Settings) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def has_fused_ops(settings: Settings) -> bool:
    return any(key.startswith("ops.") and value == "fused" for key, value in settings.items())


def keys_of(overrides: Iterable[str]) -> set[str]:
    return set(map(key_of, overrides))

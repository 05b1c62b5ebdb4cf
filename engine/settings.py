"""Checks a configuration, and works out the values that it leaves unset."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.config import Config, OpsConfig
from engine.errors import UserError

Rule = tuple[Callable[[Any], bool], str]  # a test, and what it asks for

CONFIGS = Path(__file__).parent.parent / "configs"


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def _one_of(*choices: str) -> Rule:
    return (lambda value: value in choices), f"one of {', '.join(choices)}"


def _at_least(lowest: float) -> Rule:
    return (lambda value: lowest <= value < math.inf), f"{lowest} or more"


_POSITIVE: Rule = (lambda value: 0 < value < math.inf), "more than 0"
_FRACTION: Rule = (lambda value: 0 <= value <= 1), "between 0 and 1"
_EPOCH_LIST: Rule = (lambda values: all(0 < value < math.inf for value in values)), "a list of epochs, such as [30,60]"

_RULES: dict[str, Rule] = {
    **{f"{group}.name": _one_of(*options_of(group)) for group in ("model", "precision", "data")},
    **{f"ops.{op}": _one_of(*options_of("ops")) for op in vars(OpsConfig())},
    "precision.min_scale": _POSITIVE,
    "precision.max_scale": ((lambda value: 0 < value <= 2**64), "more than 0 and at most 2^64"),
    "precision.max_skips": _at_least(1),
    "precision.growth_interval": _at_least(1),
    # Up to 16 px the last stage starts from one pixel, where oneDNN's bf16 weight gradient is uninitialised memory.
    "data.image_size": _at_least(24),
    "data.eval_size": _at_least(8),
    "data.eval_resize": _at_least(8),
    "data.workers": _at_least(0),
    "data.holdout": ((lambda share: 0 < share < 1), "more than 0 and less than 1"),
    "data.max_damaged": _FRACTION,
    "data.synthetic.num_classes": _at_least(1),
    "data.synthetic.train_images": _at_least(1),
    "data.synthetic.val_images": _at_least(1),
    "recipe.epochs": _at_least(1),
    "recipe.batch_size": _at_least(1),
    "recipe.lr": _POSITIVE,
    "recipe.warmup_epochs": _at_least(0),
    "recipe.milestones": _EPOCH_LIST,
    "train.epochs": _at_least(1),
    "train.batch_size": _at_least(1),
    "train.accumulate": _at_least(1),
    "train.max_steps": _at_least(1),
    "train.label_smoothing": _FRACTION,
    "optim.lr": _at_least(0),
    "optim.schedule": _one_of("step", "cosine"),
    "optim.milestones": _EPOCH_LIST,
    "optim.gamma": _FRACTION,
    "optim.warmup_epochs": _at_least(0),
    "optim.warmup_from": _FRACTION,
    "optim.momentum": _FRACTION,
    "optim.weight_decay": _at_least(0),
    "optim.norm_weight_decay": _at_least(0),
    "optim.max_grad_norm": _POSITIVE,
    "audit.every_steps": _at_least(1),
    "log.every_steps": _at_least(1),
    "profile.steps": ((lambda steps: len(steps) == 2 and 1 <= steps[0] <= steps[1]), "[FIRST,LAST], such as [20,22]"),
    "checkpoint.every_steps": _at_least(1),
    "checkpoint.every_minutes": _POSITIVE,
    "run.time_limit_minutes": _POSITIVE,
    "device": _one_of("auto", "cuda", "cpu"),
    "seed": ((lambda value: 0 <= value < 2**63), "between 0 and 2^63"),
}


def flatten(config: Config | dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in (config if isinstance(config, dict) else dataclasses.asdict(config)).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def settle(config: Config) -> Config:
    """Checks `config` and completes it in place, so that the saved copy says what the run really used."""
    for key, value in flatten(config).items():
        if value is not None and key in _RULES and not _RULES[key][0](value):
            raise UserError(f"{key}={value} is not allowed: it must be {_RULES[key][1]}.")
    _follow_recipe(config)
    _follow_image_size(config)
    _check_combinations(config)
    return config


def _follow_recipe(config: Config) -> None:
    recipe, train, optim = config.recipe, config.train, config.optim
    if optim.lr is None:
        optim.lr = round(recipe.lr * train.batch_size / recipe.batch_size, 15)
    for key, value in stretched_schedule(config, train.epochs).items():
        if getattr(optim, key) is None:
            setattr(optim, key, value)


def stretched_schedule(config: Config, epochs: int) -> dict[str, Any]:
    """The keys of `optim` that the recipe gives a run of this many epochs."""
    recipe = config.recipe
    return {
        "warmup_epochs": recipe.warmup_epochs * epochs / recipe.epochs,
        "milestones": [epoch * epochs / recipe.epochs for epoch in recipe.milestones],
    }


def _follow_image_size(config: Config) -> None:
    data = config.data
    if data.eval_size is None:
        data.eval_size = data.image_size
    if data.eval_resize is None:
        data.eval_resize = round(data.eval_size * 256 / 224)
    if data.eval_resize < data.eval_size:
        raise UserError(
            f"data.eval_resize={data.eval_resize} is smaller than the crop taken from it. "
            f"Raise it to {data.eval_size} or more, or lower data.eval_size."
        )


def _check_combinations(config: Config) -> None:
    data = config.data
    reads_root = data.name in ("folder", "imagenet")
    if reads_root and not data.root:
        raise UserError(f"data={data.name} needs to know where the images are. Add data.root=PATH.")
    if data.root and not reads_root:
        raise UserError(f"data={data.name} does not read data.root. To train on {data.root}, add data=folder.")
    if config.cuda_graph and config.ops.optimizer != "fused":
        raise UserError("cuda_graph=true needs ops.optimizer=fused: the other optimizers' steps wait for the host.")
    if config.cuda_graph and config.train.sync_batch_norm:
        raise UserError("cuda_graph=true would put train.sync_batch_norm's all-reduces in the graph. Drop one of them.")
    if config.train.compress_gradients and not config.precision.loss_scaling:
        raise UserError(
            "train.compress_gradients=true needs a loss scale to keep gradients in range. Use precision=fp16."
        )
    precision = config.precision
    if not precision.min_scale <= precision.initial_scale <= precision.max_scale:
        raise UserError(
            f"precision.initial_scale={precision.initial_scale:g} must lie between precision.min_scale="
            f"{precision.min_scale:g} and precision.max_scale={precision.max_scale:g}."
        )
    if config.optim.nesterov and config.optim.momentum == 0:
        raise UserError("optim.nesterov=true needs momentum. Set optim.momentum above 0.")

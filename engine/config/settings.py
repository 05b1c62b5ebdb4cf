"""Checks a configuration, and works out the values that it leaves unset."""

import dataclasses
import math
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from halfstep.data.augment.policy_names import parse_policy
from halfstep.data.readers.settings import KEYS
from halfstep.engine.config import Config, DataConfig
from halfstep.engine.config.recipe import MIN_IMAGE_SIZE, follow_recipe
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.registry import LOSSES, OPS, OPTIMIZERS

Rule = tuple[Callable[[Any], bool], str]  # a test, and what it asks for

MAX_NAME_BYTES = 200  # of run.name, which is a folder's
MAX_EPOCHS, MAX_PIXELS = 10**6, 2**13
_USUAL_PIXELS = 1024
_LARGEST: dict[type, float] = {int: 2**63 - 1, float: 1e38}  # that a tensor holds
CONFIGS = Path(__file__).parents[2] / "configs"
READING_KEYS = tuple(f"data.{key}" for key in KEYS)
# These keys affect where a run writes, what it logs or how fast it loads, but never what it learns. The dataset is
# identified by its contents, not by its path.
_HARMLESS = (
    *("run.", "log.", "audit.", "profile.", "checkpoint.", "callbacks"),
    *("data.workers", "data.root", "data.timeout_seconds"),
)


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def _one_of(*choices: str) -> Rule:
    return (lambda value: value in choices), f"one of {', '.join(choices)}"


def _at_least(lowest: float, highest: int | None = None) -> Rule:
    wanted = f"{lowest} or more" + (f", and at most {highest:,}" if highest else "")
    return (lambda value: lowest <= value <= (highest or math.inf)), wanted


def _is_free_folder_name(name: str) -> bool:
    return not re.search(r"/|^\.|^(checkpoints|eval|config.yaml|metrics.jsonl|result.json)$", name)


_POSITIVE: Rule = (lambda value: value > 0), "more than 0"
_FRACTION: Rule = (lambda value: 0 <= value <= 1), "between 0 and 1"
_EPOCH_LIST: Rule = (lambda values: all(0 < value < math.inf for value in values)), "a list of epochs, such as [30,60]"
_EPOCH_RANGE: Rule = (
    lambda ends: len(ends) == 2 and 0 <= ends[0] <= ends[1] <= MAX_EPOCHS,
    f"two epochs up to {MAX_EPOCHS:,}, such as [23,27]",
)
_BELOW_ONE: Rule = (lambda value: 0 <= value < 1), "0 or more, and less than 1"

# Keys that share a rule are joined by spaces.
_RULES_OF_KEYS: dict[str, Rule] = {
    **{f"{group}.name": _one_of(*options_of(group)) for group in ("model", "precision", "data")},
    **{f"ops.{op}": _one_of(*options_of("ops")) for op in OPS},
    "ops.conv": _one_of("auto", "fused", "reference"),
    "train.loss": _one_of(*LOSSES),
    "optim.name": _one_of(*OPTIMIZERS),
    "optim.schedule": _one_of("step", "cosine", "one_cycle", "polynomial"),
    "data.interpolation": _one_of("bilinear", "bicubic"),
    "augment.interpolation": _one_of("bilinear", "bicubic", "random"),
    "data.fit": _one_of("crop", "squash", "pad"),
    "data.mean": ((lambda rgb: len(rgb) == 3 and all(0 <= each <= 1 for each in rgb)), "three values from 0 to 1"),
    "data.std": ((lambda rgb: len(rgb) == 3 and all(0 < each <= 1 for each in rgb)), "three values above 0, up to 1"),
    "data.value_range": (
        (lambda ends: len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf),
        "the values of black and white, such as [0,4095]",
    ),
    "eval.classes": _one_of("all", "present"),
    "augment.aspect": (
        (lambda ends: len(ends) == 2 and 0.01 <= ends[0] <= ends[1] <= 100),
        "a range within [0.01,100]",
    ),
    "augment.hflip augment.vflip augment.color_jitter": _FRACTION,
    "augment.hue": ((lambda turn: 0 <= turn <= 0.5), "between 0 and 0.5"),
    "train.balance": _one_of("none", "weights", "sampling"),
    "checkpoint.best_by": _one_of("top1", "balanced_top1"),
    "model.init": _one_of("torchvision", "fan_in", "mlperf", "mosaic"),
    "mode": _one_of("train", "eval"),
    "device": _one_of("auto", "cuda", "cpu"),
    "precision.min_scale recipe.lr optim.max_grad_norm checkpoint.every_minutes run.time_limit_minutes": _POSITIVE,
    "optim.power optim.backbone_lr_factor ema.half_life_steps data.timeout_seconds": _POSITIVE,
    "train.target_top1": ((lambda percent: 0 < percent <= 100), "a percentage, such as 75.9"),
    "train.patience eval.every_epochs data.rise_steps": _at_least(1),
    "precision.max_scale": ((lambda value: 0 < value <= 2**64), "more than 0 and at most 2^64"),
    "precision.max_skips precision.growth_interval": _at_least(1),
    "data.image_size data.start_size": _at_least(MIN_IMAGE_SIZE, MAX_PIXELS),
    "data.eval_size data.eval_resize": _at_least(8, MAX_PIXELS),
    "data.rise_epochs recipe.rise_epochs": _EPOCH_RANGE,
    "data.holdout": ((lambda share: 0 < share < 1), "more than 0 and less than 1"),
    "data.synthetic.num_classes": _at_least(1, 10**6),
    "data.synthetic.train_images data.synthetic.val_images": _at_least(1, 10**8),
    "data.workers": _at_least(0, 1024),
    "augment.repeats": _at_least(1, 1024),
    "recipe.epochs train.epochs": _at_least(1, MAX_EPOCHS),
    "augment.mixup augment.cutmix optim.bias_weight_decay": _at_least(0),
    "data.max_damaged train.label_smoothing optim.gamma optim.warmup_from optim.decay_to augment.erasing": _FRACTION,
    "recipe.image_size recipe.start_size recipe.eval_size recipe.eval_resize": _at_least(1, MAX_PIXELS),
    "recipe.batch_size train.batch_size train.max_steps": _at_least(1),
    "train.accumulate": ((lambda value: value == "auto" or (type(value) is int and value >= 1)), "1 or more, or auto"),
    "recipe.milestones optim.milestones": _EPOCH_LIST,
    "recipe.warmup_epochs optim.warmup_epochs optim.lr optim.weight_decay optim.norm_weight_decay": _at_least(0),
    "optim.momentum ema.decay model.drop_path train.bce_threshold": _BELOW_ONE,
    "augment.min_area": ((lambda share: 0 < share <= 1), "more than 0 and at most 1"),
    "ema.every_steps audit.every_steps log.every_steps checkpoint.every_steps": _at_least(1),
    "profile.steps": ((lambda steps: len(steps) == 2 and 1 <= steps[0] <= steps[1]), "[FIRST,LAST], such as [20,22]"),
    "run.name": (
        lambda name: name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES and _is_free_folder_name(name),
        f"a name for a new folder, without / and of at most {MAX_NAME_BYTES} bytes",
    ),
    "seed": ((lambda value: 0 <= value < 2**63), "between 0 and 2^63"),
}
_RULES = {key: rule for keys, rule in _RULES_OF_KEYS.items() for key in keys.split()}


def flatten(config: Config | dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in (config if isinstance(config, dict) else dataclasses.asdict(config)).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def types_of_keys(section: type = Config, prefix: str = "") -> dict[str, Any]:
    """Each key's type, whether or not it may also be None."""
    types: dict[str, Any] = {}
    for key, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            types |= types_of_keys(typing.cast(type, kind), f"{prefix}{key}.")
        elif kind is Any:
            types[prefix + key] = type(getattr(section, key))
        else:
            types[prefix + key] = typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
    return types


def path_of(settings: dict[str, Any]) -> str:
    """One word for a run's ops: fused, reference, apex or mixed."""
    choices = {"fused" if value == "auto" else value for key, value in settings.items() if key.startswith("ops.")}
    return "apex" if "apex" in choices else choices.pop() if len(choices) == 1 else "mixed"


def affects_result(key: str) -> bool:
    return key != "seed" and not key.startswith(_HARMLESS)


def settings_of(config: Config | dict[str, Any]) -> dict[str, Any]:
    """The settings that determine a run's result, except the seed."""
    return {key: value for key, value in flatten(config).items() if affects_result(key)}


def is_saved_config(content: Any) -> bool:
    """Whether a YAML file holds every setting, as a run of any release writes them, and not just a user's choice."""
    keys = flatten(content) if isinstance(content, dict) else {}
    return {"recipe.name", "recipe.eval_resize", "run.dir", "deterministic"} <= keys.keys()


def typed(settings: Any) -> Config:
    """From nested dicts. An unknown key is refused, even from `+key=value`, and a missing one gets its default."""
    config = OmegaConf.to_object(OmegaConf.merge(Config, settings))
    assert isinstance(config, Config)
    return config


def settle(config: Config) -> Config:
    """Checks `config` and completes it in place, so that the saved copy says what the run really used."""
    for key, value in flatten(config).items():
        if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):  # OmegaConf lets it pass
            raise UserError(f"{key}={value} is not allowed: it must be a flat list.")
        if isinstance(value, str) and "\0" in value:
            raise UserError(f"{key} is not allowed to hold a NUL character.")
        if value is not None and key in _RULES and not _RULES[key][0](value):
            raise UserError(f"{key}={value} is not allowed: it must be {_RULES[key][1]}.")
        if (largest := _LARGEST.get(type(value))) and value > largest:
            raise UserError(f"{key}={value} is not allowed: it must be at most {largest:.0e}.")
    try:
        parse_policy(config.augment.policy)
    except ValueError as error:
        raise UserError(f"augment.policy={config.augment.policy} is not allowed: {error}") from error
    if config.train.accumulate is None:
        raise UserError("train.accumulate=null is not allowed: it must be 1 or more, or auto.")
    if config.train.accumulate == "auto" and config.mode == "eval":
        config.train.accumulate = 1
    chosen_size = max(config.data.image_size, config.data.eval_size or 0, config.data.eval_resize or 0)
    follow_recipe(config)
    _check_sizes(config, chosen_size)
    _check_combinations(config)
    return config


def _check_sizes(config: Config, chosen_size: int) -> None:
    data = config.data
    # Odd proportions in a recipe would run out of memory at the first evaluation, at a size that nobody typed.
    largest = min(max(_USUAL_PIXELS, 2 * chosen_size), MAX_PIXELS)
    if not (data.eval_size and data.eval_resize and max(data.eval_size, data.eval_resize) <= largest):
        raise UserError(
            f"the recipe's sizes give data.eval_size={data.eval_size} and data.eval_resize={data.eval_resize}. "
            f"Set those two, to between 8 and {MAX_PIXELS:,}."
        )
    if (data.start_size or 0) > data.image_size:
        raise UserError(f"data.start_size={data.start_size} is the first crop size. Make it {data.image_size} or less.")
    if data.eval_resize < data.eval_size and config.mode == "train":  # an evaluation's crop comes with its weights
        raise UserError(
            f"data.eval_resize={data.eval_resize} is smaller than the crop taken from it. "
            f"Raise it to {data.eval_size} or more, or lower data.eval_size."
        )


def _check_data(data: DataConfig, mode: str) -> None:
    reads_files = data.name in ("folder", "imagenet")
    if reads_files and not data.root:
        raise UserError(f"data={data.name} needs to know where the images are. Add data.root=PATH.")
    if data.holdout and data.val_split:
        raise UserError("data.holdout and data.val_split both choose the validation images. Leave one of them out.")
    if (mode, data.name) == ("eval", "demo"):  # the default, which follow_weights replaces
        return
    if data.dataset and data.name != "torchvision":
        raise UserError(f"data.dataset={data.dataset} names one of torchvision's sets. Add data=torchvision.")
    taken = ("root", "dataset", "val_split") if data.name == "torchvision" else ()
    for key in ("root", *KEYS):
        if getattr(data, key) and not reads_files and key not in taken:
            raise UserError(f"data={data.name} does not read data.{key}. To train on your own files, add data=folder.")


def _check_combinations(config: Config) -> None:
    _check_data(config.data, config.mode)
    if config.cuda_graph and (config.ops.optimizer != "fused" or "fused" not in OPTIMIZERS[config.optim.name].forms):
        raise UserError("cuda_graph=true needs ops.optimizer=fused. Leave cuda_graph unset.")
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
    if config.mode == "train" and not config.model.weights and (config.model.freeze_backbone or config.model.use_ema):
        raise UserError("model.freeze_backbone and model.use_ema need weights to start from. Add model.weights=PATH.")
    if config.model.weights_prefix is not None and not config.model.weights:
        raise UserError("model.weights_prefix chooses a network inside a file. Add model.weights=PATH.")
    if config.model.classes is not None and not config.model.weights:
        raise UserError("model.classes names the outputs of trained weights. Add model.weights=PATH.")
    if config.train.balance == "weights" and (config.train.loss != "cross_entropy" or config.ops.loss == "apex"):
        raise UserError("train.balance=weights needs a cross-entropy that is not apex's. Use train.balance=sampling.")
    if config.eval.classes != "all" and config.mode == "train":
        raise UserError(f"eval.classes={config.eval.classes} is for mode=eval. A run validates over all its classes.")
    if config.run.dry and config.mode == "eval":
        raise UserError("--dry-run describes a training run, so mode=eval does not go with it.")
    if config.optim.nesterov and config.optim.momentum == 0:
        raise UserError("optim.nesterov=true needs momentum. Set optim.momentum above 0.")
    if config.optim.decoupled_decay and config.optim.name in ("lars", "lamb"):
        raise UserError(f"{config.optim.name}'s decay is part of its trust ratio. Set optim.decoupled_decay=false.")
    if config.ema.decay is not None and config.ema.half_life_steps is not None:
        raise UserError("ema.decay and ema.half_life_steps both set the average's rate. Set one of them to null.")

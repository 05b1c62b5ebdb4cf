"""Checks a config, and works out the values that it leaves unset."""

from typing import Any

from halfstep.data.augment.policy_names import parse_policy
from halfstep.data.location import refuse_url
from halfstep.engine.config import MAX_PIXELS, Config, DataConfig, DistillConfig
from halfstep.engine.config.keys import SETTINGS, flatten, updated
from halfstep.engine.config.recipe import follow_recipe
from halfstep.engine.runtime.errors import UserError

_USUAL_PIXELS = 1024
_LARGEST: dict[type, float] = {int: 2**63 - 1, float: 1e38}  # that a tensor holds
_FOR_PUBLIC_SETS = ("root", "dataset", "val_split")
_FOR_TABLES = ("labels", "image_column", "label_column", "split_column", "encoding")


def settle(config: Config) -> Config:
    """The config checked and completed, so that the saved copy says what the run really used."""
    for key, value in flatten(config).items():
        _check_value(key, value)
    try:
        parse_policy(config.augment.policy)
    except ValueError as error:
        raise UserError(f"augment.policy={config.augment.policy} is not allowed: {error}") from error
    if config.train.accumulate is None:
        raise UserError("train.accumulate=null is not allowed: it must be 1 or more, or auto.")
    if config.train.accumulate == "auto" and config.mode == "eval":
        config = updated(config, {"train.accumulate": 1})
    chosen_size = max(config.data.image_size, config.data.eval_size or 0, config.data.eval_resize or 0)
    config = follow_recipe(config)
    _check_sizes(config, chosen_size)
    _check_data(config.data, config.mode)
    _check_model(config)
    _check_combinations(config)
    return config


def _check_value(key: str, value: Any) -> None:
    if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):  # OmegaConf lets it pass
        raise UserError(f"{key}={value} is not allowed: it must be a flat list.")
    if isinstance(value, str) and "\0" in value:
        raise UserError(f"{key} is not allowed to hold a NUL character.")
    rule, largest = SETTINGS[key].rule, _LARGEST.get(type(value))
    if rule and value is not None and not rule.allows(value):
        raise UserError(f"{key}={value} is not allowed: it must be {rule.wanted}.")
    if largest and value > largest:
        raise UserError(f"{key}={value} is not allowed: it must be at most {largest:.0e}.")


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
    if config.augment.padding >= (data.start_size or data.image_size):
        raise UserError(
            f"augment.padding={config.augment.padding} could move all of a {data.start_size} px crop out of view. "
            "Lower it: an eighth of the crop is usual."
        )
    if data.eval_resize < data.eval_size and config.mode == "train":  # an evaluation's crop comes with its weights
        raise UserError(
            f"data.eval_resize={data.eval_resize} is smaller than the crop taken from it. "
            f"Raise it to {data.eval_size} or more, or lower data.eval_size."
        )


def _check_data(data: DataConfig, mode: str) -> None:
    refuse_url(data.root or "")
    reads_files = data.name in ("folder", "imagenet")
    if reads_files and not data.root:
        raise UserError(f"data={data.name} needs to know where the images are. Add data.root=PATH.")
    if data.holdout and data.val_split:
        raise UserError("data.holdout and data.val_split both choose the validation images. Leave one of them out.")
    if (mode, data.name) == ("eval", "demo"):  # the default, which follow_weights replaces
        return
    if data.dataset and data.name != "torchvision":
        raise UserError(f"data.dataset={data.dataset} names one of torchvision's sets. Add data=torchvision.")
    taken = _FOR_PUBLIC_SETS if data.name == "torchvision" else ()
    for key in (*_FOR_PUBLIC_SETS, *_FOR_TABLES):
        if getattr(data, key) and not reads_files and key not in taken:
            raise UserError(f"data={data.name} does not read data.{key}. To train on your own files, add data=folder.")


def _check_model(config: Config) -> None:
    model = config.model
    if model.name != "timm":
        if model.arch:
            raise UserError(f"model.arch={model.arch} names one of timm's models. Add model=timm.")
        return
    if not model.arch:
        raise UserError(
            "model=timm needs a name, such as model.arch=resnet50d. Without model=, model.weights gives it."
        )
    if model.stem == "small":
        raise UserError("model.stem=small, which recipe=cifar sets, is not for timm's models. Add model.stem=standard.")
    if config.train.sync_batch_norm:
        raise UserError("train.sync_batch_norm works only with halfstep's own models. Leave it unset with timm's.")


def _check_combinations(config: Config) -> None:
    if config.cuda_graph and config.ops.optimizer != "fused":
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
    if config.distill != DistillConfig() and not config.distill.teacher:
        raise UserError(
            "distill.weight and distill.temperature need a network to learn from. Add distill.teacher=PATH."
        )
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

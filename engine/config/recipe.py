"""Fits a published recipe to this run's batch size, length and image size, wherever the user has set nothing."""

import math
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from halfstep.engine.config import MIN_IMAGE_SIZE, AugmentConfig, Config, DataConfig, RecipeConfig
from halfstep.engine.config.keys import updated
from halfstep.engine.runtime.text import counted

LARGE_BATCH_WARMUP = 5  # in epochs, at the recipe's own run length (Goyal et al., 2017)


def follow_recipe(config: Config) -> Config:
    recipe, data = config.recipe, config.data
    start_size = round(data.image_size * (recipe.start_size or recipe.image_size) / recipe.image_size)
    config = _where_unset(
        config,
        {
            "optim.lr": scaled_lr(config),
            "optim.max_grad_norm": 1.0 if config.optim.name == "lamb" else None,  # clipping is part of its rule
            "data.start_size": max(MIN_IMAGE_SIZE, start_size),
            "data.eval_size": round(data.image_size * recipe.eval_size / recipe.image_size),
        },
    )
    # These follow from the ones above.
    resize = default_resize(recipe, config.data.eval_size or 0, data.fit)
    return _where_unset(config, {"data.eval_resize": resize, **stretched_schedule(config, config.train.epochs)})


def left_to_run(config: Config, given: Collection[str]) -> list[str]:
    """The keys that are settled only once the data and the weights are open."""
    return left_to_weights(config, given) + _following_the_run(config, given)


def _following_the_run(config: Config, given: Collection[str]) -> list[str]:
    recipe, keys = config.recipe, []
    if recipe.min_steps and config.train.epochs == recipe.epochs and not {"train.epochs", "recipe.epochs"} & {*given}:
        keys += ["train.epochs", "eval.every_epochs", *stretched_schedule(config, recipe.epochs)]
    if recipe.weight_rms and config.model.weights:
        keys.append("optim.lr")
    return [key for key in keys if key not in given]


def follow_run(config: Config, given: Collection[str], images: int) -> Config:
    """Fits the recipe to the number of training images, and to the size of the initial weights."""
    recipe, steps_per_epoch = config.recipe, max(1, images // config.train.batch_size)
    epochs = max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch))
    values = {
        "train.epochs": epochs,
        "eval.every_epochs": math.ceil(config.eval.every_epochs * epochs / recipe.epochs),  # as many evaluations
        "optim.lr": scaled_lr(config),
        **stretched_schedule(config, epochs),
    }
    return updated(config, {key: values[key] for key in _following_the_run(config, given)})


def _where_unset(config: Config, values: dict[str, Any]) -> Config:
    return updated(config, {key: value for key, value in values.items() if attrgetter(key)(config) is None})


def default_resize(recipe: RecipeConfig, eval_size: int, fit: str) -> int:
    """`squash` and `pad` are chosen to keep the whole image, so they leave no margin to crop."""
    return round(eval_size * recipe.eval_resize / recipe.eval_size) if fit == "crop" else eval_size


def left_to_weights(config: Config, given: Collection[str]) -> list[str]:
    """The keys that `model.weights` decides: those that are not `given`, and that no group has changed."""
    if not config.model.weights:
        return []
    data, recipe = config.data, config.recipe
    defaults: dict[str, Any] = {
        "model.use_ema": False,
        "data.fit": DataConfig.fit,
        "data.interpolation": DataConfig.interpolation,
        "augment.interpolation": data.interpolation,
        "data.eval_resize": default_resize(recipe, data.eval_size or 0, data.fit),
    }
    if recipe.name == "finetune":  # the other recipes were published with their sizes and augmentation
        defaults |= {
            "data.image_size": RecipeConfig.image_size,
            "data.start_size": data.image_size,
            "data.eval_size": data.image_size,
            "augment.hflip": AugmentConfig.hflip,
            "augment.aspect": AugmentConfig().aspect,
            "augment.min_area": config.augment.min_area,
        }
    chosen = {key.replace("recipe.", "data.") for key in given}  # recipe.image_size sets data.image_size
    keys = [key for key, default in defaults.items() if key not in chosen and attrgetter(key)(config) == default]
    if not config.model.is_chosen(given):
        keys += ["model.name", "model.arch", "model.stem"]
    if recipe.weight_rms and config.model.weight_rms is None:
        keys.append("model.weight_rms")
    return keys + [key for key in ("data.mean", "data.std", "data.value_range") if attrgetter(key)(config) is None]


def scaled_lr(config: Config) -> float:
    ratio = config.train.batch_size / config.recipe.batch_size
    factor = ratio if config.optim.name == "sgd" else math.sqrt(ratio)  # the others' updates are normalised
    if config.recipe.weight_rms and config.model.weight_rms:
        factor *= config.model.weight_rms / config.recipe.weight_rms
    return round(config.recipe.lr * factor, 15)


def needs_warmup(config: Config) -> bool:
    """Whether a larger batch has raised the learning rate of a recipe that has no warm-up."""
    recipe, lr = config.recipe, config.optim.lr or 0
    return recipe.warmup_epochs == 0 and config.train.batch_size > recipe.batch_size and lr > recipe.lr


def stretched_schedule(config: Config, epochs: int) -> dict[str, Any]:
    """The settings, counted in epochs, that the recipe gives a run of this length."""
    recipe = config.recipe
    warmup = LARGE_BATCH_WARMUP if needs_warmup(config) else recipe.warmup_epochs
    return {
        "optim.warmup_epochs": warmup * epochs / recipe.epochs,
        "optim.milestones": [epoch * epochs / recipe.epochs for epoch in recipe.milestones],
        "data.rise_epochs": [epoch * epochs / recipe.epochs for epoch in recipe.rise_epochs],
    }


def describe_rate(config: Config) -> str:
    optim, recipe = config.optim, config.recipe
    text = f"{optim.lr:g} with {optim.name}, {optim.schedule} schedule over {counted(config.train.epochs, 'epoch')}"
    if optim.schedule == "step" and (drops := [f"{epoch:.3g}" for epoch in optim.milestones or ()]):
        text += f", ×{optim.gamma:g} at epoch {' and '.join(drops)}"
    if optim.lr == scaled_lr(config) != recipe.lr:
        text += f", rescaled from recipe={recipe.name}'s {recipe.lr:g} at batch {recipe.batch_size}"
        if recipe.weight_rms and config.model.weight_rms:
            text += f" for weights of size {recipe.weight_rms:g} (these have {config.model.weight_rms:g})"
    if optim.warmup_epochs:
        text += f", warm-up for {optim.warmup_epochs:.3g} epochs"
        if needs_warmup(config):
            text += " because of the larger batch"
    return text

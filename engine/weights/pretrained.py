"""Starts a training run from `model.weights`."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import MIN_IMAGE_SIZE, OWN_MODEL, Config
from halfstep.engine.config.checks import settle
from halfstep.engine.config.keys import flatten, typed, updated
from halfstep.engine.config.recipe import default_resize
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights.classes import UnclearClasses, match_classes
from halfstep.engine.weights.sources import Weights, weights_of
from halfstep.models.weights import load_into


def follow_initial_weights(
    config: Config, given: Collection[str], keys: Collection[str], saved: Checkpoint | None, world: DistributedContext
) -> tuple[Config, Weights | None]:
    """`config` with what the weights bring for `keys`, and those weights. All ranks call this together.

    A resumed run takes the values that it began with. It reads the weights only if this command leaves them a key that
    the first one set itself, so that the value is the one that a new run would have.
    """
    dropped = sorted(set(keys) - set(saved["inputs"].get("left_to_weights", keys))) if saved else []
    if saved and not dropped:
        stored = flatten(typed(saved["config"]))
        return updated(config, {key: stored[key] for key in keys}), None
    if not config.model.weights:
        if config.recipe.name == "finetune" and not config.model.name.startswith(OWN_MODEL):
            raise UserError(
                "recipe=finetune needs weights to start from. Add model.weights=PATH, or public ones such as "
                "model.weights=hf:timm/resnet50.a1_in1k. To train from scratch, choose another recipe."
            )
        return config, None
    try:
        weights = world.on_main(lambda: weights_of(config, given))
    except UserError as error:
        if not dropped:
            raise
        advice = f"To resume without the weights, give {', '.join(dropped)} as the run's first command did."
        raise UserError(f"{error}\n{advice}") from error
    return settle(_with_settings_of(weights, config, keys)), None if saved else weights


def with_architecture_of_weights(config: Config, given: Collection[str], world: DistributedContext) -> Config:
    if not config.model.weights or config.model.is_chosen(given):
        return config
    architecture = world.on_main(lambda: weights_of(config, given).architecture)
    return updated(config, config.model.settings_for(architecture))


def _with_settings_of(weights: Weights, config: Config, keys: Collection[str]) -> Config:
    def taking(config: Config, values: dict[str, Any]) -> Config:
        return updated(config, {key: value for key, value in values.items() if key in keys})

    config = taking(config, {"model.use_ema": weights.is_ema, **config.model.settings_for(weights.architecture)})
    config, theirs = taking(config, {"model.weight_rms": weights.typical_rms()}), weights.preprocessing
    if theirs is None:
        return config
    config = taking(
        config,
        {
            "data.fit": theirs.fit,
            "data.interpolation": theirs.interpolation,
            "data.image_size": max(MIN_IMAGE_SIZE, theirs.size),
            "data.mean": None if theirs.mean == MEAN else list(theirs.mean),
            "data.std": None if theirs.std == STD else list(theirs.std),
            "data.value_range": list(theirs.value_range) if theirs.value_range else None,
        },
    )
    # These derive from the settings above, whether those are the weights' or the user's.
    size, interpolation = config.data.image_size, config.data.interpolation
    config = taking(config, {"augment.interpolation": interpolation, "data.start_size": size, "data.eval_size": size})
    data = config.data
    assert data.eval_size
    if config.recipe.name == "finetune" and data.fit == theirs.fit:
        values: dict[str, Any] = {"data.eval_resize": round(data.eval_size * theirs.resize / theirs.size)}
    else:
        values = {"data.eval_resize": default_resize(config.recipe, data.eval_size, data.fit)}
    if weights.run:  # a run that ruled out flips or small crops did so because they change its labels
        augment = typed(weights.run["config"]).augment
        values["augment.hflip"] = augment.hflip
        values["augment.aspect"] = augment.aspect
        values["augment.min_area"] = max(augment.min_area, config.augment.min_area)
    return taking(config, values)


def load_for_training(
    model: nn.Module, weights: Weights, classes: list[str], fit_classifier: Callable[[], int] | None = None
) -> str:
    """Loads the weights into a freshly built model, and returns a line for the run's header.

    `fit_classifier` is called if the classifier is new, and returns the number of images that it used.
    """
    rows, remark = _classifier_rows(weights, classes)
    load_into(model, weights.with_outputs(rows or []).state)
    if not rows and fit_classifier:
        images = fit_classifier()
        remark += f", fitted to the features of {images:,} images" if images else ", of a kind that cannot be fitted"
    if weights.preprocessing:
        remark += f"; its input is {weights.preprocessing}"
    return f"{weights.origin}, {remark}"


def _classifier_rows(weights: Weights, classes: list[str]) -> tuple[list[int] | None, str]:
    """Each class's row in the pretrained classifier, or None if that cannot be reused, and a remark that says why."""
    if weights.num_classes != len(classes):
        had = f"{weights.num_classes:,}" if weights.num_classes else "none"
        return None, f"with a new classifier for {len(classes):,} classes (it had {had})"
    try:
        match = match_classes(weights, classes)
    except UnclearClasses:
        return None, "with a new classifier: the data's names do not say which of ImageNet's classes each is"
    if match is None:
        cause = "have other names than the data's" if weights.classes else "are unnamed (model.classes names them)"
        return None, f"with a new classifier: its {len(classes):,} classes {cause}"
    remark = "with its classifier"
    if match.outputs != sorted(match.outputs):
        remark += " reordered by class name"
    return match.outputs, f"{remark} ({match.remark})" if match.remark else remark

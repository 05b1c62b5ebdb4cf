"""Starts a training run from `model.weights`."""

from collections.abc import Collection
from typing import Any

from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import MIN_IMAGE_SIZE, default_resize, left_to_weights
from halfstep.engine.config.settings import flatten, settle, typed
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights.classes import UnclearClasses, match_classes
from halfstep.engine.weights.sources import Weights, weights_of
from halfstep.models import ResNet
from halfstep.models.weights import CLASSIFIER, load_into


def follow_initial_weights(
    config: Config, given: Collection[str], saved: Checkpoint | None, world: DistributedContext
) -> Weights | None:
    """Completes `config` with what the weights bring, and returns them. All ranks call this together.

    A resumed run takes the values that it began with, and does not read the weights.
    """
    keys = left_to_weights(config, given)
    if saved:
        stored = flatten(typed(saved["config"]))
        _assign(config, {key: stored[key] for key in keys})
        return None
    if not config.model.weights:
        if config.recipe.name == "finetune" and not config.model.name.startswith("custom "):
            raise UserError(
                "recipe=finetune needs weights to start from. Add model.weights=PATH, or public ones such as "
                "model=resnet50 model.weights=hf:timm/resnet50.a1_in1k. To train from scratch, choose another recipe."
            )
        return None
    weights = world.on_main(lambda: weights_of(config.model, given, config.model.name))
    _take_settings(config, keys, weights)
    settle(config)
    return weights


def _take_settings(config: Config, keys: Collection[str], weights: Weights) -> None:
    def take(values: dict[str, Any]) -> None:
        _assign(config, {key: value for key, value in values.items() if key in keys})

    take({"model.use_ema": weights.is_ema})
    data, theirs = config.data, weights.preprocessing
    if theirs is None:
        return
    take(
        {
            "data.fit": theirs.fit,
            "data.interpolation": theirs.interpolation,
            "data.image_size": max(MIN_IMAGE_SIZE, theirs.size),
            "data.mean": None if theirs.mean == MEAN else list(theirs.mean),
            "data.std": None if theirs.std == STD else list(theirs.std),
            "data.value_range": list(theirs.value_range) if theirs.value_range else None,
        }
    )
    # These derive from the settings above, whether those are the weights' or the user's.
    take({"augment.interpolation": data.interpolation})
    take({"data.start_size": data.image_size, "data.eval_size": data.image_size})
    assert data.eval_size
    if config.recipe.name == "finetune" and data.fit == theirs.fit:
        take({"data.eval_resize": round(data.eval_size * theirs.resize / theirs.size)})
    else:
        take({"data.eval_resize": default_resize(config.recipe, data.eval_size, data.fit)})
    if weights.run:  # a run that ruled out flips or small crops did so because they change its labels
        augment = typed(weights.run["config"]).augment
        take(
            {
                "augment.hflip": augment.hflip,
                "augment.aspect": augment.aspect,
                "augment.min_area": max(augment.min_area, config.augment.min_area),
            }
        )


def _assign(config: Config, values: dict[str, Any]) -> None:
    for key, value in values.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)


def load_for_training(model: ResNet, weights: Weights, classes: list[str]) -> str:
    """Loads the weights into a freshly built model, and returns a line for the run's header."""
    rows, remark = _classifier_rows(weights, classes)
    backbone = {key: value for key, value in weights.state.items() if key not in CLASSIFIER}
    load_into(model, backbone | ({key: weights.state[key][rows] for key in CLASSIFIER} if rows else {}))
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
    order = " reordered by class name" * (match.outputs != sorted(match.outputs))
    return match.outputs, f"with its classifier{order}" + f" ({match.remark})" * bool(match.remark)

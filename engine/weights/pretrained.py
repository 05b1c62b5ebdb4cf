"""Starts a training run from `model.weights`."""

import sys
from functools import partial

from halfstep.data.augment import MEAN, STD
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import DataConfig, ModelConfig
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.weights import Preprocessing, Weights, open_weights
from halfstep.engine.weights.classes import UnclearClasses, match_classes
from halfstep.models import ResNet
from halfstep.models.weights import CLASSIFIER, load_into


def follow_normalisation(
    data: DataConfig, model: ModelConfig, saved: Checkpoint | None, world: DistributedContext
) -> None:
    """Gives an unset `data.mean`, `data.std` or `data.value_range` the weights' value, unless that is ImageNet's.

    A resumed run takes what it was trained with, and does not read the weights. All ranks call this together.
    """
    if not (source := model.weights) or (data.mean and data.std and data.value_range):
        return
    if saved:
        mean, std, ends = map(saved["config"]["data"].get, ("mean", "std", "value_range"))
    else:
        read = partial(open_weights, source, architecture=model.name, ema=model.use_ema, prefix=model.weights_prefix)
        theirs = world.on_main(lambda: read().preprocessing) or Preprocessing()
        mean, std = (None if own == usual else list(own) for own, usual in ((theirs.mean, MEAN), (theirs.std, STD)))
        ends = list(theirs.value_range) if theirs.value_range else None
    data.mean, data.std, data.value_range = data.mean or mean, data.std or std, data.value_range or ends


def load_for_training(model: ResNet, config: ModelConfig, classes: list[str]) -> str:
    """Loads the weights into a freshly built model, and returns a line for the run's header."""
    assert config.weights
    weights = open_weights(config.weights, architecture=config.name, ema=config.use_ema, prefix=config.weights_prefix)
    rows, remark = _classifier_rows(weights, classes)
    backbone = {key: value for key, value in weights.state.items() if key not in CLASSIFIER}
    load_into(model, backbone | ({key: weights.state[key][rows] for key in CLASSIFIER} if rows else {}))
    if (theirs := weights.preprocessing) and (theirs.mean, theirs.std) != (MEAN, STD):
        remark += f"; data.mean and data.std default to its {list(theirs.mean)} and {list(theirs.std)}"
    if theirs and theirs.value_range:
        remark += f"; data.value_range defaults to its {list(theirs.value_range)}"
    if theirs and theirs.fit != "crop":
        remark += f"; data.fit={theirs.fit} matches it"
    return f"{weights.origin}, {remark}"


def _classifier_rows(weights: Weights, classes: list[str]) -> tuple[list[int] | None, str]:
    """Each class's row in the pretrained classifier, or None if that cannot be reused, and a remark that says why."""
    if weights.num_classes != len(classes):
        had = f"{weights.num_classes:,}" if weights.num_classes else "none"
        return None, f"with a new classifier for {len(classes):,} classes (it had {had})"
    try:
        match = match_classes(weights, classes)
    except UnclearClasses as error:
        print(f"warning: the pretrained classifier is not kept, because {error}", file=sys.stderr)
        match = None
    if match is None:
        return None, f"with a new classifier: its {len(classes):,} classes have other names than the data's"
    if match.warning:
        print(f"warning: {match.warning}", file=sys.stderr)
    order = " reordered by class name" * (match.outputs != sorted(match.outputs))
    return match.outputs, f"with its classifier{order}" + f" ({match.remark})" * bool(match.remark)

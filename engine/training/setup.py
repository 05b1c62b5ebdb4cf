"""Settles a run's config before anything is built: by its data, its checkpoint and its initial weights."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.checkpoints.resume import resumed_config, without_newer_settings
from halfstep.engine.config import Config
from halfstep.engine.config.keys import updated
from halfstep.engine.config.recipe import follow_run, left_to_weights
from halfstep.engine.config.schedule import rising_sizes
from halfstep.engine.job import SAME_COPY
from halfstep.engine.loading.datasets import Dataset, open_dataset, value_range_of, with_transforms
from halfstep.engine.loading.loaders import train_sampler
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.network import timm_network
from halfstep.engine.training.own_parts import SPLIT_ADVICE, OwnParts, dataset_of, follow_datasets
from halfstep.engine.weights import Weights
from halfstep.engine.weights.architectures import architecture_in, check_sizes
from halfstep.engine.weights.pretrained import follow_initial_weights
from halfstep.engine.weights.seen import without_seen
from halfstep.engine.weights.teacher import open_teacher


class Start(NamedTuple):
    config: Config
    data: Dataset  # without the validation images that the weights or the teacher were trained on
    saved: Checkpoint | None  # to resume from
    weights: Weights | None  # to begin with
    teacher: Weights | None
    left_to_weights: Sequence[str] = ()  # the keys that this command lets `model.weights` decide


def open_data(config: Config, parts: OwnParts, world: DistributedContext) -> tuple[Config, Dataset]:
    """Also checks that every rank has the same data, and that the batch suits it."""

    def on_this_rank() -> tuple[Config, Dataset]:
        if parts.has_data:
            followed = follow_datasets(config, parts)
            data = dataset_of(parts, followed.data, followed.augment, needs_labels=config.train.balance != "none")
        else:
            data = open_dataset(config.data, config.augment, pinned=world.device.type == "cuda")
            followed = updated(config, {"data.value_range": data.value_range})  # so that weights carry a pack's range
        train_sampler(len(data.train), config.augment, config.train, config.seed, world)
        return followed, data

    followed, data = world.on_all(on_this_rank)
    world.check_same("datasets", data.facts(), SPLIT_ADVICE if parts.has_data else SAME_COPY)
    return followed, data


def settle_start(
    config: Config, given: Collection[str], data: Dataset, saved: Checkpoint | None, world: DistributedContext
) -> Start:
    """`given` has the keys that the user has set. All ranks call this together."""
    is_range_given = bool(config.data.value_range)  # the user's or a pack's, before any weights bring theirs
    if saved:
        config = without_newer_settings(config, given, saved)
    undecided = left_to_weights(config, given)
    config, weights = follow_initial_weights(config, given, undecided, saved, world)
    config = follow_run(config, given, len(data.train))
    world.on_main(lambda: _check_timm_model(config, weights))
    if saved:
        config = resumed_config(config, given, data, saved)
    else:
        found = world.on_all(lambda: value_range_of(data, config.data.value_range, is_given=is_range_given))
        config = updated(config, {"data.value_range": found})
    transformed = with_transforms(data, config.data, config.augment)
    teacher = world.on_main(lambda: open_teacher(config, data.classes)) if config.distill.teacher else None
    unseen = without_seen(transformed, config.data, [each for each in (weights, teacher) if each], saved, world)
    return Start(config, unseen, saved, weights, teacher, undecided)


def _check_timm_model(config: Config, weights: Weights | None) -> None:
    """That timm has the model, and that it takes every size of the run."""
    if config.model.name != "timm":
        return
    data = config.data
    architecture, sizes = architecture_in(config.model), [*rising_sizes(data), data.image_size, data.eval_size or 0]
    check_sizes(timm_network(config.model, 1, data.image_size), architecture, sizes)
    if weights:
        weights.require_sizes([data.image_size])

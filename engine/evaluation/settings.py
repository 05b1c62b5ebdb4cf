"""An evaluation's settings: the command line wins, then the weights' metadata, then the defaults."""

from collections.abc import Collection, Iterable
from typing import Any

from halfstep.data.images.deep import as_range
from halfstep.engine.config import Config, DataConfig
from halfstep.engine.config.keys import typed, updated
from halfstep.engine.config.recipe import default_resize, follow_recipe
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Preprocessing, Weights

DEFAULT_BATCH = 64  # per rank, for weights that record no batch size. The recipes' batches are meant for whole nodes.


def given_keys(overrides: Iterable[str]) -> set[str]:
    keys = {override.partition("=")[0].strip("+~ ") for override in overrides}
    if "experiment" in keys:
        keys |= {"model", "data", "precision"}
    return keys | {key.removesuffix(".name") for key in keys}


def follow_weights(config: Config, weights: Weights, given: Collection[str], ranks: int) -> Config:
    """Completes `config`, so that the saved copy says what the evaluation really used."""
    config = updated(config, config.model.settings_for(weights.architecture) | {"model.use_ema": weights.is_ema})
    trained, batch = typed(weights.run["config"]) if weights.run else None, DEFAULT_BATCH
    if config.data.name == "demo" and config.data.root:
        config = _reading_root(config, trained, given)
    elif trained and "data" not in given and "data.root" not in given:
        dataset = config.data.dataset or trained.data.dataset
        config = updated(
            config, {"data.name": trained.data.name, "data.root": trained.data.root, "data.dataset": dataset}
        )
    if weights.run and trained:
        config = _following_run(config, trained, given)
        # Kernels are chosen by shape, so another batch size may round a near-tie the other way.
        if ranks_trained_on := len(weights.run.get("rank_statistics", ())):  # a slimmed checkpoint has none
            batch = trained.train.batch_size // (trained.train.accumulate * ranks_trained_on)
    config = _unless_given(config, given, {"train.batch_size": batch * ranks * config.train.accumulate})
    if weights.preprocessing:
        config = _following_sizes(config, weights.preprocessing, trained, given)
    return _following_colours(config, weights.preprocessing or Preprocessing(), given)


def preprocessing_of(data: DataConfig, weights: Weights) -> Preprocessing:
    """For a config that has followed the weights."""
    assert data.eval_size
    assert data.eval_resize
    assert data.mean
    assert data.std
    if data.eval_resize < data.eval_size:
        raise UserError(
            f"data.eval_resize={data.eval_resize} is smaller than the crop of {data.eval_size}. "
            "Raise it, or lower data.eval_size."
        )
    return Preprocessing(
        data.eval_size,
        data.eval_resize,
        data.interpolation,
        tuple(data.mean),
        tuple(data.std),
        data.fit,
        as_range(data.value_range),
        (weights.preprocessing or Preprocessing()).round_down,
    )


def _unless_given(config: Config, given: Collection[str], values: dict[str, Any]) -> Config:
    return updated(config, {key: value for key, value in values.items() if key not in given})


def _reading_root(config: Config, trained: Config | None, given: Collection[str]) -> Config:
    """`data.root` alone stands for data=folder, or for the run's data=imagenet. It undoes the default data=demo."""
    if "data" in given:
        raise UserError(f"data=demo does not read data.root. To evaluate on {config.data.root}, leave it out.")
    name = "imagenet" if trained and trained.data.name == "imagenet" else "folder"
    values: dict[str, Any] = {"data.name": name, "data.exif_orientation": name == "folder"}
    if "data.image_size" not in given:
        values["data.image_size"] = config.recipe.image_size
        values |= dict.fromkeys(("data.start_size", "data.eval_size", "data.eval_resize"))
    return follow_recipe(_unless_given(config, given, values))


def _following_run(config: Config, trained: Config, given: Collection[str]) -> Config:
    values: dict[str, Any] = {"precision": trained.precision}
    if not any(key.startswith("data.synthetic") for key in given):
        values["data.synthetic"] = trained.data.synthetic
    if config.data.name == trained.data.name:
        values["data.exif_orientation"] = trained.data.exif_orientation
    return _unless_given(config, given, values)


def _following_sizes(config: Config, theirs: Preprocessing, trained: Config | None, given: Collection[str]) -> Config:
    # Passing the run's own training size must not override its evaluation size, which may differ.
    is_resized = "data.image_size" in given and not (trained and trained.data.image_size == config.data.image_size)
    size = config.data.image_size if is_resized else theirs.size
    values = {"data.eval_size": size, "data.fit": theirs.fit, "data.interpolation": theirs.interpolation}
    config = _unless_given(config, given, values)
    data = config.data
    assert data.eval_size
    if data.fit == theirs.fit:  # their margin goes with their fit
        resize = round(data.eval_size * theirs.resize / theirs.size)
    else:
        resize = default_resize(config.recipe, data.eval_size, data.fit)
    return _unless_given(config, given, {"data.eval_resize": resize})


def _following_colours(config: Config, theirs: Preprocessing, given: Collection[str]) -> Config:
    data = config.data
    config = updated(config, {"data.mean": data.mean or list(theirs.mean), "data.std": data.std or list(theirs.std)})
    if theirs.value_range and not data.value_range:
        return _unless_given(config, given, {"data.value_range": list(theirs.value_range)})
    return config

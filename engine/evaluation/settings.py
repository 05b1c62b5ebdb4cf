"""An evaluation's settings: the command line wins, then the weights' metadata, then the defaults."""

from collections.abc import Collection, Iterable

from halfstep.data.images.deep import as_range
from halfstep.engine.config import Config
from halfstep.engine.config.recipe import default_resize, follow_recipe
from halfstep.engine.config.settings import typed
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Preprocessing, Weights

DEFAULT_BATCH = 64  # per rank, for weights that record no batch size. The recipes' batches are meant for whole nodes.


def given_keys(overrides: Iterable[str]) -> set[str]:
    keys = {override.partition("=")[0].strip("+~ ") for override in overrides}
    if "experiment" in keys:
        keys |= {"model", "data", "precision"}
    return keys | {key.removesuffix(".name") for key in keys}


def follow_weights(config: Config, weights: Weights, given: Collection[str], ranks: int) -> Preprocessing:
    """Completes `config` in place, so that the saved copy says what the evaluation really used."""
    config.model.name, config.model.use_ema = weights.architecture, weights.is_ema
    trained, batch = typed(weights.run["config"]) if weights.run else None, DEFAULT_BATCH
    if config.data.name == "demo" and config.data.root:
        _read_root(config, trained, given)
    elif trained and "data" not in given and "data.root" not in given:
        config.data.name, config.data.root = trained.data.name, trained.data.root
        config.data.dataset = config.data.dataset or trained.data.dataset
    if weights.run and trained:
        _follow_run(config, trained, given)
        # Kernels are chosen by shape, so another batch size may round a near-tie the other way.
        if ranks_trained_on := len(weights.run.get("rank_statistics", ())):  # a slimmed checkpoint has none
            batch = trained.train.batch_size // (trained.train.accumulate * ranks_trained_on)
    if "train.batch_size" not in given:
        config.train.batch_size = batch * ranks * config.train.accumulate
    return _follow_preprocessing(config, weights.preprocessing, trained, given)


def _read_root(config: Config, trained: Config | None, given: Collection[str]) -> None:
    """`data.root` alone stands for data=folder, or for the run's data=imagenet. It undoes the default data=demo."""
    data = config.data
    if "data" in given:
        raise UserError(f"data=demo does not read data.root. To evaluate on {data.root}, leave it out.")
    data.name = "imagenet" if trained and trained.data.name == "imagenet" else "folder"
    if "data.exif_orientation" not in given:
        data.exif_orientation = data.name == "folder"
    if "data.image_size" not in given:
        data.image_size = config.recipe.image_size
        for size in ("start_size", "eval_size", "eval_resize"):
            if f"data.{size}" not in given:
                setattr(data, size, None)
        follow_recipe(config)


def _follow_run(config: Config, trained: Config, given: Collection[str]) -> None:
    if "precision" not in given:
        config.precision = trained.precision
    if not any(key.startswith("data.synthetic") for key in given):
        config.data.synthetic = trained.data.synthetic
    if "data.exif_orientation" not in given and config.data.name == trained.data.name:
        config.data.exif_orientation = trained.data.exif_orientation


def _follow_preprocessing(
    config: Config, theirs: Preprocessing | None, trained: Config | None, given: Collection[str]
) -> Preprocessing:
    data = config.data
    assert data.eval_size
    assert data.eval_resize
    if theirs and "data.eval_size" not in given:
        # Passing the run's own training size must not override its evaluation size, which may differ.
        is_resized = "data.image_size" in given and not (trained and trained.data.image_size == data.image_size)
        data.eval_size = data.image_size if is_resized else theirs.size
    if theirs and "data.fit" not in given:
        data.fit = theirs.fit
    if theirs and "data.eval_resize" not in given:  # their margin goes with their fit
        in_proportion = round(data.eval_size * theirs.resize / theirs.size)
        usual = default_resize(config.recipe, data.eval_size, data.fit)
        data.eval_resize = in_proportion if data.fit == theirs.fit else usual
    if data.eval_resize < data.eval_size:
        raise UserError(
            f"data.eval_resize={data.eval_resize} is smaller than the crop of {data.eval_size}. "
            "Raise it, or lower data.eval_size."
        )
    if theirs and "data.interpolation" not in given:
        data.interpolation = theirs.interpolation
    stated = theirs or Preprocessing()
    data.mean, data.std = data.mean or list(stated.mean), data.std or list(stated.std)
    if stated.value_range and not data.value_range and "data.value_range" not in given:
        data.value_range = list(stated.value_range)
    ends = as_range(data.value_range)
    return Preprocessing(
        data.eval_size,
        data.eval_resize,
        data.interpolation,
        tuple(data.mean),
        tuple(data.std),
        data.fit,
        ends,
        stated.round_down,
    )

import re
from dataclasses import FrozenInstanceError

import pytest

from halfstep.engine.config import reference
from halfstep.engine.config.cli import load_config, plain_errors
from halfstep.engine.config.fields import options_of
from halfstep.engine.config.keys import updated
from halfstep.engine.training.run import dry_run

IMAGENET = ["data=imagenet", "data.root=/imagenet"]


@pytest.mark.parametrize("group", ["model", "ops", "precision", "data", "recipe", "experiment"])
def test_every_option_builds(group):
    for option in options_of(group):
        needs_root = group == "experiment" or option in ("folder", "imagenet")
        needed = ["data.root=/images"] * needs_root + ["model.arch=resnet50d"] * (option == "timm")
        assert load_config([f"{group}={option}", *needed]).optim.lr > 0


def test_the_defaults_are_the_classic_imagenet_recipe():
    config = load_config(IMAGENET)
    assert (config.model.name, config.precision.name, config.ops.loss) == ("resnet50", "fp16", "fused")
    assert (config.train.epochs, config.train.batch_size, config.optim.lr) == (90, 256, 0.1)
    assert (config.optim.milestones, config.optim.weight_decay, config.optim.warmup_epochs) == ([30, 60], 1e-4, 0)
    assert (config.data.image_size, config.data.eval_resize, config.data.eval_size) == (224, 256, 224)


@pytest.mark.parametrize(("name", "model"), [("resnet50", "resnet50"), ("resnext101", "resnext101_32x4d")])
def test_an_experiment_inherits_no_demo_settings(name, model):
    config = load_config([f"experiment={name}_fp16", "data.root=/imagenet"])
    assert (config.model.name, config.data.name, config.data.image_size) == (model, "imagenet", 224)
    assert (config.train.epochs, config.optim.milestones, config.precision.initial_scale) == (120, [30, 60, 90], 128)


def test_the_command_line_overrides_the_demo():
    config = load_config(["train.epochs=7", "data.image_size=64"])
    assert (config.train.epochs, config.data.eval_size, config.data.eval_resize) == (7, 64, 73)


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ("data.image_size=2240", (2240, 2560)),
        ("data.eval_size=2240", (2240, 2560)),
        ("recipe.image_size=32", (224, 256)),
    ],
)
def test_a_large_evaluation_size_is_allowed_if_it_was_asked_for_or_is_usual(overrides, sizes):
    data = load_config([overrides]).data
    assert (data.eval_size, data.eval_resize) == sizes


def test_the_header_gives_an_evaluation_size_that_differs(tiny, capsys):
    for size in (24, 40):
        dry_run(load_config([*tiny, f"data.eval_size={size}"]))
    assert re.findall("3 classes, (.*)", capsys.readouterr().out) == ["24 px", "24 px, validated at 40 px"]


def test_the_recipe_is_rescaled_and_explicit_values_are_not():
    shorter = [*IMAGENET, "train.batch_size=1024", "train.epochs=30"]
    rescaled, explicit = load_config(shorter), load_config([*shorter, "optim.lr=0.05", "optim.milestones=[25]"])
    assert (rescaled.optim.lr, rescaled.optim.milestones) == (0.4, [10, 20])
    assert (explicit.optim.lr, explicit.optim.milestones) == (0.05, [25])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("train.epoch=3", "no setting 'train.epoch'. Did you mean train.epochs"),
        ("+train.epoch=3", "no setting 'train.epoch'. Did you mean train.epochs"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("modle=resnet18", "Did you mean mode or model?"),
        ("zzz=1", "`halfstep help all` lists them"),
        ("model=resnet5", "there is no model=resnet5. Choose from resnet101, "),
        ("experiment=nope", "resnet50_fp16"),
        ("train.epochs=many", "bad value for train.epochs. Value 'many'"),
        ("train.epochs=null", "bad value for train.epochs"),
        ("train.epochs=0", "train.epochs=0 is not allowed: it must be 1 or more"),
        ("optim.lr=nan", "optim.lr=nan is not allowed"),
        ("optim.milestones=30", "optim.milestones"),
        ("optim.milestones=[[1,2],[3]]", "it must be a flat list"),
        ("augment.repeats=100000000000", "at most 1,024"),
        ("data.rise_epochs=[0,1e12]", "two epochs up to 1,000,000"),
        ("ops.loss=quick", "one of apex, fused, reference"),
        ("device=tpu", "one of auto, cuda, cpu"),
        ("data.root=photos", "add data=folder"),
        ("data=imagenet", "Add data.root=PATH"),
        ("data.root=photos(2", "quote a value"),
        ("data.eval_resize=16", "smaller than the crop"),
        ("recipe.image_size=1", "the recipe's sizes give data.eval_size=7168"),
        ("recipe.eval_resize=8000", "data.eval_resize=1143. Set those two"),
        ("optim.nesterov=true optim.momentum=0", "needs momentum"),
        ("recipe=sprint optim.name=lamb", "Set optim.decoupled_decay=false"),
        ("recipe=sprint ema.decay=0.9", "Set one of them to null"),
        ("train.target_top1=759", "a percentage"),
        ("augment.policy=rand-m7-x2", "augment.policy=rand-m7-x2 is not allowed"),
    ],
)
def test_a_mistake_gets_one_line_with_the_cause(overrides, expected):
    with pytest.raises(SystemExit) as stop, plain_errors():
        load_config(overrides.split())
    assert expected in stop.value.code
    assert "\n" not in stop.value.code


def test_the_docs_tables_are_the_schemas():
    page = reference.PAGE.read_text("utf-8")
    assert page == reference.with_tables(page), "run python -m halfstep.engine.config.reference"


def test_a_config_is_read_only():
    config = load_config()
    with pytest.raises(FrozenInstanceError):
        config.train.epochs = 1
    assert (updated(config, {"train.epochs": 1}).train.epochs, config.train.epochs) == (1, 3)

"""What fine-tuning takes from its initial weights."""

import pytest
from torch import nn

from halfstep import engine
from halfstep.scripts import export, parity
from tests.scripts.test_predict import answers
from tests.support.evaluations import evaluate, on
from tests.support.runs import COLOURS, checkpoint_of, finish, start, tiny_run
from tests.support.weights import make_exportable, random_state, timm_folder
from tests.test_releases import release  # noqa: F401 (a fixture)

STATED = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": "squash", "interpolation": "bicubic"}


@pytest.fixture
def unsized(tiny):
    return [each for each in tiny if not each.startswith("data.image_size")]


def stating(folder, **changes):
    return timm_folder(folder, random_state(), pretrained_cfg=STATED | changes, label_names=list(COLOURS))


def input_of(folder):
    config = checkpoint_of(folder)["config"]
    data = [config["data"][key] for key in ("fit", "image_size", "eval_size", "eval_resize", "interpolation")]
    return *data, config["augment"]["interpolation"]


@pytest.mark.parametrize("source", ["run", pytest.param("export", marks=pytest.mark.sweep)])
def test_fine_tuning_sees_images_as_the_weights_did(unsized, folder, tmp_path, monkeypatch, source):
    make_exportable(monkeypatch)
    chosen = ["data.image_size=28", "data.fit=pad", "data.interpolation=bicubic", "data.eval_resize=30"]
    first = engine.train([*unsized, *chosen, "precision=fp32", "train.max_steps=2"])
    export.main([str(folder), "-o", str(tmp_path / "export")])
    still = ["recipe=finetune", "optim.lr=0", "model.freeze_backbone=true", "precision=fp32", "train.max_steps=1"]
    tuned = engine.train([*unsized, *still, f"model.weights='{tmp_path / source}'", f"run.dir='{tmp_path / 'tuned'}'"])
    assert input_of(tmp_path / "tuned") == input_of(folder)
    assert tuned["loss"] == pytest.approx(first["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("recipe=finetune", ("squash", 32, 32, 40, "bicubic", "bicubic")),
        ("recipe=finetune data.image_size=24", ("squash", 24, 24, 30, "bicubic", "bicubic")),
        ("recipe=finetune data.fit=crop data.interpolation=bilinear", ("crop", 32, 32, 37, "bilinear", "bilinear")),
        (
            "recipe=finetune data.image_size=32 data.eval_resize=33 augment.interpolation=random",
            ("squash", 32, 32, 33, "bicubic", "random"),
        ),
        ("recipe=classic data.image_size=24", ("squash", 24, 24, 24, "bicubic", "bicubic")),
    ],
)
@pytest.mark.sample("fit=crop")
def test_the_command_line_wins_in_a_run_its_resume_and_its_repeat(small_resnet, unsized, tmp_path, overrides, expected):
    settings = [*unsized, f"model.weights='{stating(tmp_path / 'weights')}'", *overrides.split()]
    engine.train([*settings, "train.max_steps=1"])
    engine.train([str(tmp_path / "run/config.yaml"), f"run.dir='{tmp_path / 'again'}'"])
    stating(tmp_path / "weights", crop_mode="border")
    assert engine.train([*settings, "train.max_steps=2"])["steps"] == 2
    assert input_of(tmp_path / "run") == input_of(tmp_path / "again") == expected


@pytest.mark.sweep
def test_fine_tuning_rules_out_the_flips_and_crops_that_its_run_did(small_resnet, tiny, folder, tmp_path):
    engine.train([*tiny, "augment.hflip=0", "augment.min_area=1", "train.max_steps=1"])
    tuning = [*tiny, "recipe=finetune", f"model.weights='{folder}'", "train.max_steps=1"]
    for name, overrides, expected in (("tuned", [], (0, 1)), ("told", ["augment.hflip=0.5"], (0.5, 1))):
        engine.train([*tuning, *overrides, f"run.dir='{tmp_path / name}'"])
        augment = checkpoint_of(tmp_path / name)["config"]["augment"]
        assert (augment["hflip"], augment["min_area"]) == expected


def test_fine_tuning_needs_weights_or_a_model(tiny):
    settings = [*tiny, "recipe=finetune", "train.max_steps=1"]
    for dry in ("true", "false"):
        with pytest.raises(engine.UserError, match=r"recipe=finetune needs weights.*model\.weights=PATH"):
            engine.train([*settings, f"run.dry={dry}"])
    assert engine.train(settings, model=nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 3)))["steps"] == 1


def test_weights_for_another_shape_of_input_are_used_only_at_a_stated_size(small_resnet, photos, tmp_path, capsys):
    weights, photo = stating(tmp_path / "weights", input_size=[3, 64, 32]), photos / "val/red/red0.jpg"
    with pytest.raises(engine.UserError, match=r"(?s)another input than.*data\.eval_size=PIXELS"):
        evaluate(weights, tmp_path / "eval", *on(photos))
    with pytest.raises(engine.UserError, match="--size PIXELS"):
        answers(capsys, weights, photo)
    assert evaluate(weights, tmp_path / "eval", *on(photos), "data.eval_size=32")["preprocessing"]["size"] == 32
    assert "predictions" in answers(capsys, weights, photo, "--size=32")[0]


@pytest.mark.sweep
def test_a_parity_study_of_fine_tuning_is_found_again(small_resnet_everywhere, tiny, tmp_path, capsys):
    study = ["--seeds=1", "--skip-audit", *tiny, "train.epochs=1", f"model.weights='{stating(tmp_path / 'weights')}'"]
    assert parity.main(study) == parity.main(study)
    assert capsys.readouterr().out.count("already finished") == 2
    with pytest.raises(engine.UserError, match=r"--baseline leaves data\.fit to model\.weights"):
        parity.main([*study, "--candidate", "data.fit=squash"])


@pytest.mark.sweep
def test_a_released_fine_tuning_run_resumes_as_it_began(release, photos, tmp_path):  # noqa: F811
    weights = stating(tmp_path / "weights", crop_mode="center")
    settings = [*tiny_run(photos, tmp_path / "run"), "recipe=finetune", "precision=fp32", f"model.weights='{weights}'"]
    finish(start(release / "train.py", *settings, "train.max_steps=1", cwd=release))
    assert engine.train([*settings, "train.max_steps=2"])["steps"] == 2
    assert input_of(tmp_path / "run") == ("crop", 24, 24, 27, "bilinear", "bilinear")

"""Files that change under the same names, and files that are damaged."""

import shutil

import numpy as np
import pytest
from PIL import Image

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.data.images import summaries as contents
from tests.support.runs import At, checkpoint_of
from tests.support.weights import named, random_state, saved

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture
def settings(tiny, root):
    return [*tiny, f"data.root='{root}'", "precision=fp32", "ops=reference"]


def paint(path, level):
    """All these files have one size."""
    Image.fromarray(np.full((30, 30, 3), level, np.uint8)).save(path, "BMP")


def cut_short(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize("stop", ["train.max_steps=null", "train.max_steps=1"])
@pytest.mark.sample("null")
def test_other_pixels_under_one_training_name_are_refused(settings, root, stop):
    paint(victim := root / "train/red/red7.jpg", 10)
    engine.train([*settings, stop])
    paint(victim, 11)
    for dry in ("false", "true"):
        with pytest.raises(engine.UserError, match=f"other training images: {victim} has changed"):
            engine.train([*settings, f"run.dry={dry}"])
    paint(victim, 10)
    assert engine.train(settings)["steps"] == 8


def test_a_large_dataset_is_sampled(settings, root, folder, monkeypatch):
    monkeypatch.setattr(contents, "MAX_ROWS", 24)
    monkeypatch.setattr(contents, "MAX_FILES", 6)
    reds = list((root / "train/red").iterdir())
    for path in reds:
        paint(path, 10)
    engine.train([*settings, "train.max_steps=1"])
    assert checkpoint_of(folder)["inputs"]["train"].isfinite().sum(0).tolist() == [24, 6]
    for path in reds:
        paint(path, 11)
    with pytest.raises(engine.UserError, match="other training images"):
        engine.train(settings)


def test_other_pixels_under_the_validation_names_get_their_own_score(settings, root, folder):
    first = engine.train(settings)
    for path in (root / "val/red").iterdir():
        shutil.copy(root / "val/blue/blue0.jpg", path)
    again, fresh = engine.train(settings), engine.train([*settings, f"run.dir='{folder}2'"])
    assert first["loss"] != again["loss"] == fresh["loss"]


@pytest.mark.sweep
def test_other_weights_under_the_same_path_are_refused_and_none_are_needed(settings, tmp_path):
    source = tmp_path / "source"
    engine.train([*settings, f"run.dir='{source}'", "train.max_steps=1"])
    tuning = [*settings, f"model.weights='{source}/checkpoints/last.pt'", "train.max_steps=1"]
    result = engine.train(tuning)
    assert engine.train(tuning) == result
    engine.train([*settings, f"run.dir='{source}'", "train.max_steps=2"])
    with pytest.raises(engine.UserError, match="began with other weights"):
        engine.train(tuning)
    shutil.rmtree(source)
    assert engine.train(tuning) == result


def test_a_setting_that_is_dropped_goes_back_to_the_weights_and_is_compared(settings, tmp_path):
    weights = named(random_state(), tmp_path / "weights.pt")
    tuning = [*settings, f"model.weights='{weights}'", "train.max_steps=1"]
    result = engine.train([*tuning, "data.interpolation=bilinear", "data.mean=[0,0,0]"])
    assert engine.train([*tuning, "data.mean=[0,0,0]"]) == result  # the weights leave it bilinear
    with pytest.raises(engine.UserError, match=r"data\.mean was \[0.0, 0.0, 0.0\] and is now None"):
        engine.train(tuning)
    (tmp_path / "weights.pt").unlink()
    with pytest.raises(engine.UserError, match=r"give data\.interpolation, data\.mean as the run's first command did"):
        engine.train(tuning)


def test_corrected_class_names_are_another_experiment(settings, tmp_path):
    names, weights = tmp_path / "classes.txt", saved(random_state(), tmp_path / "weights.pt")
    tuning = [*settings, f"model.weights='{weights}'", f"model.classes='{names}'", "train.max_steps=1"]
    names.write_text("red\ngreen\nblue\n")
    result = engine.train(tuning)
    names.write_text("blue\ngreen\nred\n")
    with pytest.raises(engine.UserError, match="began with other class names"):
        engine.train(tuning)
    names.unlink()
    assert engine.train(tuning) == result


@pytest.mark.parametrize(("every_steps", "remedy"), [(1, "repair"), (50, "repair"), (50, "limit")])
@pytest.mark.sample("50-repair")
def test_too_much_damage_saves_what_was_trained_and_a_remedy_resumes_it(
    settings, root, photos, folder, every_steps, remedy
):
    cut_short(*sorted((root / "train/red").iterdir())[:9])
    settings += [f"log.every_steps={every_steps}", "train.epochs=1"]
    steps = []
    for _ in range(2):
        with pytest.raises(engine.UserError, match=r"(?s)of the 48 training images are damaged.*saved at step"):
            engine.train(settings)
        steps.append(checkpoint_of(folder)["step"])
    assert steps[0] == steps[1] > 0
    if remedy == "repair":
        shutil.copytree(photos, root, dirs_exist_ok=True)
    result = engine.train([*settings, "data.max_damaged=0.5"] if remedy == "limit" else settings)
    assert (result["steps"], result["damaged_train_images"]) == (4, 9 if remedy == "limit" else 0)


@pytest.mark.sweep
def test_a_file_that_is_damaged_and_then_repaired_between_starts_is_no_change(settings, root, photos):
    engine.train([*settings, "train.max_steps=4"])
    cut_short(root / "train/red/red7.jpg")
    engine.train([*settings, "train.max_steps=5"])
    shutil.copytree(photos, root, dirs_exist_ok=True)
    assert engine.train(settings)["steps"] == 8


def test_a_class_with_no_readable_image_stops_a_run_before_it_trains(settings, root, folder):
    cut_short(*(root / "train/green").iterdir())
    with pytest.raises(DataError, match="no training image of the class green can be read"):
        engine.train([*settings, "data.max_damaged=1", "train.max_steps=1"])
    assert not (folder / "metrics.jsonl").exists()


def test_a_class_that_vanishes_stops_a_run_after_a_save(settings, root):
    with pytest.raises(engine.UserError, match=r"(?s)class green can be read.*saved at step 8"):
        engine.train(
            [*settings, "data.max_damaged=1"], callbacks=[At(4, lambda _: shutil.rmtree(root / "train/green"))]
        )

"""A checkpoint is not scored on its own training images."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from halfstep.data.errors import DataError
from halfstep.data.indexing import trace
from halfstep.data.readers import open_index
from halfstep.engine import UserError
from halfstep.models.resnet import ARCHITECTURES
from halfstep.scripts import pack
from tests.support.evaluations import evaluate, on, rows_of
from tests.support.runs import SMALL_RESNET, checkpoint_of, tiny_run, train, write_class_folders
from tests.support.weights import saved

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    """It held out 12 of 48 images, in a folder without splits that is now gone."""
    folder = tmp_path_factory.mktemp("holdout")
    data = shutil.copytree(photos / "train", folder / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNET)
        train(*tiny_run(data, folder / "run"), "data.holdout=0.25", "train.max_steps=1")
        evaluate(folder / "run", folder / "eval")
    shutil.rmtree(data)
    return folder / "run"


def stems_in(folder):
    return sorted(Path(row["file"]).stem for row in rows_of(folder / "predictions.csv"))


def copy_of(photos, root, place, write=shutil.copy):
    """`place` gives each image's new path, from its number and its old one."""
    for number, path in enumerate(sorted((photos / "train").glob("*/*"), reverse=True)):
        (new := root / place(number, path)).parent.mkdir(parents=True, exist_ok=True)
        write(path, new)
    return root


def reencode(path, new):
    Image.open(path).save(new)


def moved(photos, root):
    return copy_of(photos, root, lambda _, path: f"{path.parent.name}/{path.name}")


def nested(photos, root):
    return copy_of(photos, root, lambda number, path: f"train/{path.parent.name}/{number % 2}/{path.stem}.jpeg")


def listed(photos, root):
    copy_of(photos, root, lambda _, path: f"images/{path.name}")
    rows = [f"{path.name},{path.parent.name}\n" for path in (photos / "train").glob("*/*")]
    (root / "labels.csv").write_text("".join(rows))
    return root


def packed(photos, root):
    pack.main([str(nested(photos, root.with_name("source"))), str(root), "--workers", "1"])
    return root


def shrunk(photos, root):
    pack.main([str(moved(photos, root.with_name("source"))), str(root), "--workers", "1", "--max-short-side", "32"])
    return root


def grown(photos, root):
    for path in (photos / "val").glob("*/*"):
        for copy in range(4):
            (root / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path.parent.name / f"new{copy}{path.name}")
    return moved(photos, root)


def renamed(photos, root):
    return copy_of(photos, root, lambda number, path: f"{path.parent.name}/{number}.jpg")


def shuffled(photos, root):
    """The same names, on other images."""
    return copy_of(photos, root, lambda number, path: f"{path.parent.name}/{path.parent.name}{number % 16}.jpg")


def resplit(photos, root):
    return copy_of(photos, root, lambda n, path: f"{'train' if n % 4 else 'val'}/{path.parent.name}/{n}.jpg")


def converted(photos, root):
    return copy_of(photos, root, lambda number, path: f"{path.parent.name}/{path.stem}.png", reencode)


@pytest.mark.parametrize("copy", [moved, nested, listed, packed, shrunk, grown, converted])
def test_a_copy_that_keeps_the_names_gives_the_runs_own_images(run, photos, tmp_path, copy):
    root = copy(photos, tmp_path / "copy")
    for given in ([], ["data.holdout=0.25"]):
        assert evaluate(run, tmp_path, *on(root), *given)["copied_val_images"] == 0
        assert stems_in(tmp_path) == stems_in(run.with_name("eval"))


def scored_bytes(folder, root):
    return sorted((root / row["file"]).read_bytes() for row in rows_of(folder / "predictions.csv"))


def held_out_bytes(run, photos):
    held = stems_in(run.with_name("eval"))
    return sorted(path.read_bytes() for path in (photos / "train").glob("*/*") if path.stem in held)


@pytest.mark.parametrize(("copy", "holdout"), [(renamed, None), (moved, 0.5), (moved, "null")])
@pytest.mark.sample("renamed")
def test_any_other_copy_is_scored_on_the_images_that_were_not_trained_on(run, photos, tmp_path, capsys, copy, holdout):
    root = copy(photos, tmp_path / "copy")
    result = evaluate(run, tmp_path, *on(root), *[f"data.holdout={holdout}"] * bool(holdout))
    assert scored_bytes(tmp_path, root) == held_out_bytes(run, photos)
    assert f"{result['copied_val_images']} validation images are copies of training" in capsys.readouterr().out


@pytest.mark.parametrize("copy", [resplit, shuffled])
@pytest.mark.sample("resplit")
def test_a_copy_that_is_split_anew_keeps_only_unseen_images(run, photos, tmp_path, copy):
    root = copy(photos, tmp_path / "copy")
    result = evaluate(run, tmp_path, *on(root))
    assert {*scored_bytes(tmp_path, root)} <= {*held_out_bytes(run, photos)}
    assert result["val_images"] + result["copied_val_images"] == 12


def test_a_folders_own_split_is_scored_without_the_images_that_were_trained_on(run, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    trained = next(path for path in root.glob("train/red/*") if path.stem not in stems_in(run.with_name("eval")))
    trained.rename(root / "val" / "red" / "moved.jpg")
    result = evaluate(run, tmp_path, *on(root))
    assert (result["val_images"], result["copied_val_images"]) == (13, 1)
    assert scored_bytes(tmp_path, root) == sorted(path.read_bytes() for path in photos.glob("val/*/*"))
    evaluate(run, tmp_path, *on(root), "data.holdout=0.25")
    assert stems_in(tmp_path) == stems_in(run.with_name("eval"))


@pytest.mark.parametrize("record", ["sample", "none"])
def test_an_own_split_is_refused_if_unrecorded_training_images_may_have_moved_there(run, photos, tmp_path, record):
    root, checkpoint = shutil.copytree(photos, tmp_path / "copy"), checkpoint_of(run)
    checkpoint["config"]["data"]["root"] = str(root)
    checkpoint["data_fingerprint"] = open_index(root, cache=tmp_path / "cache", holdout=0.25).train.fingerprint
    if record == "sample":
        checkpoint["data_trace"]["known"] = checkpoint["data_trace"]["known"][:0]
    else:
        del checkpoint["data_trace"]
    weights = saved(checkpoint, tmp_path / "weights.pt")
    assert evaluate(weights, tmp_path, *on(root))["val_images"] == 13
    (root / "train" / "red" / "red0.jpg").rename(root / "val" / "red" / "moved.jpg")
    with pytest.raises(UserError, match="whether some are now in the validation split"):
        evaluate(weights, tmp_path, *on(root))


def test_an_own_split_that_cannot_be_read_stops_and_names_the_holdout(run, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    (root / "val" / "red").rename(root / "val" / "pink")
    with pytest.raises(DataError, match=r"(?s)pink.*add data\.holdout=0\.25"):
        evaluate(run, tmp_path, *on(root))


def test_a_smaller_holdout_and_other_data_are_scored_whole(run, photos, tmp_path):
    result = evaluate(run, tmp_path, *on(moved(photos, tmp_path / "copy")), "data.holdout=0.125")
    assert (result["val_images"], result["copied_val_images"]) == (6, 0)
    result = evaluate(run, tmp_path, *on(photos / "val"))
    assert (result["val_images"], result["copied_val_images"]) == (13, 0)


def test_other_images_under_the_same_names_are_scored_whole(run, tmp_path):
    root = write_class_folders(tmp_path / "other", train=(1, 1, 1), val=(20, 20, 20)) / "val"
    for path in root.glob("*/*"):
        Image.open(path).rotate(90).save(path)
    assert evaluate(run, tmp_path, *on(root))["val_images"] == 60


@pytest.mark.sweep
def test_a_checkpoint_without_a_record_is_compared_with_its_training_data(run, photos, tmp_path):
    released = {key: value for key, value in checkpoint_of(run).items() if key not in ("data_trace", "val_fingerprint")}
    original = released["config"]["data"]["root"] = str(moved(photos, tmp_path / "original"))
    weights = saved(released, tmp_path / "released.pt")
    for copy in (moved, renamed):
        root = copy(photos, tmp_path / copy.__name__)
        evaluate(weights, tmp_path, *on(root))
        assert scored_bytes(tmp_path, root) == held_out_bytes(run, photos)
    grown(photos, Path(original))
    with pytest.raises(UserError, match="does not record which it was trained on"):
        evaluate(weights, tmp_path)


@pytest.mark.sweep
def test_a_checkpoint_with_a_sample_needs_its_training_data_or_stops(run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_IMAGES", 0)
    monkeypatch.setattr(trace, "PROBES", 4)
    original, root = moved(photos, tmp_path / "original"), renamed(photos, tmp_path / "renamed")
    train(*tiny_run(original, tmp_path / "large"), "data.holdout=0.25", "train.max_steps=1")
    shutil.copy(photos / "val/red/red0.jpg", original / "red" / "added.jpg")
    evaluate(tmp_path / "large", tmp_path / "eval", *on(root))
    assert scored_bytes(tmp_path / "eval", root) == held_out_bytes(run, photos)
    shutil.rmtree(original)
    with pytest.raises(UserError, match="records too few of its images to tell which others"):
        evaluate(tmp_path / "large", tmp_path / "eval", *on(root))
    assert evaluate(tmp_path / "large", tmp_path / "eval", *on(photos / "val"))["val_images"] == 13


def test_a_run_without_a_holdout_is_not_scored_on_its_training_split(tiny, photos, tmp_path):
    train(*tiny, "train.max_steps=1")
    for data in (["data.holdout=0.25"], on(photos / "train")):
        with pytest.raises(DataError, match="none is left"):
            evaluate(tmp_path / "run", tmp_path / "eval", *data)


@pytest.mark.sweep
def test_fine_tuning_leaves_out_what_the_weights_saw_and_remembers_it(run, photos, tmp_path):
    root, weights = tmp_path / "swapped", shutil.copy(run / "checkpoints" / "best.pt", tmp_path / "weights.pt")
    shutil.copytree(photos / "val", root / "train")
    renamed(photos, root / "val")
    settings = [*tiny_run(root, tmp_path / "tuned"), f"model.weights='{weights}'"]
    first = train(*settings, "train.max_steps=1")
    weights.unlink()
    for result in (first, train(*settings), evaluate(tmp_path / "tuned", tmp_path / "eval")):
        assert (result["val_images"], result["copied_val_images"]) == (12, 36)
    assert not list((tmp_path / "tuned" / "checkpoints").glob("best-until-*"))

"""The settings that read a dataset: in a run, in the evaluation that follows it, and as options of the commands."""

import shutil

import pytest

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from halfstep.scripts import check_data, pack
from tests.support.runs import tiny_run

SETTINGS = {"labels": "info/scans.csv", "image_column": "scan", "label_column": "dx", "split_column": "use"}
SETTINGS |= {"encoding": "cp1252", "val_split": "test"}
OPTIONS = [word for key, value in SETTINGS.items() for word in (f"--{key.replace('_', '-')}", value)]


@pytest.fixture
def scans(photos, tmp_path):
    """The photos in two arbitrary parts, with a table that needs every setting."""
    root, lines = tmp_path / "scans", ["scan;dx;use;médecin"]
    for number, photo in enumerate(sorted(photos.glob("*/*/*.jpg"))):
        (root / f"p{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, root / f"p{number % 2}/s{number}.jpg")
        lines.append(f"s{number};{photo.parent.name};{photo.parts[-3].replace('val', 'test')};é")
    (root / "info").mkdir()
    (root / "info/scans.csv").write_text("\n".join(lines), "cp1252")
    return root


def test_the_settings_follow_a_run_into_evaluation_of_its_data_and_of_a_copy(scans, photos, small_resnet, tmp_path):
    settings = [f"data.{key}={value}" for key, value in SETTINGS.items()]
    trained = engine.train([*tiny_run(scans, tmp_path / "run"), *settings])
    assert (trained["train_images"], trained["val_images"]) == (48, 13)
    assert pack.main([str(scans), str(tmp_path / "packed"), *OPTIONS, "--workers", "1"]) == 0
    roots = [None, shutil.copytree(scans, tmp_path / "copy"), tmp_path / "packed", photos]
    for number, root in enumerate(roots):
        overrides = [
            "mode=eval",
            f"model.weights='{tmp_path}/run/checkpoints/last.pt'",
            f"run.dir='{tmp_path}/{number}'",
        ]
        overrides += [f"data.root='{root}'"] if root else []
        scored = evaluate(load_config(overrides), overrides)
        assert (scored["val_images"], scored["loss"]) == (13, pytest.approx(trained["loss"], rel=1e-3))


def test_check_data_shows_what_it_understood(scans, capsys):
    with pytest.raises(DataError, match=r"data\.labels=info/scans\.csv.*\n.*data\.labels is --labels"):
        check_data.main([str(scans)])
    assert check_data.main([str(scans), *OPTIONS, "--workers", "1"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [["file", "class", "split"], ["p0/s0.jpg", "blue", "train"]]
    assert ["p1/s57.jpg", "red", "val"] in lines


def test_check_data_fails_on_a_set_that_a_run_would_refuse(root, tmp_path):
    shutil.rmtree(root / "val")
    shutil.copytree(root / "train", root / "val")
    assert check_data.main([str(root), "--workers", "1"]) == 3
    shutil.copytree(root / "train/red", tmp_path / "one/red")
    with pytest.raises(DataError, match="only one class, red"):
        check_data.main([str(tmp_path / "one")])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.labels=a.csv"], "data=demo does not read data.labels"),
        (["data.dataset=CIFAR10"], "Add data=torchvision"),
        (["data=torchvision"], "Add one such as data.dataset=CIFAR10"),
        (["data=torchvision", "data.dataset=CIFAR10", "data.label_column=a"], "does not read data.label_column"),
        (["data=folder", "data.root=a", "data.holdout=0.1", "data.val_split=test"], "Leave one of them out"),
    ],
)
def test_a_setting_that_would_go_unread_is_refused(overrides, message, tmp_path):
    with pytest.raises(engine.UserError, match=message):
        engine.train([*overrides, "device=cpu", f"run.dir='{tmp_path}/run'"])

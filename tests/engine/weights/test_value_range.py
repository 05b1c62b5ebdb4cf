"""`data.value_range` follows the weights."""

import json

import pytest
from torchvision.datasets import ImageFolder

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from halfstep.scripts import export, predict
from tests.support.deep import twins
from tests.support.layouts import write
from tests.support.runs import checkpoint_of, tiny_run, train


@pytest.mark.sweep
def test_the_range_reaches_evaluation_predict_exports_and_fine_tuning(tmp_path, capsys):
    plain, deep = (write(tmp_path / name, files) for name, files in zip(("plain", "deep"), twins(), strict=True))
    run, exported = tmp_path / "run", tmp_path / "export"
    trained = train(*tiny_run(deep, run), "precision=fp32", "train.epochs=1")

    def evaluated(weights, root, *settings):
        overrides = ["mode=eval", f"model.weights='{weights}'", "data=folder", f"data.root='{root}'", "precision=fp32"]
        overrides += ["data.workers=0", f"run.dir='{tmp_path}/eval'", *settings]
        return evaluate(load_config(overrides), overrides)["loss"]

    def predicted(weights, image, *options):
        predict.main([str(weights), str(image), "--json", *options])
        printed = capsys.readouterr()
        return json.loads(printed.out)[0]["predictions"], printed.err

    export.main([str(run), "-o", str(exported)])
    assert [evaluated(run, deep), evaluated(exported, deep)] == pytest.approx([trained["loss"]] * 2)
    assert evaluated(run, plain) == pytest.approx(trained["loss"])
    assert evaluated(run, deep, "data.value_range=[0,65535]") != pytest.approx(trained["loss"])
    capsys.readouterr()

    image, expected = deep / "val/light/0.tif", predicted(run, plain / "val/light/0.pgm")
    assert predicted(run, image) == predicted(exported, image) == expected
    assert predicted(run, image, "--value-range", "0", "65535") != expected

    tuning = [*tiny_run(deep, tmp_path / "tuned"), "precision=fp32", f"model.weights='{exported}'"]
    for steps in (1, 2):  # the second resumes
        train(*tuning, f"train.max_steps={steps}")
        assert checkpoint_of(tmp_path / "tuned")["config"]["data"]["value_range"] == [0, 4095]


@pytest.mark.usefixtures("small_resnet")
def test_a_run_records_the_range_that_it_found_and_resumes_with_it(tmp_path, capsys):
    settings = [*tiny_run(write(tmp_path / "deep", twins()[1]), tmp_path / "run"), "precision=fp32"]
    for steps in (1, 2):
        assert train(*settings, f"train.max_steps={steps}")["steps"] == steps
        assert checkpoint_of(tmp_path / "run")["config"]["data"]["value_range"] == [0, 4095]
        assert "values deep images run from 0 for black to 4095 for white" in capsys.readouterr().out


@pytest.mark.usefixtures("small_resnet")
def test_weights_without_a_range_are_not_shown_blank_images(tmp_path):
    plain, deep = (write(tmp_path / name, files) for name, files in zip(("plain", "deep"), twins(), strict=True))
    train(*tiny_run(plain, tmp_path / "run"), "precision=fp32", "train.epochs=1")
    with pytest.raises(DataError, match="as with --value-range 0 4095"):
        predict.main([str(tmp_path / "run"), str(deep / "val")])
    overrides = ["mode=eval", f"model.weights='{tmp_path}/run'", f"data.root='{deep}'", f"run.dir='{tmp_path}/eval'"]
    with pytest.raises(DataError, match=r"as with data.value_range=\[0,4095\]"):
        evaluate(load_config(overrides), overrides)


def test_an_image_folder_that_clips_deep_images_is_refused(tmp_path):
    deep = write(tmp_path / "deep", twins()[1])
    sets = {f"{split}_set": ImageFolder(deep / split) for split in ("train", "val")}
    with pytest.raises(DataError, match="nearly black or white"):
        engine.train(["model=resnet18", "train.batch_size=4", f"run.dir='{tmp_path}/run'"], **sets)

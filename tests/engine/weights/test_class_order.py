"""Weights that do not name their classes."""

import pytest
import torch

from halfstep import engine
from halfstep.engine.weights import open_weights
from halfstep.scripts import export
from tests.scripts.test_predict import answers
from tests.support.evaluations import evaluate, on, val_folders, with_fixed_logits
from tests.support.runs import checkpoint_of
from tests.support.weights import classes_file, make_exportable, named, saved, timm_folder

pytestmark = pytest.mark.usefixtures("small_resnet")

AS_TEXT = ["1", "10", "2"]


@pytest.fixture
def numbered(tmp_path):
    return val_folders(tmp_path / "data", {"1": 1, "2": 1, "10": 2})


@pytest.mark.parametrize(
    "store",
    [
        lambda state, path: saved(state, path),
        lambda state, path: timm_folder(path, state),
        lambda state, path: timm_folder(path, state, label_names=["LABEL_0", "LABEL_1", "LABEL_2"], model_args=None),
    ],
    ids=["bare", "config without names", "placeholders"],
)
def test_they_are_scored_only_in_a_stated_order(numbered, tmp_path, store):
    weights, data = store(with_fixed_logits([0, 1, 0]), tmp_path / "weights"), [*on(numbered), "data.image_size=24"]
    with pytest.raises(engine.UserError, match=r"(?s)does not name its 3 classes.*model\.classes=FILE"):
        evaluate(weights, tmp_path / "eval", *data)
    assert not (tmp_path / "eval").exists()
    stated = f"model.classes='{classes_file(tmp_path, AS_TEXT)}'"
    assert evaluate(weights, tmp_path / "eval", *data, stated)["top1"] == 50


@pytest.mark.sweep
def test_predictions_and_exports_carry_only_stated_names(numbered, tmp_path, capsys, monkeypatch):
    make_exportable(monkeypatch)
    weights, photo = saved(with_fixed_logits([0, 1, 0]), tmp_path / "weights.pt"), numbered / "val/10/0.png"
    for options, name, classes in (
        ([], "output 1", None),
        (["--classes", classes_file(tmp_path, AS_TEXT)], "10", AS_TEXT),
    ):
        (answer,) = answers(capsys, weights, photo, "--size=24", *options)
        assert (answer["predictions"][0]["index"], answer["predictions"][0]["class"]) == (1, name)
        export.main([weights, "--size=24", "-o", str(tmp_path / "export"), "--force", *options])
        assert open_weights(str(tmp_path / "export")).classes == classes


def test_fine_tuning_keeps_their_classifier_only_in_a_stated_order(tiny, tmp_path):
    weights = saved(with_fixed_logits([10, 20, 30]), tmp_path / "weights.pt")
    settings = [*tiny, f"model.weights='{weights}'", "optim.lr=0", "train.max_steps=1"]
    engine.train(settings)
    assert checkpoint_of(tmp_path / "run")["model"]["fc.bias"].abs().max() < 1
    stated = f"model.classes='{classes_file(tmp_path, ['red', 'blue', 'green'])}'"
    engine.train([*settings, stated, f"run.dir='{tmp_path / 'stated'}'"])
    assert torch.equal(checkpoint_of(tmp_path / "stated")["model"]["fc.bias"], torch.tensor([20.0, 30, 10]))


def test_a_file_of_classes_has_a_line_for_each_output_and_overrules_the_weights(tmp_path):
    weights, file = named(with_fixed_logits([0, 1]), tmp_path / "weights.pt", "ab"), tmp_path / "outputs.txt"
    file.write_text("sea lion \r\ncafé\r\n\r\n", "utf-16")
    assert open_weights(weights, classes_file=str(file)).classes == ["sea lion", "café"]
    with pytest.raises(engine.UserError, match="has 3 lines, and the weights have 2 outputs"):
        open_weights(weights, classes_file=classes_file(tmp_path, ["name", "a", "b"]))
    with pytest.raises(engine.UserError, match=r"cannot read .*missing\.txt"):
        open_weights(weights, classes_file=str(tmp_path / "missing.txt"))
    with pytest.raises(engine.UserError, match=r"Add model\.weights"):
        engine.train([f"model.classes='{file}'"])

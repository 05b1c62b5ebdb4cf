"""Whichever of a run's weights and their moving average scored better is what the run keeps, serves and names."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from halfstep import engine
from halfstep.scripts import export
from tests.scripts.test_predict import answers
from tests.support.evaluations import evaluate, with_fixed_logits
from tests.support.runs import At, checkpoint_of, metrics_of
from tests.support.weights import make_exportable, named, saved

pytestmark = pytest.mark.usefixtures("small_resnet")

# Of the 13 validation images, 5 are blue and 4 green.
BLUE, GREEN = [9.0, 0, 0], [0, 9.0, 0]
IF_BLUE, IF_GREEN = 100 * 5 / 13, 100 * 4 / 13
STILL = ["optim.lr=0", "precision=fp32"]


def answering(step, logits):
    return At(step, lambda run: run.model.fc.bias.data.copy_(torch.tensor(logits)))


def starting_at(logits, folder):
    return f"model.weights='{named(with_fixed_logits(logits), folder / 'start.pt')}'"


@pytest.mark.parametrize("best_by", ["top1", "balanced_top1"])
@pytest.mark.sample("balanced")
def test_a_run_that_reaches_its_target_by_the_average_leaves_a_model_that_scores_it(tiny, tmp_path, capsys, best_by):
    # The average follows the weights to blue during the second epoch, and they go back to green at its end.
    settings = [*tiny, *STILL, starting_at(GREEN, tmp_path), "ema.decay=0.5", "train.epochs=3", "train.target_top1=35"]
    settings += [f"checkpoint.best_by={best_by}", "log.every_steps=1"]
    result = engine.train(settings, callbacks=[answering(5, BLUE), answering(8, GREEN)])
    assert (result["steps"], result["top1"], result["best_top1"]) == (8, IF_GREEN, IF_BLUE)
    assert (result["target"]["weights"], result["best_weights"], result["last_weights"]) == ("ema",) * 3
    assert "with the moving average, in" in capsys.readouterr().out.splitlines()[-1]
    assert metrics_of(tmp_path / "run")[-1]["val/best_top1"] == IF_BLUE
    scored = evaluate(tmp_path / "run", tmp_path / "eval")
    assert (scored["top1"], scored["use_ema"], scored["weights"][-5:]) == (IF_BLUE, True, "(EMA)")
    assert checkpoint_of(tmp_path / "run", "best")["model"]["fc.bias"].tolist() == GREEN


@pytest.mark.sweep
@pytest.mark.parametrize(("average", "plain"), [(BLUE, GREEN), (GREEN, BLUE)], ids=["average", "plain"])
def test_every_reader_takes_the_better_weights(tiny, photos, folder, tmp_path, capsys, monkeypatch, average, plain):
    make_exportable(monkeypatch)
    settings = [*tiny, *STILL, "train.epochs=1"]
    engine.train([*settings, starting_at(average, tmp_path), "ema.decay=0.9"], callbacks=[answering(4, plain)])
    is_ema, photo = average == BLUE, photos / "val/red/red0.jpg"
    worse = f"model.use_ema={not is_ema}"

    assert evaluate(folder, tmp_path / "eval")["top1"] == IF_BLUE
    assert evaluate(folder, tmp_path / "eval", worse)["top1"] == IF_GREEN
    assert answers(capsys, folder, photo)[0]["predictions"][0]["class"] == "blue"
    assert answers(capsys, folder, photo, "--no-ema" if is_ema else "--ema")[0]["predictions"][0]["class"] == "green"
    export.main([str(folder), "-o", str(tmp_path / "export")])
    assert load_file(tmp_path / "export/model.safetensors")["fc.bias"].argmax() == 0
    assert ("(EMA)" in capsys.readouterr().out) == is_ema

    for name, choice, top1 in (("tuned", [], IF_BLUE), ("told", [worse], IF_GREEN)):
        tuning = [*settings, f"model.weights='{folder}'", f"run.dir='{tmp_path / name}'", *choice]
        engine.train([*tuning, "train.max_steps=1"])
        assert engine.train(tuning)["top1"] == top1
        assert (
            engine.train([str(tmp_path / name / "config.yaml"), f"run.dir='{tmp_path / name}-again'"])["top1"] == top1
        )


def test_a_model_of_the_users_is_left_with_the_better_weights(tiny):
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3, 3)
            self.fc.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.tensor(BLUE)})

        def forward(self, images):
            return self.fc(images.mean((2, 3)))

    settings = [*tiny, *STILL, "ema.decay=0.9", "train.target_top1=35"]
    trained, again = Constant(), Constant()
    assert engine.train(settings, model=trained, callbacks=[answering(4, GREEN)])["top1"] == IF_GREEN
    again.fc.bias.data.copy_(torch.tensor(GREEN))
    engine.train(settings, model=again)
    assert trained.fc.bias.argmax() == again.fc.bias.argmax() == 0


@pytest.mark.sweep
def test_a_run_that_recorded_only_the_plain_best_resumes_with_the_one_that_is_served(tiny, folder, tmp_path):
    settings = [*tiny, *STILL, starting_at(BLUE, tmp_path), "ema.decay=0.5"]
    engine.train([*settings, "train.max_steps=4"], callbacks=[answering(4, GREEN)])
    for name in ("last", "best"):
        older = checkpoint_of(folder, name)
        del older["best_weights"]
        saved(older | {"best": older["val"]}, folder / "checkpoints" / f"{name}.pt")
    result = engine.train(settings)
    assert (result["ema_top1"], result["best_top1"], result["best_weights"]) == (IF_GREEN, IF_BLUE, "ema")
    assert evaluate(folder, tmp_path / "eval")["top1"] == IF_BLUE

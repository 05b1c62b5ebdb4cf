import itertools
from types import SimpleNamespace

import pytest

from halfstep.engine.runtime.meter import Score
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.training import trainer
from tests.support.runs import checkpoint_of, metrics_of, train

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture
def scored(monkeypatch):
    """Makes the evaluations give these percentages in turn."""

    def script(*percentages):
        upcoming = iter(percentages)
        monkeypatch.setattr(TrainStep, "evaluate", lambda *_, **__: Score(1.0, next(upcoming), 100, 100))
        monkeypatch.setattr(TrainStep, "evaluate_with_average", lambda step, *_: [step.evaluate(), step.evaluate()])

    return script


def evaluated_steps(folder):
    return [line["step"] for line in metrics_of(folder) if "val/top1" in line]


def test_a_run_stops_at_its_target_and_goes_on_if_that_is_raised(tiny, scored, capsys):
    scored(40, 50, 70, 75)
    settings = [*tiny, "train.epochs=4"]
    result = train(*settings, "train.target_top1=50")
    minutes = result["train_seconds"] / 60
    assert result["target"] == {"top1": 50, "weights": "model", "minutes": minutes, "epochs": 2, "images": 96}
    assert (result["steps"], result["stopped_by"]) == (8, "target_top1")
    assert f"reached 50% top-1 in {minutes:.2f} minutes: 2 epochs, 96 images" in capsys.readouterr().out

    assert train(*settings, "train.target_top1=50") == result
    assert "has reached train.target_top1 already" in capsys.readouterr().out
    result = train(*settings, "train.target_top1=80")
    assert (result["steps"], result["target"], result["stopped_by"]) == (16, None, None)
    assert "did not reach train.target_top1=80" in capsys.readouterr().out


def test_the_moving_average_may_reach_the_target(tiny, scored, capsys):
    scored(40, 55)
    assert train(*tiny, "train.target_top1=50", "ema.half_life_steps=2")["target"]["weights"] == "ema"
    assert "with the moving average" in capsys.readouterr().out


def test_patience_counts_scheduled_evaluations_across_resumes(tiny, tmp_path, scored, capsys):
    scored(30, 20, 40, 40, 10, 35)
    settings = [*tiny, "train.epochs=9", "train.patience=2"]
    assert train(*settings, "train.max_steps=18")["stopped_by"] is None
    result = train(*settings)
    assert (result["steps"], result["stopped_by"], result["best_top1"]) == (20, "patience", 40)
    assert "no gain in 2 evaluations" in capsys.readouterr().out
    (tmp_path / "run" / "result.json").unlink()  # as if it was killed just before writing that
    assert train(*settings) == result


def test_epochs_between_evaluations_are_still_saved_and_the_last_is_evaluated(tiny, tmp_path):
    train(*tiny, "train.epochs=4", "eval.every_epochs=3")
    assert evaluated_steps(tmp_path / "run") == [12, 16]
    train(*tiny, "eval.every_epochs=3", f"run.dir='{tmp_path}/short'")
    assert [checkpoint_of(tmp_path / "short", "previous")[key] for key in ("step", "val")] == [4, None]


def test_throughput_covers_every_start_until_the_setup_changes(tiny, tmp_path):
    settings, timed = [*tiny, "train.epochs=5"], []
    for more in (["train.max_steps=8"], ["train.max_steps=13"], ["ops=reference"]):
        result = train(*settings, *more)
        steps, seconds = checkpoint_of(tmp_path / "run")["timed"]
        assert result["ips"] == pytest.approx(12 * steps / seconds)
        timed.append(steps)
    assert timed == [8 - 3, 8 - 3 + 5 - 3, 7 - 3]


def test_training_time_is_summed_over_resumes_without_the_time_between(tiny, tmp_path, monkeypatch):
    results = []
    for began, steps in ((1000, 3), (5000, 8)):  # a clock that ticks at each step and evaluation
        monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=itertools.count(began).__next__))
        results.append(train(*tiny, f"train.max_steps={steps}")["train_seconds"])
    assert results == [3 + 1, 8 + 3]
    times = [line["perf/train_seconds"] for line in metrics_of(tmp_path / "run")]
    assert times == sorted(times)
    assert times[-1] == results[-1]

import shutil
import signal
import subprocess
import sys

import pytest
import torch

from halfstep.data.batches import TrainImages
from halfstep.engine import Interrupted
from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.step import TrainStep
from tests.support.runs import ROOT, checkpoint_of, events_of, metrics_of, result_of, train
from tests.support.weights import random_state, saved

pytestmark = pytest.mark.usefixtures("small_resnet")


def interrupted(*overrides, after, inside="step"):
    """Trains until the process gets SIGTERM, in the given call of TrainStep's `step` or `evaluate`."""
    real, calls = getattr(TrainStep, inside), []

    def signalled(*args, **options):
        calls.append(None)
        if len(calls) == after:
            signal.raise_signal(signal.SIGTERM)
        return real(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainStep, inside, signalled)
        with pytest.raises(Interrupted, match="stopped by signal 15"):
            train(*overrides)


def assert_same_state(first, second, **tolerance):
    for part in ("model", "scaler", "val", "best"):
        torch.testing.assert_close(first[part], second[part], **(tolerance or {"rtol": 0, "atol": 0}))
    torch.testing.assert_close(
        *(each["optimizer"]["state"] for each in (first, second)), **(tolerance or {"rtol": 0, "atol": 0})
    )


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_an_interrupted_run_ends_bit_for_bit_like_an_uninterrupted_one(tiny, tmp_path, folder, ops, monkeypatch):
    settings = [*tiny, f"ops={ops}", "train.epochs=3", "precision.initial_scale=65536", "precision.growth_interval=3"]
    assert train(*settings, f"run.dir='{tmp_path / 'whole'}'")["skipped_steps"] > 0
    interrupted(*settings, after=2)
    interrupted(*settings, after=1, inside="evaluate")
    assert (checkpoint_of(folder)["step"], checkpoint_of(folder)["val"]) == (4, None)
    interrupted(*settings, after=6)
    loaded, load = [], TrainImages.load
    monkeypatch.setattr(TrainImages, "load", lambda *args: loaded.append(tuple(args[1].seeds)) or load(*args))
    train(*settings)
    assert len(set(loaded)) == 2  # the two steps that were left
    assert_same_state(checkpoint_of(folder), checkpoint_of(tmp_path / "whole"))
    untimed = {"perf/train_seconds": None, "perf/mean_ips": None}
    scores = [
        [line | untimed for line in metrics_of(run) if "val/top1" in line] for run in (folder, tmp_path / "whole")
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("recipe", ["v2", "fast", "finetune", "mlperf", "sprint", "a1", "a2", "a3"])
@pytest.mark.sample("v2|finetune|mlperf|sprint|a1")
def test_every_recipe_feature_resumes_bit_for_bit(tiny, tmp_path, folder, recipe):
    average = "ema.half_life_steps=3" if recipe == "sprint" else "ema.decay=0.99"
    settings = [*tiny, f"recipe={recipe}", "data.image_size=40", "data.rise_epochs=[0,1]", average, "ema.every_steps=2"]
    settings += ["model.drop_path=0.3"]
    if recipe == "finetune":
        settings.append(f"model.weights='{saved(random_state(), tmp_path / 'weights.pt')}'")
    train(*settings, f"run.dir='{tmp_path / 'whole'}'")
    interrupted(*settings, after=3)
    interrupted(*settings, after=2)
    train(*settings)
    resumed, whole = checkpoint_of(folder), checkpoint_of(tmp_path / "whole")
    assert_same_state(resumed, whole)
    torch.testing.assert_close(*((each["ema"], each["val_ema"]) for each in (resumed, whole)), rtol=0, atol=0)
    assert whole["val_ema"]["loss"] != whole["val"]["loss"]


def test_the_running_metrics_carry_over(tiny, tmp_path, folder):
    train(*tiny, f"run.dir='{tmp_path / 'whole'}'")
    interrupted(*tiny, after=6)
    train(*tiny)
    resumed, whole = (metrics_of(run)[-2] for run in (folder, tmp_path / "whole"))
    assert (resumed["step"], resumed["train/loss"]) == (8, whole["train/loss"])


def test_a_finished_run_says_so_and_changes_nothing(tiny, folder, capsys):
    result = train(*tiny)
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert train(*tiny) == result
    assert "has finished already, at step 8" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == files
    (folder / "result.json").unlink()  # as if it was killed just before writing that
    assert train(*tiny) == result


def test_a_checkpoint_resumes_with_other_ops(tiny, tmp_path, folder):
    settings = [*tiny, "precision=fp32"]
    train(*settings, f"run.dir='{tmp_path / 'whole'}'")
    for step, path in enumerate(["ops=reference", "ops=fused", "cuda_graph=true", "ops=reference"], 1):
        interrupted(*settings, path, after=1, inside="update")
        assert checkpoint_of(folder)["step"] == step
    train(*settings, "data.workers=1", "log.every_steps=2")
    assert_same_state(checkpoint_of(folder), checkpoint_of(tmp_path / "whole"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("optim.lr=0.5", r"optim.lr was 0.0046875 and is now 0.5"),
        ("seed=1", "seed was 0 and is now 1"),
        ("train.epochs=1", "train.epochs was 2 and is now 1"),
        ("train.epochs=3", "3 would change learning rates already used"),
        ("precision=fp32", "precision.name was fp16 and is now fp32"),
    ],
)
def test_a_changed_setting_is_refused_and_not_reported_as_finished(tiny, folder, change, expected):
    train(*tiny)
    before = (folder / "config.yaml").read_text(), result_of(folder)
    with pytest.raises(UserError, match=expected):
        train(*tiny, change)
    assert ((folder / "config.yaml").read_text(), result_of(folder)) == before


def test_data_may_move_but_not_change(tiny, photos, tmp_path):
    train(*tiny, "train.max_steps=1")
    moved = shutil.copytree(photos, tmp_path / "moved")
    train(*tiny, "train.max_steps=2", f"data.root='{moved}'")
    (moved / "train/red/red0.jpg").rename(moved / "train/blue/red0.jpg")
    with pytest.raises(UserError, match="training images or their labels have changed"):
        train(*tiny, f"data.root='{moved}'")


def test_more_epochs_keep_the_milestones_that_the_run_began_with(tiny, folder):
    settings = [*tiny, "optim.schedule=step", "optim.lr=0.01", "log.every_steps=4"]
    train(*settings, "train.epochs=3")
    interrupted(*settings, "train.epochs=5", after=1)
    assert not (folder / "result.json").exists()
    assert train(*settings, "train.epochs=5")["steps"] == 20
    rates = [line["optim/lr"] for line in metrics_of(folder) if "optim/lr" in line and line["step"] % 4 == 0]
    assert rates == pytest.approx([1e-2, 1e-3, 1e-4, 1e-4, 1e-4])


def test_more_epochs_keep_the_original_resolution_schedule(tiny, monkeypatch):
    settings = [*tiny, "optim.schedule=step", "recipe.rise_epochs=[45,45]", "data.image_size=32", "data.start_size=24"]
    train(*settings, "train.epochs=2", "train.max_steps=4")
    sizes, step = [], TrainStep.step
    monkeypatch.setattr(TrainStep, "step", lambda *args: sizes.append(args[1][0].pixels.shape[1]) or step(*args))
    train(*settings, "train.epochs=4", "train.max_steps=5")
    assert sizes == [32]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:9000] + b"?" + data[9001:]])
def test_a_damaged_checkpoint_falls_back_to_the_previous_and_no_step_is_logged_twice(tiny, folder, damage, capsys):
    settings = [*tiny, "log.every_steps=1"]
    train(*settings)
    whole, last = checkpoint_of(folder), folder / "checkpoints" / "last.pt"
    last.write_bytes(damage(last.read_bytes()))
    train(*settings)
    assert "It is kept as last.pt.damaged, and previous.pt is used" in capsys.readouterr().err
    assert_same_state(checkpoint_of(folder), whole)
    assert [line["step"] for line in metrics_of(folder) if "train/loss" in line] == list(range(1, 9))
    assert [point.step for point in events_of(folder).Scalars("train/loss")] == list(range(12, 97, 12))
    assert [point.step for point in events_of(folder).Scalars("val/top1")] == [48, 96]


def test_a_run_with_no_intact_checkpoint_is_not_started_over(tiny, folder):
    train(*tiny, "train.max_steps=1")
    for path in (folder / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="no whole checkpoint"):
        train(*tiny)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(UserError, match="a result but no checkpoint"):
        train(*tiny)
    assert metrics_of(folder)


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format": checkpoint.FORMAT + 1}, tmp_path / "last.pt")
    with pytest.raises(UserError, match="Upgrade halfstep"):
        checkpoint.read_latest(tmp_path)


def test_loading_never_runs_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "last.pt"), str(tmp_path / "ran"))

    torch.save({"format": 1, "model": Payload()}, tmp_path / "last.pt")
    with pytest.raises(UserError, match="more than tensors and plain values"):
        checkpoint.read(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


def test_the_time_limit_saves_and_is_no_failure(tiny, folder, capsys):
    assert train(*tiny, "run.time_limit_minutes=1e-9") is None
    assert "stopped by run.time_limit_minutes at step 1" in capsys.readouterr().out
    assert checkpoint_of(folder)["step"] == 1


@pytest.mark.parametrize(
    ("setting", "expected"), [("every_steps=3", [3, 4, 6, 8]), ("every_minutes=1e-9", range(1, 9))]
)
def test_saves_come_by_steps_by_time_and_after_each_epoch(tiny, monkeypatch, setting, expected):
    steps = []
    monkeypatch.setattr(checkpoint, "write", lambda state, *_, **__: steps.append(state["step"]))
    train(*tiny, f"checkpoint.{setting}")
    assert steps == list(expected)


def test_a_live_job_locks_its_folder_and_a_dead_one_does_not(tiny, folder):
    claim = (
        "import contextlib, sys; from halfstep.engine.checkpoints.run_dir import claim_for_training; "
        "claim_for_training(sys.argv[1], '', b'', held := contextlib.ExitStack()); input('!')"
    )
    with subprocess.Popen([sys.executable, "-c", claim, folder], cwd=ROOT, stdin=-1, stdout=-1) as other:
        assert other.stdout.read(1) == b"!"
        with pytest.raises(UserError, match="another job is running"):
            train(*tiny)
        other.kill()
    assert train(*tiny, "train.max_steps=1")["steps"] == 1


def test_running_out_of_memory_names_the_accumulation_that_keeps_the_batch(tiny, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TrainStep, "step", step)
    with pytest.raises(UserError, match=r"3 images at a time. train.accumulate=6 keeps the global batch of 12"):
        train(*tiny, "train.accumulate=4")

"""A run reports only what happened."""

import math
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch

from halfstep import engine
from halfstep.engine.config.cli import plain_errors
from tests.support.runs import ROOT, At, checkpoint_of, finish, free_port, metrics_of, result_of, start, train

pytestmark = pytest.mark.usefixtures("small_resnet_everywhere")


def overflow_in_evaluation(run):
    """Training normalises by each batch's own statistics, so only an evaluation sees this."""
    run.model.bn1.running_mean.fill_(-3e38)
    run.model.bn1.running_var.fill_(1e-30)


def test_a_run_that_ends_on_a_nan_has_diverged_and_keeps_its_last_real_best(tiny, folder, capsys):
    with pytest.raises(engine.UserError, match=r"(?s)diverged by step 8: the validation loss is nan.*optim.lr below"):
        engine.train(tiny, callbacks=[At(8, overflow_in_evaluation)])
    assert checkpoint_of(folder, "best")["step"] == 4
    assert not (folder / "result.json").exists()
    assert "done" not in capsys.readouterr().out
    with pytest.raises(engine.UserError, match="diverged"):
        train(*tiny)


def test_a_nan_on_the_way_is_no_best_and_the_run_may_recover(tiny, folder, capsys):
    def recover(run):
        assert not (folder / "checkpoints" / "best.pt").exists()
        run.model.bn1.reset_running_stats()

    result = engine.train(tiny, callbacks=[At(4, overflow_in_evaluation), At(8, recover)])
    assert math.isfinite(result["loss"])
    assert checkpoint_of(folder, "best")["step"] == 8
    assert capsys.readouterr().out.count("warning: the model overflows on the validation images") == 1


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.sample("fp32")
def test_a_loss_that_only_a_wider_type_can_hold_has_diverged_too(tiny, folder, precision):
    with pytest.raises(engine.UserError, match=r"diverged by step 8: the validation loss is [\d.]+e\+\d+\."):
        engine.train(
            [*tiny, f"precision={precision}"], callbacks=[At(8, lambda run: run.model.fc.weight.data.mul_(-1e9))]
        )
    assert checkpoint_of(folder, "best")["step"] == 4
    assert not (folder / "result.json").exists()


def test_a_moving_average_that_overflows_has_no_score(tiny, capsys):
    class Recover(engine.Callback):
        def on_start(self, run):
            overflow_in_evaluation(run)

        def on_log(self, run, scalars):
            run.model.bn1.reset_running_stats()

    result = engine.train([*tiny, "train.epochs=1", "ema.half_life_steps=100"], callbacks=[Recover()])
    assert (result["ema_top1"], result["ema_top5"]) == (None, None)
    assert "warning: the moving average overflows" in capsys.readouterr().out


def test_patience_does_not_pass_off_a_run_that_was_never_updated(tiny):
    with pytest.raises(engine.UserError, match="all 8 steps overflowed"):
        train(
            *tiny,
            "train.epochs=9",
            "train.patience=1",
            "precision.initial_scale=16777216",
            "precision.min_scale=16777216",
        )


@pytest.mark.sweep
def test_an_evaluation_writes_its_results_though_its_output_is_closed(tiny, folder):
    train(*tiny, "train.max_steps=1")
    job = start(ROOT / "train.py", "mode=eval", f"model.weights='{folder}'", f"run.dir='{folder}'")
    job.stdout.close()
    assert (job.stderr.read(), job.wait()) == ("", 141)
    assert result_of(folder / "eval")["val_images"] == 13


def test_a_warning_that_cannot_be_written_stops_nothing_and_a_full_output_is_named():
    with open("/dev/full", "w") as full, redirect_stderr(full), plain_errors():
        print("warning", file=sys.stderr)
    with open("/dev/full", "w") as full, redirect_stdout(full):  # noqa: SIM117
        with pytest.raises(SystemExit, match="cannot write the output: No space left"), plain_errors():
            print("a table")


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_skipped_steps_are_shown_and_a_schedule_of_nothing_else_is_an_error(tiny, folder, capsys, ops):
    settings = [*tiny, f"ops={ops}", "train.epochs=1", "precision.initial_scale=16777216"]
    assert train(*settings, "train.max_steps=3")["skipped_steps"] == 3
    *_, progress, _, last = capsys.readouterr().out.splitlines()
    assert "3 skipped" in progress
    assert "3 of 3 steps skipped" in last
    with pytest.raises(engine.UserError, match=r"all 4 steps overflowed and were skipped.\nTry .*initial_scale=1024 "):
        train(*settings)
    assert not (folder / "result.json").exists()


@pytest.mark.parametrize("split", ["val", "train"])
def test_files_that_vanish_stop_the_run_after_a_save_and_it_resumes_as_if_they_had_not(tiny, root, folder, split):
    settings = [*tiny, f"data.root='{root}'", "log.every_steps=1", "eval.cache=false"]
    cause = {"val": "13 of the 13 validation images are damaged or missing", "train": "in a row cannot be read"}[split]
    step = {"val": 8, "train": 6}[split]
    with pytest.raises(engine.UserError, match=rf"(?s){cause}.*saved at step {step}"):
        engine.train(settings, callbacks=[At(6, lambda _: (root / split).rename(root.parent / "away"))])
    assert (checkpoint_of(folder)["step"], checkpoint_of(folder, "best")["step"]) == (step, 4)
    (root.parent / "away").rename(root / split)
    resumed, whole = train(*settings), train(*settings, f"run.dir='{folder}2'")
    for key in ("loss", "top1", "damaged_val_images", "damaged_train_images"):
        assert resumed[key] == whole[key]


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_another_validation_set_starts_the_best_again_and_keeps_the_old_one(
    tiny, root, folder, capsys, is_of_first_release
):
    settings = [*tiny, f"data.root='{root}'", "train.epochs=3", "train.patience=2"]
    train(*settings, "train.max_steps=4")
    saved, best = checkpoint_of(folder), (folder / "checkpoints" / "best.pt").read_bytes()
    saved["best"]["correct1"], saved["scores"] = 13, [100.0]  # which nothing can beat
    if is_of_first_release:
        del saved["val_fingerprint"], saved["inputs"]
    torch.save(saved, folder / "checkpoints" / "last.pt")
    shutil.move(root / "val/red/red0.jpg", root / "val/blue")
    (root / "val/red/red1.jpg").unlink()

    assert train(*settings, "train.max_steps=4")["val_images"] == 12
    assert "note   the validation images have changed" in capsys.readouterr().out
    result = train(*settings)
    assert (folder / "checkpoints" / "best-until-step-4.pt").read_bytes() == best
    assert checkpoint_of(folder, "best")["best"]["images"] == 12
    scores = [line["val/top1"] for line in metrics_of(folder) if "val/top1" in line]
    assert (result["best_top1"], result["steps"]) == (max(scores[1:]), 12)


@pytest.mark.parametrize(
    ("lost", "setting", "expected"),
    [
        ("train/red/red0.jpg", "seed=0", "the number of training images is 48 on rank 0 and 47 on rank 1"),
        ("val/red/red0.jpg", "seed=0", "the number of validation images is 13 on rank 0 and 12 on rank 1"),
        ("*/red", "seed=0", "the number of classes is 3 on rank 0 and 2 on rank 1"),
        ("nothing", "data.root=/nowhere", "on rank 1, /nowhere is not a folder"),
        ("nothing", "train.epochs=3", "train.epochs is 2 on rank 0 and 3 on rank 1"),
        ("nothing", "data.workers=1", None),
    ],
)
@pytest.mark.sample("^train")
def test_nodes_compare_their_data_and_settings_before_the_first_step(tiny, root, folder, lost, setting, expected):
    for number, path in enumerate(list(root.glob(lost))):
        path.rename(root.parent / str(number))
    cluster = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(ROOT / "train.py", *tiny, *own, launcher=[*cluster, f"--node-rank={node}"])
        for node, own in enumerate([[], [f"data.root='{root}'", setting]])
    ]
    errors = [finish(node, code=1 if expected else 0).stderr for node in nodes]
    if expected:
        assert all(expected in error for error in errors)
        assert not folder.exists()
    else:
        assert result_of(folder)["val_images"] == 13

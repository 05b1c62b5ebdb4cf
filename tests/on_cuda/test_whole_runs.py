"""Runs with real numbers: the Triton kernels, the audit, `ops.conv=auto`, both graphs, saving and resuming."""

import signal

import pytest
import torch

from halfstep.models.resnet import ARCHITECTURES
from tests.on_cuda.conftest import NETWORKS
from tests.support.runs import checkpoint_of, metrics_of, result_of, train
from tests.support.weights import named, random_state, saved

OPS = ("loss", "accuracy", "optimizer", "norm", "input", "conv")
WITHOUT_REHEARSAL = """
    from halfstep.engine.training import rehearsal
    rehearsal.rehearse = lambda _config, _loaders, kernels, *_: kernels
"""


def assert_took_the_tuned_path(folder, output):
    result = result_of(folder)
    assert result["backends"] == dict.fromkeys(OPS, "triton")
    assert (result["cuda_graph"], result["audit"], result["skipped_steps"]) == (True, "passed", 0)
    assert all(row["fused_layers"] and not row["dropped"] for row in result["conv_choices"])
    assert "warning" not in output.stderr.lower()


def assert_same_state(folder, other):
    ours, theirs = checkpoint_of(folder), checkpoint_of(other)
    for part in ("model", "ema", "scaler"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)


def test_a_run_trains_evaluates_and_saves_as_stock_pytorch_does(card, on_cuda, folder, tmp_path, monkeypatch):
    output = card.run(*on_cuda, "data.workers=1", network="resnext")
    assert_took_the_tuned_path(folder, output)
    assert "resize on the device" in output.stdout

    monkeypatch.setitem(ARCHITECTURES, "resnet18", NETWORKS["resnext"])
    stock = train(*on_cuda, "device=cpu", "ops=reference", f"run.dir='{tmp_path}/stock'")
    assert result_of(folder)["loss"] == pytest.approx(stock["loss"], rel=0.01)
    torch.testing.assert_close(
        *(checkpoint_of(run)["model"] for run in (folder, tmp_path / "stock")), rtol=0.01, atol=2e-3
    )


@pytest.mark.sweep
def test_a_timm_resnet_and_its_teacher_replay_as_one_graph(card, on_cuda, folder, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "resnet18", NETWORKS["basic"])
    monkeypatch.setitem(ARCHITECTURES, "resnet50", NETWORKS["basic"])
    teacher = named(random_state(), tmp_path / "teacher.pt")
    settings = [*on_cuda, "model=timm", "model.arch=test_resnet", f"distill.teacher='{teacher}'", "augment.mixup=0.2"]
    stand_in = f"ARCHITECTURES['resnet50'] = {NETWORKS['basic']}"  # for the audit
    output = card.run(*settings, code=stand_in, network="basic")
    result = result_of(folder)
    assert (result["cuda_graph"], result["audit"], result["backends"]) == (True, "passed", dict.fromkeys(OPS, "triton"))
    assert "warning" not in output.stderr.lower()

    stock = train(*settings, "device=cpu", "ops=reference", f"run.dir='{tmp_path}/stock'")
    assert result["loss"] == pytest.approx(stock["loss"], rel=0.01)


@pytest.mark.sweep
def test_a_fine_tune_fits_its_classifier_and_replays_with_frozen_statistics(
    card, on_cuda, folder, tmp_path, monkeypatch
):
    monkeypatch.setitem(ARCHITECTURES, "resnet18", NETWORKS["resnext"])
    settings = [*on_cuda, "recipe=finetune", f"model.weights='{saved(random_state(classes=7), tmp_path / 'w.pt')}'"]
    output = card.run(*settings, "ops.conv=fused", "deterministic=true", "audit.at_start=false", network="resnext")
    assert "warning" not in output.stderr.lower()
    assert (result_of(folder)["cuda_graph"], result_of(folder)["top1"]) == (True, 100)
    stock = train(*settings, "device=cpu", "ops=reference", f"run.dir='{tmp_path}/stock'")
    assert result_of(folder)["loss"] == pytest.approx(stock["loss"], rel=0.05)


@pytest.mark.sweep
def test_small_images_replay_as_a_graph_with_padded_shortcuts(card, on_cuda, folder):
    network = "Architecture((1, 1, 0, 0), False, stem_width=8, small_stem=True, padded_shortcuts=True)"
    settings = ["recipe=cifar", "model=resnet20"]
    output = card.run(*on_cuda, *settings, code=f"ARCHITECTURES['resnet20'] = {network}")
    result = result_of(folder)
    assert (result["cuda_graph"], result["audit"], result["backends"]["norm"]) == (True, "passed", "triton")
    assert "on the host, because of augment.padding=4" in output.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("network", ["resnet", "resnext"])
def test_flowers_train_evaluate_and_resume(card, test_data, tmp_path, network):
    flowers = tmp_path / "flowers"  # a few of each class, since the interpreter takes seconds over a batch
    for split, count in {"train": 16, "val": 4}.items():
        for kind in (test_data / "flowers" / split).iterdir():
            (flowers / split / kind.name).mkdir(parents=True)
            for photo in sorted(kind.iterdir())[:count]:
                (flowers / split / kind.name / photo.name).symlink_to(photo)
    settings = ["model=resnet18", "device=cuda", "data=folder", f"data.root='{flowers}'", "data.image_size=32"]
    settings += ["train.batch_size=16", "train.epochs=3", "optim.lr=0.05", "optim.schedule=cosine"]
    settings += ["precision.initial_scale=1024", "data.workers=1", "run.dir=run"]
    folder = tmp_path / "run"

    assert_took_the_tuned_path(folder, card.run(*settings, "train.max_steps=7", network=network))
    resumed = card.run(*settings, network=network)
    assert "resuming from step 7" in resumed.stdout
    assert_took_the_tuned_path(folder, resumed)
    losses = [line["train/loss"] for line in metrics_of(folder) if "train/loss" in line]
    assert losses[-1] < losses[0]
    assert (result_of(folder)["steps"], result_of(folder)["val_images"]) == (15, 20)


@pytest.mark.sweep
def test_a_checkpoint_scores_on_the_card_as_it_did_on_the_cpu(card, tiny, folder, tmp_path, small_resnext):
    trained = train(*tiny, "data.image_size=32", "data.eval_size=32")
    settings = ["mode=eval", f"model.weights='{folder}/checkpoints/last.pt'", "device=cuda", "run.dir=eval"]
    card.run(*settings, "ops.conv=fused", "deterministic=true", "audit.at_start=false", network="four stages")
    scored = result_of(tmp_path / "eval")
    assert (scored["correct1"], scored["backends"]["conv"]) == (trained["correct1"], "triton")
    assert scored["loss"] == pytest.approx(trained["loss"], rel=0.01, abs=1e-3)


@pytest.mark.sweep
def test_bf16_takes_the_tuned_path(card, on_cuda, folder):
    assert_took_the_tuned_path(folder, card.run(*on_cuda, "precision=bf16", network="resnext"))


@pytest.mark.sweep
def test_neither_the_rehearsal_nor_a_signal_in_mid_capture_changes_the_result(card, on_cuda, folder, tmp_path):
    settings = [*on_cuda, "recipe=v2", "model.drop_path=0.2", "audit.at_start=false", "train.max_steps=3"]
    card.run(*settings, "run.dir=plain", network="basic", code=WITHOUT_REHEARSAL)

    signal_in_the_runs_capture = """
        import os, signal
        from halfstep.engine.train_step.step import TrainStep
        update = TrainStep.update

        def update_and_signal(self):
            update(self)
            if torch.cuda.is_current_stream_capturing() and callable(signal.getsignal(signal.SIGTERM)):
                os.kill(os.getpid(), signal.SIGTERM)

        TrainStep.update = update_and_signal
    """
    stopped = card.run(*settings, network="basic", code=signal_in_the_runs_capture, exit_code=128 + signal.SIGTERM)
    assert "stopped by SIGTERM at step 1, and saved" in stopped.stdout
    card.run(*settings, network="basic")
    assert_same_state(folder, tmp_path / "plain")


@pytest.mark.sweep
def test_growing_crops_from_the_ring_resume_in_mid_epoch_bit_for_bit(card, on_cuda, folder, tmp_path):
    settings = [*on_cuda, "data.start_size=24", "data.rise_epochs=[1,1]", "augment.cutmix=1", "ops.norm=reference"]
    settings += ["train.batch_size=16", "train.accumulate=2", "train.max_steps=4", "audit.at_start=false"]
    options = {"network": "basic", "code": WITHOUT_REHEARSAL}
    card.run(*settings, "run.dir=whole", **options)
    card.run(*settings, "data.workers=1", "train.max_steps=1", **options)
    resumed = card.run(*settings, "data.workers=2", **options)
    assert "resize on the device" in resumed.stdout
    assert result_of(folder)["cuda_graph"]
    assert_same_state(folder, tmp_path / "whole")


@pytest.mark.sweep
def test_a_users_model_is_rehearsed_and_left_as_it_was(card, on_cuda, tmp_path):
    program = f"""
        from torch import nn
        from halfstep import engine
        from halfstep.engine.training import rehearsal

        def train(folder):
            torch.manual_seed(0)
            layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            settings = [*{on_cuda[2:]}, "audit.at_start=false", f"run.dir={{folder}}"]
            engine.train(settings, model=nn.Sequential(*layers, nn.Linear(4, 3)))

        train("rehearsed")
        rehearsal.rehearse = lambda _config, _loaders, kernels, *_: kernels
        train("plain")
    """
    card.run(code=program)
    assert_same_state(tmp_path / "rehearsed", tmp_path / "plain")


@pytest.mark.sweep
def test_two_ranks_replay_graphs_and_go_on_with_ddp_if_one_runs_out_of_memory(card, on_cuda, folder, tmp_path):
    settings = [*on_cuda, "audit.at_start=false", "model.zero_init_residual=false", "ops.norm=reference"]
    settings += ["ema.decay=0.9", "ema.every_steps=1", "train.batch_size=24", "train.max_steps=3"]
    rank_1_runs_out_in_the_averages_evaluation = """
        from halfstep.engine.train_step.step import TrainStep
        evaluate, faults = TrainStep.evaluate_with_average, [torch.OutOfMemoryError(), torch.OutOfMemoryError()]

        def run_out(logits, labels):
            raise faults.pop()

        def evaluate_or_run_out(self, batches, watch, watch_average):
            return evaluate(self, batches, watch, run_out if self.world.rank == 1 and faults else watch_average)

        TrainStep.evaluate_with_average = evaluate_or_run_out
    """
    assert "kept on the card" in card.run(*settings, network="basic", ranks=2).stdout
    output = card.run(
        *settings, "run.dir=ddp", network="basic", ranks=2, code=rank_1_runs_out_in_the_averages_evaluation
    )
    assert "out of memory at step 2. Going on without CUDA graphs." in output.stdout
    assert "short of memory at step 2. Validation is streamed from now on." in output.stdout
    assert result_of(tmp_path / "ddp")["loss"] == pytest.approx(result_of(folder)["loss"], rel=1e-3)
    assert [result_of(run)["cuda_graph"] for run in (folder, tmp_path / "ddp")] == [True, False]
    torch.testing.assert_close(*(checkpoint_of(run)["ema"] for run in (folder, tmp_path / "ddp")), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        *(checkpoint_of(run)["model"] for run in (folder, tmp_path / "ddp")), rtol=1e-5, atol=1e-6
    )

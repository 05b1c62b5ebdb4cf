"""timm's models, from the command line to an export that timm loads."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file

from halfstep import engine, ops
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.models.weights import classifier_keys, count_classes, mismatches
from halfstep.scripts import export, predict
from tests.support.evaluations import evaluate
from tests.support.runs import COLOURS, checkpoint_of, halfstep, random_batch, result_of, tiny_run, train
from tests.support.steps import make_train_step
from tests.support.weights import random_state, saved, timm_folder

# timm's own miniatures: a ResNet-D, a network with no residual stages, and one that is built for a single size.
RESNET, OTHER, VIT = "test_resnet", "test_efficientnet", "test_vit"


def run_of(photos, folder, arch):
    return [*tiny_run(photos, folder), "model=timm", f"model.arch={arch}", "data.image_size=32", "data.eval_size=32"]


def without_model(settings):
    return [each for each in settings if not each.startswith(("model=", "model.arch="))]


def published(folder, arch, **config):
    """As on the hub."""
    state = timm.create_model(arch, num_classes=7).state_dict()
    return timm_folder(folder, state, architecture=arch, **config)


@pytest.mark.parametrize("arch", [RESNET, OTHER, VIT])
@pytest.mark.sample("resnet")
def test_a_model_trains_resumes_evaluates_predicts_and_exports(photos, tmp_path, capsys, arch):
    settings = [*run_of(photos, tmp_path / "run", arch), "model.drop_path=0.3", "ema.decay=0.9", "precision=fp32"]
    train(*settings, f"run.dir='{tmp_path}/whole'")
    train(*settings, "train.max_steps=3")
    result = train(*settings)
    resumed, whole = checkpoint_of(tmp_path / "run"), checkpoint_of(tmp_path / "whole")
    torch.testing.assert_close([resumed["model"], resumed["ema"]], [whole["model"], whole["ema"]], rtol=0, atol=0)
    assert result["backends"]["norm"] == ("portable" if arch == RESNET else "reference")

    last = str(tmp_path / "run/checkpoints/last.pt")
    scored = evaluate(last, tmp_path / "eval", "model.use_ema=false")
    assert (scored["model"], scored["loss"]) == (f"timm/{arch}", pytest.approx(result["loss"]))

    assert export.main([last, "--no-ema", "-o", str(tmp_path / "export")]) == 0
    theirs = timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True).eval()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(theirs(images), open_weights(last, ema=False).build_model()(images))
    assert theirs.pretrained_cfg["label_names"] == list(COLOURS)
    assert timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True, num_classes=2)(images).shape == (2, 2)

    capsys.readouterr()
    answers = []
    for source in ([last, "--no-ema"], [str(tmp_path / "export")]):
        assert predict.main([*source, str(photos / "val/red/red0.jpg"), "--json"]) == 0
        answers.append(json.loads(capsys.readouterr().out))
    assert answers[0] == answers[1]


@pytest.mark.sweep
def test_two_ranks_train_from_published_weights_and_export_to_onnx(photos, tmp_path):
    weights = published(tmp_path / "weights", OTHER)
    halfstep(*without_model(run_of(photos, tmp_path / "run", OTHER)), f"model.weights='{weights}'", ranks=2)
    assert result_of(tmp_path / "run")["ranks"] == 2
    assert export.main([str(tmp_path / "run"), "-o", str(tmp_path / "model.onnx")]) == 0  # which checks its logits


def test_a_resnet_is_fused_and_steps_as_timm_does(interpreted):
    def after_a_step(*overrides):
        step = make_train_step("model=timm", f"model.arch={RESNET}", "precision=fp32", *overrides)
        step.step([random_batch("cpu")], 0.01)
        return step.model

    fused, stock = after_a_step(), after_a_step("ops=reference")
    assert any(line.startswith("fused") for line in ops.fusion_report(fused).values())
    assert type(stock) is timm.models.ResNet
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "arch", ["resnet50d", "convnext_atto", "deit_tiny_distilled_patch16_224", "dpn68", "levit_128s"]
)
def test_the_classifier_is_found_whatever_it_is_called(arch):
    with torch.device("meta"):
        model = timm.create_model(arch, num_classes=5)
    state = {key: value for key, value in model.state_dict().items() if not key.endswith("num_batches_tracked")}
    layers = model.pretrained_cfg["classifier"]
    assert {key.rpartition(".")[0] for key in classifier_keys(f"timm/{arch}")} == (
        {layers} if isinstance(layers, str) else set(layers)
    )
    assert (count_classes(state, f"timm/{arch}"), mismatches(state, f"timm/{arch}")) == (5, {})


def test_a_run_takes_its_architecture_from_its_weights_and_keeps_it_without_them(photos, tmp_path, monkeypatch):
    weights = published(tmp_path / "weights", RESNET)
    before = load_file(tmp_path / "weights/model.safetensors")
    settings = [*without_model(run_of(photos, "", RESNET)), f"model.weights='{weights}'", "model.freeze_backbone=true"]
    monkeypatch.chdir(tmp_path)
    train(*settings, "run.dir=null", "train.max_steps=1")
    (folder,) = tmp_path.glob(f"runs/*_{RESNET}_fp16_fused")
    (tmp_path / "weights").rename(tmp_path / "moved")
    assert train(*settings, f"run.dir='{folder}'", "train.max_steps=2")["steps"] == 2
    after = checkpoint_of(folder)["model"]
    assert [key for key in before if not torch.equal(before[key], after[key])] == ["fc.bias", "fc.weight"]


@pytest.mark.usefixtures("small_resnet")
def test_a_dry_run_takes_one_of_ours_from_the_weights_too(tiny, tmp_path, capsys):
    settings = [*without_model(tiny), "run.dry=true", f"model.weights='{saved(random_state(), tmp_path / 'w.pt')}'"]
    train(*settings)
    assert "model  resnet18 in" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"(?s)do not fit timm/test_resnet.*use model=resnet18"):
        train(*settings, "model=timm", f"model.arch={RESNET}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.arch=null", "needs a name"),
        ("model=resnet50d", r"use model=timm model\.arch=resnet50d"),
        ("model=resnet18", "Add model=timm"),
        ("model.arch=resnet50dd", "Did you mean resnet50d"),
        ("model.arch=resnet50d.a1_in1k", r"hf:timm/resnet50d\.a1_in1k"),
        ("recipe=cifar", r"Add model\.stem=standard"),
        ("train.sync_batch_norm=true", "only with halfstep's own"),
        (f"model.arch={VIT} data.eval_size=64 data.eval_resize=64", "one size, here 32 px, and would be given 64"),
        ("model.arch=inception_v3", "cannot take images of 32 px"),
        ("model.arch=inception_v3 model.drop_path=0.1", r"cannot build inception_v3 .*model\.drop_path"),
    ],
)
def test_what_cannot_work_stops_before_the_first_step(photos, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*run_of(photos, tmp_path, RESNET), "run.dry=true", *overrides.split())


def test_a_bare_state_dict_gets_the_input_that_timm_gives_its_architecture(tmp_path):
    path = saved(timm.create_model(VIT).state_dict(), tmp_path / "weights.pt")
    preprocessing = open_weights(path, architecture=f"timm/{VIT}").preprocessing
    assert (preprocessing.size, preprocessing.mean) == (160, (0.5, 0.5, 0.5))


def test_a_bare_state_dict_stops_where_timms_weights_are_normalised_in_several_ways(photos, tmp_path, capsys):
    arch, halves = "mobilenetv4_conv_small", "[0.5,0.5,0.5]"
    path = str(saved(timm.create_model(arch, num_classes=3).state_dict(), tmp_path / "weights.pt"))
    (tmp_path / "classes.txt").write_text("\n".join(COLOURS))
    settings = [*run_of(photos, tmp_path / "run", arch), f"model.weights='{path}'", "run.dry=true"]
    arguments = [path, "--model", arch, "--classes", str(tmp_path / "classes.txt")]
    choices = r"(?s)mean \[0.485, 0.456, 0.406\] and std .*mean \[0.5, 0.5, 0.5\] and std .*"

    with pytest.raises(UserError, match=choices + "data.mean="):
        train(*settings, f"data.mean={halves}")
    with pytest.raises(UserError, match=choices + "data.mean="):
        evaluate(path, tmp_path / "eval", "model=timm", f"model.arch={arch}", f"data.root='{photos}'")
    with pytest.raises(UserError, match=choices + "--mean"):
        predict.main([*arguments, str(photos / "val/red/red0.jpg")])
    named = saved({"arch": arch, "state_dict": torch.load(path)}, tmp_path / "named.pt")
    with pytest.raises(UserError, match=choices + "halfstep export"):
        train(*run_of(photos, tmp_path / "run", RESNET), f"distill.teacher='{named}'", "run.dry=true")

    train(*settings, f"data.mean={halves}", f"data.std={halves}")
    export.main([*arguments, "--mean", halves, "--std", "0.5,0.25,0.5", "-o", str(tmp_path / "export")])
    assert "do not state their preprocessing" in capsys.readouterr().err
    stated = open_weights(str(tmp_path / "export")).preprocessing
    assert (stated.mean, stated.std) == ((0.5, 0.5, 0.5), (0.5, 0.25, 0.5))


def test_weights_for_one_size_are_refused_at_another(photos, tmp_path):
    weights = published(tmp_path / "weights", VIT, input_size=[3, 160, 160], global_pool="token")
    with pytest.raises(UserError, match=r"test_vit from .* here 160 px, and would be given 32"):
        train(*run_of(photos, tmp_path / "run", VIT), f"model.weights='{weights}'")
    with pytest.raises(UserError, match="would be given 64 px"):
        predict.main([weights, str(photos / "val/red/red0.jpg"), "--size", "64"])


def test_a_timm_model_that_was_trained_from_python_is_evaluated_once_it_is_named(photos, tmp_path):
    settings = without_model(run_of(photos, tmp_path / "run", OTHER))
    result = engine.train([*settings, "train.max_steps=1"], model=timm.create_model(OTHER, num_classes=3))
    with pytest.raises(UserError, match=r"model=timm model\.arch=NAME"):
        evaluate(tmp_path / "run", tmp_path / "eval")
    scored = evaluate(tmp_path / "run", tmp_path / "eval", "model=timm", f"model.arch={OTHER}")
    assert scored["loss"] == pytest.approx(result["loss"], rel=1e-3)

import argparse
import functools
import hashlib
import http.server
import os
import threading
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from halfstep.data.augment.crops import centre_crop
from halfstep.data.images.decode import Picture
from halfstep.engine.config.cli import load_config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json
from halfstep.engine.train_step.normalizer import Normalizer
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.weights import Preprocessing, open_weights
from halfstep.engine.weights.description import from_timm_config, to_timm_config
from halfstep.engine.weights.pretrained import load_for_training
from halfstep.models import build_model
from halfstep.models.imagenet import SYNSETS, english_name
from halfstep.ops.runtime.precision import autocast
from tests.support.weights import hub_weights, random_state, saved, timm_folder

CLASSES = ["blue", "green", "red"]


@pytest.fixture
def state(small_resnet):
    return random_state()


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def same_values(loaded, state):
    wanted = {key: value for key, value in state.items() if "num_batches" not in key}
    return all(torch.equal(loaded[key], value) for key, value in wanted.items())


def start_from(source, classes):
    model = build_model("resnet18", len(classes))
    fresh = model.fc.weight.clone()
    line = load_for_training(model, open_weights(source, architecture="resnet18"), classes)
    return model.state_dict(), fresh, line


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed(state, "module._orig_mod."),
        lambda state: {key.replace("layer1.0.", "layer1.0._orig_mod."): value for key, value in state.items()},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
        lambda state: {"model": state, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"state_dict": prefixed(state, "net.backbone."), "arch": "resnet18"},
    ],
    ids=["bare", "ddp and compile", "compiled blocks", "no counters", "torchvision's script", "lightning"],
)
def test_finds_the_state_dict(state, tmp_path, wrap):
    weights = open_weights(saved(wrap(state), tmp_path / "weights.pth"))
    assert (weights.architecture, weights.num_classes, weights.classes) == ("resnet18", 3, None)
    assert same_values(weights.state, state)


def test_detects_the_format_by_content_and_converts_fp16_to_fp32(state, tmp_path):
    halves = {key: value.half() for key, value in state.items()}
    save_file(halves, tmp_path / "really_safetensors.pt")
    torch.save(halves, tmp_path / "really_torch.safetensors")
    torch.save(halves, tmp_path / "before_zip.pth", _use_new_zipfile_serialization=False)
    for path in tmp_path.iterdir():
        assert same_values(open_weights(str(path)).state, {key: value.float() for key, value in halves.items()})


def test_an_average_without_a_score_is_chosen_only_when_asked_for(state, tmp_path):
    average = random_state(seed=2)
    theirs = {"model": state, "model_ema": prefixed(average, "module.") | {"n_averaged": torch.tensor(7)}}
    ours = {"format": 1, "classes": CLASSES, "model": state, "ema": average}
    for content in (theirs, ours):
        source = saved(content, tmp_path / "weights.pt")
        assert same_values(open_weights(source).state, state)
        assert same_values(open_weights(source, ema=True).state, average)
    with pytest.raises(UserError, match="has no EMA weights"):
        open_weights(saved(ours | {"ema": None}, tmp_path / "plain.pt"), ema=True)


def test_pickled_code_does_not_run(state, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="pickled objects"):
        open_weights(saved({"model": state, "extra": MakesFolder()}, tmp_path / "weights.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "bn1.bias"}, r"missing: bn1\.bias"),
        (lambda state: state | {"layer1.0.se.weight": torch.ones(1)}, r"unexpected: layer1\.0\.se\.weight"),
        (lambda state: state | {"conv1.weight": torch.ones(8, 1, 7, 7)}, r"conv1\.weight \(\[8, 1, 7, 7\] for"),
        (lambda state: state | {"fc.bias": torch.full((3,), torch.nan)}, r"NaN in fc\.bias"),
        (lambda state: state | {"fc.bias": torch.ones(3, dtype=torch.int8)}, "not floating-point"),
        (lambda state: {"state_dict": state, "arch": "resnetblur18"}, "is a resnetblur18"),
        (lambda state: {"format": 99, "classes": CLASSES, "model": state}, "Upgrade halfstep"),
        (lambda state: {"format": 1, "classes": CLASSES, "model": state, "config": {"lr": 1}}, "not halfstep's"),
        (lambda state: [1, 2], "holds no state dict"),
    ],
)
def test_refuses_what_does_not_fit(state, tmp_path, change, complaint):
    with pytest.raises(UserError, match=complaint):
        open_weights(saved(change(state), tmp_path / "weights.pt"), architecture="resnet18")


def test_suggests_the_model_that_fits(state, tmp_path):
    with pytest.raises(UserError, match=r"(?s)do not fit resnet50.*use model=resnet18"):
        open_weights(saved(state, tmp_path / "weights.pt"), architecture="resnet50")


def test_refuses_files_that_are_not_weights(state, tmp_path):
    whole = Path(timm_folder(tmp_path / "hub", state), "model.safetensors").read_bytes()
    contents = {
        b"": "cut short",
        b"<html>Not found</html>": "neither a PyTorch",
        b"version https://git-lfs.github.com/spec/v1": "git lfs pull",
        whole[:-10]: "cut short",
        Path(saved(state, tmp_path / "whole.pt")).read_bytes()[:-100]: "cut short",
    }
    for content, complaint in contents.items():
        (tmp_path / "weights.pt").write_bytes(content)
        with pytest.raises(UserError, match=complaint):
            open_weights(str(tmp_path / "weights.pt"))
    sources = {"timm/resnet50": "hf:OWNER/NAME", str(tmp_path): "folder", "hf:a/b/c": "form"}
    for source, complaint in (sources | {"x" * 300: "cannot read", "~$weights.pt": "no file"}).items():
        with pytest.raises(UserError, match=complaint):
            open_weights(source)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"architecture": "resnetaa18"}, "is no model of halfstep's, or of timm"),
        ({"model_args": {"output_stride": 8}}, "output_stride"),
        ({"global_pool": "max"}, "global_pool"),
        ({"label_names": ["one"]}, "names 1 classes"),
        ({"pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0}}, "crop_pct"),
        ({"pretrained_cfg": {"input_size": [3, 224, 224], "mean": [0, 0, float("nan")]}}, "finite"),
    ],
)
def test_a_config_can_rule_out_weights_whose_shapes_fit(state, tmp_path, config, complaint):
    with pytest.raises(UserError, match=complaint):
        open_weights(timm_folder(tmp_path, state, **config))


def test_follows_timms_preprocessing_and_says_where_it_cannot(state, tmp_path):
    settings = {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "lanczos", "mean": [0.5] * 3}
    source = timm_folder(tmp_path, state, pretrained_cfg=settings)
    weights = open_weights(source)
    assert weights.preprocessing == Preprocessing(224, 235, "bicubic", mean=(0.5, 0.5, 0.5))
    assert "lanczos" in weights.caveats[0]
    assert "mean [0.5, 0.5, 0.5]" in start_from(source, CLASSES)[2]


@pytest.mark.parametrize(("mode", "fit"), [("center", "crop"), ("squash", "squash"), ("border", "pad"), ("rrc", None)])
def test_follows_timms_crop_mode(state, tmp_path, mode, fit):
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": mode}
    weights = open_weights(timm_folder(tmp_path, state, pretrained_cfg=settings))
    assert weights.preprocessing == Preprocessing(32, 40, "bicubic", fit=fit or "crop")
    assert bool(weights.caveats) == (fit is None)


def test_every_resize_survives_timms_crop_pct():
    for size in range(24, 300, 5):
        for resize in range(size, size + 50):
            config = to_json(to_timm_config("resnet18", 3, CLASSES, Preprocessing(size, resize)))
            assert from_timm_config(config, "").preprocessing == Preprocessing(size, resize)


@pytest.mark.parametrize(
    ("known", "classes", "rows", "remark"),
    [
        (CLASSES, CLASSES, [0, 1, 2], "with its classifier"),
        (["red", "blue", "green"], CLASSES, [1, 2, 0], "reordered"),
        (None, CLASSES, None, "new classifier: its 3 classes are unnamed"),
        (CLASSES, ["cat", "dog", "red"], None, "new classifier: its 3 classes have other names"),
        (CLASSES, ["blue", "red"], None, "new classifier for 2 classes (it had 3)"),
    ],
)
def test_a_classifier_is_kept_only_for_its_own_classes(state, tmp_path, known, classes, rows, remark):
    loaded, fresh, line = start_from(timm_folder(tmp_path, state, label_names=known), classes)
    assert remark in line
    assert same_values(loaded, {key: value for key, value in state.items() if not key.startswith("fc.")})
    assert torch.equal(loaded["fc.weight"], state["fc.weight"][rows] if rows else fresh)


def test_a_thousand_unnamed_classes_are_imagenets(small_resnet, tmp_path):
    state = random_state(classes=1000)
    source = saved(state, tmp_path / "weights.pt")
    loaded, _, line = start_from(source, list(SYNSETS))
    assert line.endswith("with its classifier")
    assert same_values(loaded, state)
    assert "new classifier" in start_from(source, ["n00000001", *SYNSETS[:-1]])[2]


def test_a_backbone_gets_a_classifier(state, tmp_path):
    backbone = {key: value for key, value in state.items() if not key.startswith("fc.")}
    loaded, _, line = start_from(saved(backbone, tmp_path / "backbone.pt"), CLASSES)
    assert "new classifier" in line
    assert same_values(loaded, backbone)


def test_torchvisions_weights_are_downloaded_once_and_checked(state, tmp_path, monkeypatch):
    content = Path(saved(state, tmp_path / "weights")).read_bytes()
    name = f"resnet18-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    for file in (name, "resnet18-00000000.pth"):
        (tmp_path / file).write_bytes(content)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    published = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.value
    fetch = functools.partial(open_weights, "torchvision:IMAGENET1K_V1", architecture="resnet18")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(published, "url", f"http://127.0.0.1:{server.server_port}/resnet18-00000000.pth")
        with pytest.raises(UserError, match=r"cannot download.*invalid hash"):
            fetch()
        monkeypatch.setattr(published, "url", f"http://127.0.0.1:{server.server_port}/{name}")
        fetch()
        server.shutdown()
    assert same_values(fetch().state, state)
    saved(random_state(seed=2), fetch().path)
    with pytest.raises(UserError, match=r"is damaged.*Delete it"):
        fetch()
    with pytest.raises(UserError, match="Choose from IMAGENET1K_V1"):
        open_weights("torchvision:IMAGENET1K_V2", architecture="resnet18")


def test_torchvisions_weights_bring_their_resize(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    path = Path(saved(torchvision.models.resnet50().state_dict(), cache / "weights"))
    path = path.rename(cache / f"resnet50-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    monkeypatch.setattr(torchvision.models.ResNet50_Weights.IMAGENET1K_V2.value, "url", path.as_uri())
    weights = open_weights("torchvision:IMAGENET1K_V2")
    assert (weights.architecture, weights.preprocessing) == ("resnet50", Preprocessing(224, 232))


def test_synsets_and_names_are_imagenets(test_data):
    lines = (test_data / "imagenet-labels" / "synset_words.txt").read_text().splitlines()
    assert list(SYNSETS) == [line.split()[0] for line in lines]
    assert all(english_name(line[:9]).split()[0] in line for line in lines)
    assert english_name("daisy") is None


@pytest.mark.sweep
@torch.no_grad()
def test_public_weights_give_timms_answers(test_data):
    """On every twentieth photo. docs/design/benchmarks.md has the figures for all of them."""
    weights = hub_weights("timm/resnet50.a1_in1k")
    timm = pytest.importorskip("timm")
    theirs, ours = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), weights.preprocessing
    paths = sorted((test_data / "photos").glob("*/*"))[::20]
    pixels = torch.cat(
        [centre_crop(Picture(path.read_bytes()), ours.resize, ours.size, ours.interpolation) for path in paths]
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = torch.stack([transform(torchvision.datasets.folder.pil_loader(path)) for path in paths])
    assert (ours.normalize(pixels) - images).abs().mean() < 0.002  # a tenth of a grey level

    expected = theirs(ours.normalize(pixels))
    torch.testing.assert_close(weights.build_model()(ours.normalize(pixels)), expected, rtol=0, atol=1e-4)
    config = load_config(["ops=fused", "precision=fp16"])
    ops = OpSet(config, DistributedContext(torch.device("cpu")))
    with autocast(ops.device, torch.float16):
        chosen = weights.build_model(ops.norm_layer())(Normalizer(ops, config.data)(pixels.permute(0, 2, 3, 1))).argmax(
            1, True
        )
    assert (expected.amax(1, True) - expected.gather(1, chosen)).max() < 0.05  # the same class, or a near-tie

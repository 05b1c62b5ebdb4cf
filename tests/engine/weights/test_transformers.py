"""ResNets that the transformers library saved."""

import csv
import json

import pytest
import torch
from PIL import Image

from halfstep.data.images.decode import Picture
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Preprocessing, open_weights
from halfstep.models import ARCHITECTURES
from halfstep.models.imagenet import SYNSETS
from halfstep.models.resnet import Architecture
from halfstep.scripts import export
from tests.engine.evaluation.test_evaluation import evaluate
from tests.scripts.test_predict import answers
from tests.support.weights import hub_weights

LABELS = {0: "red", 1: "architecture", 2: "blue"}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def save(transformers, tmp_path, monkeypatch):
    """Saves a narrow network in `tmp_path`, and makes it the `resnet18`."""

    def save(layer_type="bottleneck", kind="ResNetForImageClassification", **settings):
        is_bottleneck = layer_type == "bottleneck"
        monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((2, 1, 1, 1), is_bottleneck, 1, 8, 8))
        widths = [(32 if is_bottleneck else 8) << stage for stage in range(4)]
        settings = {"embedding_size": 8, "hidden_sizes": widths, "depths": [2, 1, 1, 1], "id2label": LABELS} | settings
        model = getattr(transformers, kind)(transformers.ResNetConfig(layer_type=layer_type, **settings)).eval()
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
        model.save_pretrained(tmp_path)
        return model

    return save


@pytest.mark.parametrize(
    "settings", [{}, {"layer_type": "basic"}, {"layer_type": "basic", "downsample_in_bottleneck": True}], ids=str
)
@torch.no_grad()
def test_a_folder_and_its_file_give_transformers_logits(save, tmp_path, settings):
    theirs, images = save(**settings), torch.randn(2, 3, 40, 40)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        weights = open_weights(str(source))
        assert (weights.classes, weights.caveats, weights.remark) == (list(LABELS.values()), (), "")
        torch.testing.assert_close(weights.build_model()(images), theirs(images).logits, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "setting",
    [{"downsample_in_bottleneck": True}, {"downsample_in_first_stage": True}, {"hidden_act": "gelu"}],
    ids=str,
)
def test_a_network_that_computes_something_else_is_refused(save, tmp_path, setting):
    save(**setting)
    with pytest.raises(UserError, match=f"has {next(iter(setting))}="):
        open_weights(str(tmp_path))


def test_a_backbone_and_default_labels_name_no_classes(save, tmp_path):
    save(kind="ResNetModel")
    weights = open_weights(str(tmp_path))
    assert (weights.num_classes, weights.classes) == (0, None)
    save(id2label={index: f"LABEL_{index}" for index in range(3)})
    weights = open_weights(str(tmp_path))
    assert (weights.num_classes, weights.classes) == (3, None)


def test_a_missing_config_is_noted_and_a_broken_one_refused(save, tmp_path):
    save()
    config = tmp_path / "config.json"
    config.write_text(config.read_text()[:-20])
    with pytest.raises(UserError, match=r"cannot read .*config\.json"):
        open_weights(str(tmp_path))
    config.unlink()
    assert "strides are assumed" in open_weights(str(tmp_path)).caveats[0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "image_mean": [0.1, 0.2, 0.3]}),
        ("ConvNext", {"resample": 2}),
        ("ConvNext", {"size": {"shortest_edge": 28}, "do_normalize": False}),
        ("ConvNext", {"size": {"shortest_edge": 28}, "do_rescale": False, "image_mean": 120, "image_std": 60}),
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
    ids=str,
)
def test_the_preprocessor_is_followed(transformers, save, tmp_path, kind, settings):
    save()
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    noise = torch.randint(256, (6, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    Image.fromarray(noise.numpy()).resize((120, 60)).save(photo := tmp_path / "photo.png")
    ours = open_weights(str(tmp_path)).preprocessing
    theirs = processor(Image.open(photo), return_tensors="pt").pixel_values
    one_level = 1 / 255 / min(ours.std)
    torch.testing.assert_close(ours.normalize(ours.crop(Picture(photo.read_bytes()))), theirs, rtol=0, atol=one_level)


def test_every_reader_places_the_crop_as_transformers_does(transformers, save, tmp_path, capsys, monkeypatch):
    model, processor = save("basic"), transformers.ConvNextImageProcessor(size={"shortest_edge": 28})
    model.classifier[1].weight.data *= 0.01  # so that no probability is 1
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    (folder := tmp_path / "data/val/red").mkdir(parents=True)
    Image.fromarray(torch.randint(256, (32, 35, 3), dtype=torch.uint8).numpy()).save(photo := folder / "a.png")
    expected = model(**processor(Image.open(photo), return_tensors="pt")).logits.softmax(1).max().item()
    monkeypatch.setattr("halfstep.models.export.reloaded", lambda *_: ("", open_weights(str(tmp_path)).build_model()))
    export.main([str(tmp_path), "-o", str(tmp_path / "export")])
    for source in (tmp_path, tmp_path / "export"):
        assert answers(capsys, source, photo)[0]["predictions"][0]["probability"] == pytest.approx(expected, abs=1e-5)
    evaluate(tmp_path, tmp_path / "eval", "data=folder", f"data.root='{tmp_path / 'data'}'", "precision=fp32")
    (row,) = csv.DictReader((tmp_path / "eval/predictions.csv").read_text().splitlines())
    assert float(row["probability_1"]) == pytest.approx(expected, abs=1e-5)


def test_an_early_preprocessor_file_and_a_bad_one(save, tmp_path):
    save()
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "resample": 1}))
    weights = open_weights(str(tmp_path))
    assert weights.preprocessing == Preprocessing(224, 256, "bicubic", (0.5,) * 3, (0.5,) * 3, round_down=True)
    assert "lanczos" in weights.caveats[0]
    for settings in ({"size": {"longest_edge": 9}}, {"size": 224, "crop_pct": 0}, {"image_std": [1, 0, 1]}, []):
        path.write_text(json.dumps(settings))
        with pytest.raises(UserError, match=r"cannot read .*preprocessor_config\.json"):
            open_weights(str(tmp_path))


@pytest.mark.sweep
@torch.no_grad()
def test_microsofts_resnet_gives_transformers_logits(transformers, test_data):
    """On every twentieth photo. docs/design/benchmarks.md has the figures for all of them."""
    weights = hub_weights("microsoft/resnet-50")
    assert (weights.classes, weights.preprocessing) == (
        list(SYNSETS),
        Preprocessing(224, 256, "bicubic", round_down=True),
    )
    theirs = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    photos = [Image.open(path) for path in sorted((test_data / "photos").glob("*/*"))[::20]]
    images = processor(photos, return_tensors="pt").pixel_values
    torch.testing.assert_close(weights.build_model()(images), theirs(images).logits, rtol=0, atol=1e-4)

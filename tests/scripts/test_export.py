import json
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

from halfstep.data.augment.crops import centre_crop
from halfstep.data.images.decode import Picture
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import Preprocessing, open_weights
from halfstep.engine.weights.description import to_timm_config
from halfstep.models import export as formats
from halfstep.models.resnet import ARCHITECTURES
from halfstep.scripts import export
from tests.support.bottlenecks import SMALL_RESNEXT
from tests.support.runs import SMALL_RESNET
from tests.support.weights import random_state, saved, timm_folder

CLASSES = ["=blue", "grün", "red"]
PREPROCESSING = Preprocessing(32, 37)


def checkpoint_in(folder):
    config = {"model": {"name": "resnet18"}, "data": {"eval_size": 32, "eval_resize": 37}}
    return saved({"format": 1, "classes": CLASSES, "model": random_state(), "config": config}, folder / "best.pt")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A full-width checkpoint, since torchvision and timm build no narrower model."""
    return checkpoint_in(tmp_path_factory.mktemp("run"))


@torch.no_grad()
def test_torchvision_timm_and_halfstep_load_the_safetensors(checkpoint, photos, tmp_path):
    assert export.main([checkpoint, "-o", str(tmp_path)]) == 0
    torchvision.models.resnet18(num_classes=3).load_state_dict(load_file(tmp_path / "model.safetensors"))

    timm, photo = pytest.importorskip("timm"), photos / "val/red/red0.jpg"
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open(photo))[None]
    ours = PREPROCESSING.normalize(centre_crop(Picture(photo.read_bytes()), 37, 32))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0.04)  # two grey levels
    torch.testing.assert_close(model(ours), open_weights(checkpoint).build_model()(ours), rtol=1e-4, atol=1e-4)
    assert model.pretrained_cfg["label_names"] == CLASSES

    alone = open_weights(str((tmp_path / "model.safetensors").rename(tmp_path / "renamed.safetensors")))
    assert (alone.classes, alone.preprocessing) == (CLASSES, PREPROCESSING)


def export_onnx(folder, network):
    """Gives the file, and the model that it should match."""
    pytest.importorskip("onnxruntime")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", network)
        checkpoint, path = checkpoint_in(folder), folder / "new" / "colours.onnx"
        assert export.main([checkpoint, "-o", str(path), "--size=64"]) == 0
        return path, open_weights(checkpoint).build_model()


@pytest.fixture(scope="module")
def resnet_onnx(tmp_path_factory):
    return export_onnx(tmp_path_factory.mktemp("onnx"), SMALL_RESNET)


@pytest.fixture
def resnext_onnx(tmp_path):
    return export_onnx(tmp_path, SMALL_RESNEXT)


@torch.no_grad()
def test_onnxruntime_gives_the_models_logits_at_any_batch_size(resnet_onnx):
    path, model = resnet_onnx
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    for images in (torch.randn(1, 3, 64, 64), torch.randn(7, 3, 64, 64)):
        (logits,) = session.run(None, {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model(images), rtol=1e-4, atol=1e-4)
    config = json.loads(path.with_suffix(".json").read_text())
    assert (config["label_names"], config["resize"]) == (CLASSES, 2 * 37)
    assert json.loads(session.get_modelmeta().custom_metadata_map["config"]) == config
    assert str(Path(formats.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("fault", [1e-2, torch.nan])
def test_a_wrong_export_is_not_written(small_resnet, tmp_path, monkeypatch, fault):
    checkpoint = checkpoint_in(tmp_path)
    model = open_weights(checkpoint).build_model()
    monkeypatch.setattr(formats, "reloaded", lambda *_: ("torchvision", lambda images: model(images) * (1 + fault)))
    with pytest.raises(UserError, match="Nothing was written"):
        export.main([checkpoint, "-o", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_it_overwrites_an_export_only_with_force_and_never_its_input(checkpoint, tmp_path):
    for content in ("another program's", '{"architecture": "x86"}'):
        (tmp_path / "config.json").write_text(content)
        with pytest.raises(UserError, match=r"config\.json exists, and is not an export's"):
            export.main([checkpoint, "-o", str(tmp_path), "--force"])

    (tmp_path / "config.json").write_text(json.dumps(to_timm_config("resnet18", 2, ["a", "b"], PREPROCESSING)))
    (tmp_path / "model.onnx").touch()
    with pytest.raises(UserError, match="replace it with --force"):
        export.main([checkpoint, "-o", str(tmp_path)])
    with pytest.raises(UserError, match=r"also describes .*model\.onnx, and would no longer fit it"):
        export.main([checkpoint, "-o", str(tmp_path), "--force"])
    (tmp_path / "model.onnx").unlink()
    assert export.main([checkpoint, "-o", str(tmp_path), "--force"]) == 0

    source = timm_folder(tmp_path / "hub", load_file(tmp_path / "model.safetensors"), resize=37)
    (tmp_path / "link").symlink_to(source)
    for output in ("link", "hub/config.safetensors"):
        with pytest.raises(UserError, match="is what is being exported"):
            export.main([source, "-o", str(tmp_path / output), "--force"])


@pytest.mark.parametrize("suffix", ["safetensors", pytest.param("onnx", marks=pytest.mark.sweep)])
def test_a_model_file_that_is_no_export_is_replaced_only_if_it_is_named(small_resnet, tmp_path, monkeypatch, suffix):
    checkpoint, theirs = checkpoint_in(tmp_path), tmp_path / f"model.{suffix}"
    model = open_weights(checkpoint).build_model()
    monkeypatch.setattr(formats, "reloaded", lambda *_: ("torchvision", model))
    theirs.write_bytes(content := formats.to_safetensors(model, {}))
    into_folder = [checkpoint, "-o", str(tmp_path), "--format", suffix, "--force"]
    with pytest.raises(UserError, match=f"{theirs} exists, and is not an export's"):
        export.main(into_folder)
    with pytest.raises(UserError, match="replace it with --force"):
        export.main([checkpoint, "-o", str(theirs)])
    assert theirs.read_bytes() == content
    assert export.main([checkpoint, "-o", str(theirs), "--force"]) == 0
    monkeypatch.setattr(formats, "to_onnx", lambda *_: theirs.read_bytes())  # the same model again, for speed
    assert export.main(into_folder) == 0


def test_a_json_file_or_a_link_beside_the_output_is_never_replaced(small_resnet, tmp_path):
    (tmp_path / "notes.json").write_text('{"architecture": "resnet18", "resize": 256}')
    (tmp_path / "link.json").symlink_to("unmounted")
    for name in ("notes", "link"):
        with pytest.raises(UserError, match=rf"{name}\.json exists, and is not an export's"):
            export.main([checkpoint_in(tmp_path), "-o", str(tmp_path / f"{name}.safetensors"), "--force"])


@pytest.mark.parametrize("exported", ["resnet_onnx", pytest.param("resnext_onnx", marks=pytest.mark.sweep)])
def test_opencv_gives_the_models_logits(request, exported):
    cv2 = pytest.importorskip("cv2")
    path, model = request.getfixturevalue(exported)
    theirs = cv2.dnn.readNetFromONNX(str(path))
    for images in (torch.randn(1, 3, 64, 64), torch.randn(3, 3, 64, 64)):
        theirs.setInput(images.numpy())
        torch.testing.assert_close(torch.from_numpy(theirs.forward()), model(images).detach(), rtol=1e-4, atol=1e-4)

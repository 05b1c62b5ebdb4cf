"""A run's fit, mean and deviation, from training through to everything that reads its weights."""

import shutil
from operator import itemgetter

import numpy as np
import pytest
import torch
from PIL import Image

from halfstep.data.augment.crops import MEAN
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.scripts import export
from halfstep.scripts.parity.scoring import Evaluator
from halfstep.scripts.runs import Run
from tests.engine.evaluation.test_evaluation import evaluate
from tests.scripts.test_predict import answers
from tests.support.runs import checkpoint_of, tiny_run, train
from tests.support.weights import random_state, saved, timm_folder

WHOLE = ("augment.hflip=0", "augment.min_area=1")
STATISTICS = ("data.mean=[0.9,0.1,0.3]", "data.std=[0.5,0.2,0.4]")


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """Wide pictures whose class is the end that has a red mark. A flip swaps it, and a centre crop cuts it off."""
    root, rng = tmp_path_factory.mktemp("sides"), np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 8)):
        for number in range(count):
            background = np.array(Image.fromarray(rng.integers(256, size=(4, 12, 3), dtype=np.uint8)).resize((96, 32)))
            for side, left in (("left", 1), ("right", 83)):
                pixels = background.copy()
                pixels[4:28, left : left + 12] = (255, 0, 0)
                (root / split / side).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / split / side / f"{number}.png")
    return root


def loss_of(logits, paths):
    return torch.nn.functional.cross_entropy(logits, torch.tensor([int(path.parent.name == "right") for path in paths]))


@pytest.mark.sweep
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_a_mark_at_the_edge_is_learnt_and_every_reader_agrees(sides, tmp_path, capsys, fit):
    timm, onnxruntime = pytest.importorskip("timm"), pytest.importorskip("onnxruntime")
    settings = [*tiny_run(sides, tmp_path / "run"), "precision=fp32", "data.image_size=32", "train.epochs=12"]
    trained = train(*settings, f"data.fit={fit}", *WHOLE, *STATISTICS, "data.interpolation=bicubic", "optim.lr=0.01")
    assert trained["top1"] > 90
    last, paths = tmp_path / "run/checkpoints/last.pt", sorted(sides.glob("val/*/*"))
    assert evaluate(last, tmp_path / "eval", "data.fit=crop")["top1"] == 50

    for kind in export.FORMATS:
        assert export.main([str(last), "-o", str(tmp_path / "export"), "--format", kind]) == 0
    model = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(path)) for path in paths])
    (in_onnx,) = onnxruntime.InferenceSession(tmp_path / "export/model.onnx").run(None, {"images": images.numpy()})
    for logits in (model(images), torch.from_numpy(in_onnx)):
        assert loss_of(logits, paths).item() == pytest.approx(trained["loss"], rel=0.02)
    assert answers(capsys, tmp_path / "export", *paths) == answers(capsys, last, *paths)


@pytest.mark.parametrize("fit", ["pad", pytest.param("squash", marks=pytest.mark.sweep)])
def test_evaluation_predict_and_parity_see_what_validation_saw(small_resnet, sides, tmp_path, capsys, fit):
    folder, paths = tmp_path / "run", sorted(sides.glob("val/*/*"))
    trained = train(*tiny_run(sides, folder), "precision=fp32", "train.epochs=1", f"data.fit={fit}", *STATISTICS)
    theirs = open_weights(str(folder)).preprocessing
    assert (theirs.fit, theirs.resize, theirs.mean, theirs.std) == (fit, 24, (0.9, 0.1, 0.3), (0.5, 0.2, 0.4))
    assert evaluate(folder, tmp_path / "eval")["loss"] == trained["loss"]

    found = answers(capsys, folder, *paths)
    chances = [[each["probability"] for each in sorted(a["predictions"], key=itemgetter("index"))] for a in found]
    assert loss_of(torch.tensor(chances).log(), paths).item() == pytest.approx(trained["loss"], rel=1e-5)

    evaluator = Evaluator([f"data.root='{sides}'", "data.workers=0", "device=cpu"], tmp_path / "marks.json")
    assert evaluator.score(Run(folder)).top1 == trained["top1"]
    ((loaders, train_step),) = evaluator._opened.values()
    assert loaders.validate(train_step.evaluate)[0].loss == pytest.approx(trained["loss"], rel=1e-5)


def stating_a_mean(folder):
    return timm_folder(folder, random_state(), pretrained_cfg={"input_size": [3, 32, 32], "mean": [0.9, 0.1, 0.3]})


def test_fine_tuning_takes_the_weights_mean_and_resumes_without_them(small_resnet, tiny, tmp_path):
    settings = [*tiny, "precision=fp32", "data.fit=pad", "train.max_steps=2"]
    settings += ["data.interpolation=bilinear"]
    stated, bare = stating_a_mean(tmp_path / "weights"), saved(random_state(), tmp_path / "bare.pt")
    train(*settings, f"model.weights='{stated}'", "train.max_steps=1")
    shutil.rmtree(stated)
    train(*settings, f"model.weights='{stated}'", "run.dry=true")
    resumed = train(*settings, f"model.weights='{stated}'")
    told = train(*settings, f"model.weights='{bare}'", STATISTICS[0], f"run.dir='{tmp_path / 'told'}'")
    assert resumed["loss"] == told["loss"]
    with pytest.raises(UserError, match=r"data.mean was \[0.9, 0.1, 0.3\]"):
        train(*settings, f"model.weights='{stated}'", "data.mean=[0,0,0]")


@pytest.mark.sweep
def test_the_command_line_and_a_run_older_than_the_keys_keep_their_mean(small_resnet, tiny, tmp_path):
    settings = [*tiny, f"model.weights='{stating_a_mean(tmp_path / 'weights')}'"]
    train(*settings, "train.max_steps=1", "data.mean=[0.485,0.456,0.406]")
    older = checkpoint_of(tmp_path / "run")
    assert [older["config"]["data"].pop(key) for key in ("mean", "std", "fit")] == [list(MEAN), None, "crop"]
    del older["inputs"]  # which no such run has
    saved(older, tmp_path / "run/checkpoints/last.pt")
    train(*settings, "train.max_steps=2")
    assert open_weights(str(tmp_path / "run/checkpoints/last.pt")).preprocessing.mean == MEAN

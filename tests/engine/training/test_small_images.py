import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from halfstep.data.augment.crops import random_shift
from halfstep.data.sampler import Request
from halfstep.engine.config.cli import load_config
from halfstep.engine.loading.datasets import open_dataset
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.scripts import export
from tests.support.evaluations import evaluate
from tests.support.runs import checkpoint_of, train
from tests.support.weights import make_exportable


def test_padded_crops_are_torchvisions_and_equally_likely():
    image = torch.arange(1, 49, dtype=torch.uint8).view(1, 3, 4, 4)
    torch.manual_seed(0)
    theirs = {transforms.RandomCrop(4, padding=1)(image).numpy().tobytes() for _ in range(200)}
    ours = Counter(random_shift(image, 1, random.Random(seed)).numpy().tobytes() for seed in range(1800))
    assert ours.keys() == theirs
    assert all(150 < count < 250 for count in ours.values())


def test_the_cifar_recipe_only_moves_and_flips_an_image_and_validates_on_all_of_it(tmp_path):
    rng, stored = np.random.default_rng(0), {}
    for split in ("train", "val"):
        for name in "ab":
            (tmp_path / split / name).mkdir(parents=True)
            stored[split, name] = rng.integers(1, 256, (32, 32, 3), dtype=np.uint8)
            Image.fromarray(stored[split, name]).save(tmp_path / split / name / "0.png")
    config = load_config(["recipe=cifar", "data=folder", f"data.root='{tmp_path}'"])
    data = open_dataset(config.data, config.augment, pinned=False)
    assert np.array_equal(data.val.load(Request([0], [])).batch.images[0], stored["val", "a"])

    padded = np.pad(stored["train", "a"], ((4, 4), (4, 4), (0, 0)))
    moved = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    allowed = {view.tobytes() for each in moved for view in (each, each[:, ::-1])}
    views = {view.numpy().tobytes() for view in data.train.load(Request([0] * 200, list(range(200)))).batch.images}
    assert views <= allowed
    assert len(views) > 100


@pytest.mark.parametrize(("model", "name"), [("resnet20", "resnet20"), ("resnet18", "resnet18_small_stem")])
def test_a_small_model_evaluates_and_exports_without_being_named(tiny, folder, tmp_path, monkeypatch, model, name):
    make_exportable(monkeypatch)
    result = train(*tiny, "recipe=cifar", f"model={model}", "train.max_steps=1", "precision=fp32")
    assert checkpoint_of(folder)["model"]["conv1.weight"].shape[2:] == (3, 3)
    last = folder / "checkpoints/last.pt"
    assert evaluate(last, tmp_path / "eval", "precision=fp32")["loss"] == pytest.approx(result["loss"])
    assert export.main([str(last), "-o", str(tmp_path / "export")]) == 0
    assert open_weights(str(tmp_path / "export")).architecture == name


@pytest.mark.parametrize(("size", "is_said"), [(224, True), (96, False)])
def test_a_crop_far_larger_than_the_images_is_pointed_out(photos, capsys, size, is_said):
    train("run.dry=true", "data=folder", f"data.root='{photos}'", "train.batch_size=4", f"data.image_size={size}")
    assert ("recipe=cifar" in capsys.readouterr().out) == is_said


def test_padding_that_could_hide_the_image_is_refused(tiny):
    with pytest.raises(UserError, match=r"augment\.padding=40 could move all"):
        train(*tiny, "augment.padding=40")

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from halfstep.data.augment import crops as augment
from halfstep.data.augment.crops import INTERPOLATIONS, centre_crop, pick_interpolation, random_box, random_crop
from halfstep.data.images.decode import Picture


@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 400), (1000, 20)])
def test_crops_are_distributed_as_torchvisions(width, height):
    torch.manual_seed(0)
    rng, image, count = random.Random(0), Image.new("L", (width, height)), 1500
    ours = np.array([random_box(width, height, rng) for _ in range(count)])
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    theirs = np.array([(left, top, left + w, top + h) for top, left, h, w in theirs])
    for a, b in zip(ours.T, theirs.T, strict=True):
        distance = max(abs((a <= edge).mean() - (b <= edge).mean()) for edge in np.unique(a))
        assert distance < 1.95 * (2 / count) ** 0.5  # Kolmogorov-Smirnov at 0.1%


def distance_from_torchvision(encoded, short_side, size):
    expected = transforms.CenterCrop(size)(
        transforms.Resize(short_side)(Image.open(io.BytesIO(encoded)).convert("RGB"))
    )
    return np.abs(centre_crop(Picture(encoded), short_side, size)[0].permute(1, 2, 0).numpy() - np.array(expected, int))


def noise(height, width):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("shape", [(375, 500), (333, 101), (20, 31), (64, 64), (1, 1)])
def test_the_evaluation_crop_is_torchvisions(shape):
    assert distance_from_torchvision(noise(*shape), 64, 56).max() <= 2


def test_real_photos_are_within_one_grey_level_of_torchvisions(test_data):
    paths = sorted((test_data / "photos").glob("*/*"))[::5]
    assert max(distance_from_torchvision(path.read_bytes(), 256, 224).mean() for path in paths) < 1


def test_a_thin_strip_is_not_blown_up(monkeypatch):
    sizes, real = [], augment.resize
    monkeypatch.setattr(augment, "resize", lambda pixels, *size: sizes.append(size[:2]) or real(pixels, *size))
    assert centre_crop(Picture(noise(1, 30_000)), 256, 224).shape == (1, 3, 224, 224)
    assert sizes == [(256, 16 * 256)]


def test_a_training_view_is_pillows_crop_and_is_flipped_half_of_the_time():
    encoded, flipped = noise(150, 200), 0
    for seed in range(100):
        box = random_box(200, 150, random.Random(seed))
        expected = np.array(Image.open(io.BytesIO(encoded)).crop(box).resize((32, 32), Image.Resampling.BILINEAR), int)
        ours = random_crop(Picture(encoded), 32, random.Random(seed)).resized(32)[0].permute(1, 2, 0).numpy()
        errors = [np.abs(view - expected).max() for view in (ours, ours[:, ::-1])]
        assert min(errors) <= 2
        flipped += errors[1] < errors[0]
    assert 35 <= flipped <= 65


def test_a_bicubic_view_is_pillows_and_a_random_one_is_either():
    encoded, bicubic = noise(150, 200), 0
    for seed in range(60):
        drawn = random_crop(Picture(encoded), 32, rng := random.Random(seed))
        views = {name: drawn.resized(32, pick_interpolation(name, rng)) for name in INTERPOLATIONS}
        crop = Image.open(io.BytesIO(encoded)).crop(random_box(200, 150, random.Random(seed)))
        expected, ours = (
            np.array(crop.resize((32, 32), Image.Resampling.BICUBIC), int),
            views["bicubic"][0].permute(1, 2, 0).numpy(),
        )
        assert min(np.abs(view - expected).max() for view in (ours, ours[:, ::-1])) <= 2
        assert any(torch.equal(views["random"], views[name]) for name in ("bilinear", "bicubic"))
        bicubic += torch.equal(views["random"], views["bicubic"])
    assert 18 <= bicubic <= 42

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from data.augment import centre_crop, random_box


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


@pytest.mark.parametrize("shape", [(375, 500), (333, 101), (20, 31), (64, 64)])
def test_the_evaluation_crop_is_torchvisions(shape):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    expected = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    assert np.array_equal(centre_crop(image, 64, 56), expected)

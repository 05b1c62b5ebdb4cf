import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from halfstep.data.policies import Policy

PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
IMAGE = torch.from_numpy(PIXELS).permute(2, 0, 1)[None]


@pytest.mark.parametrize(("name", "kind"), [("trivial", v2.TrivialAugmentWide), ("rand", v2.RandAugment)])
def test_a_policy_is_torchvisions_and_leaves_the_global_generator_alone(name, kind):
    for seed in range(10):
        torch.manual_seed(seed)
        expected = kind(interpolation=InterpolationMode.BILINEAR)(Image.fromarray(PIXELS))
        state = torch.get_rng_state()
        assert np.array_equal(Policy(name)(IMAGE, seed)[0].permute(1, 2, 0), expected)
        assert torch.equal(torch.get_rng_state(), state)


def test_erasing_paints_the_mean_colour_as_often_as_asked():
    views = [Policy(erasing=0.25)(IMAGE, seed)[0].permute(1, 2, 0).numpy() for seed in range(200)]
    erased = [view[(view != PIXELS).any(2)] for view in views if (view != PIXELS).any()]
    assert 30 <= len(erased) <= 70
    assert (np.concatenate(erased) == (124, 116, 104)).all()

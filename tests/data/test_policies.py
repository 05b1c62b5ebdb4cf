import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from halfstep.data.augment.policies import Policy
from tests.support.runs import ROOT

PIXELS = np.random.default_rng(0).integers((10, 30, 0), (200, 256, 180), size=(23, 32, 3), dtype=np.uint8)
GREY = (124, 116, 104)


def augmented(policy, seed, interpolation="bilinear", pixels=PIXELS):
    image = torch.from_numpy(pixels.copy())[None].permute(0, 3, 1, 2)
    view = policy(image, seed, interpolation)[0].permute(1, 2, 0).numpy()
    assert np.array_equal(image[0].permute(1, 2, 0), pixels)
    return view


@pytest.mark.sample("bilinear-150")
@pytest.mark.parametrize(("interpolation", "seeds"), [("bilinear", 150), ("bilinear", 2000), ("bicubic", 1000)])
@pytest.mark.parametrize(("name", "kind"), [("trivial", v2.TrivialAugmentWide), ("rand", v2.RandAugment)])
def test_a_seed_gives_torchvisions_pixels_without_the_global_generator(name, kind, interpolation, seeds):
    theirs, erase = kind(interpolation=InterpolationMode(interpolation)), v2.RandomErasing(0.3, value=GREY)
    for seed in range(2**62, 2**62 + seeds):
        torch.default_generator.manual_seed(seed)
        expected = erase(v2.functional.pil_to_tensor(theirs(Image.fromarray(PIXELS)))).permute(1, 2, 0)
        state = torch.get_rng_state()
        assert np.array_equal(augmented(Policy(name, 0.3), seed, interpolation), expected)
        assert torch.equal(torch.get_rng_state(), state)


def test_erasing_paints_the_mean_colour_as_often_as_asked():
    views = [augmented(Policy(erasing=0.25), seed) for seed in range(200)]
    erased = [view[(view != PIXELS).any(2)] for view in views if (view != PIXELS).any()]
    assert 30 <= len(erased) <= 70
    assert (np.concatenate(erased) == GREY).all()


def timms(name, interpolation):
    """As timm's training script builds it."""
    from timm.data import create_transform

    random.seed(0)
    np.random.seed(0)
    return create_transform(32, is_training=True, auto_augment=name, interpolation=interpolation, separate=True)[1]


def distinct(views):
    return np.array([np.frombuffer(view, np.uint8) for view in {view.tobytes() for view in views}], np.int16)


@pytest.mark.sample("m7|m3-")
@pytest.mark.parametrize(
    ("options", "interpolation"),
    [
        ("m7-inc1", "bicubic"),
        ("m6-inc1", "random"),
        ("m3", "bilinear"),
        ("m30", "bicubic"),
        ("m24-mmax30-inc1", "random"),
    ],
)
def test_each_op_of_timms_randaugment_gives_timms_pixels(options, interpolation):
    name, image = f"rand-n1-p1-{options}", Image.fromarray(PIXELS)
    ops = timms(name, interpolation).transforms[0].ops
    theirs = distinct(op(image) for op in ops for _ in range(30))
    ours = distinct(augmented(Policy(name), seed, interpolation) for seed in range(500))
    errors = np.abs(theirs[:, None] - ours)
    same = (errors.max(2) <= 1) & (errors.mean(2) < 0.05)  # a level that falls on a whole number may round either way
    assert same.any(0).all()
    assert same.any(1).all()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["rand-m7-mstd0.5-inc1", "rand-m2-mstd6-n1-p1-inc1", "rand-mstd101-n3-p0.8", "rand-m14-mstd3-mmax15-inc1"]
)
def test_timms_randaugment_is_distributed_as_timms(name):
    from scipy.stats import ks_2samp

    transform, count = timms(name, "random"), 5000
    ours = np.array([augmented(Policy(name), seed, "random") for seed in range(count)], int)
    theirs = np.array([np.array(transform(Image.fromarray(PIXELS))) for _ in range(count)], int)
    for measure in (lambda views: abs(views - PIXELS), lambda views: views, lambda views: views == GREY):
        assert ks_2samp(*(measure(views).mean((1, 2, 3)).round(1) for views in (ours, theirs))).pvalue > 1e-3


def test_timms_randaugment_draws_from_the_seed_alone():
    policy, state = Policy("rand-m7-mstd0.5-inc1", 0.5), random.getstate()
    first, second = ([augmented(policy, seed, "random").tobytes() for seed in range(20)] for _ in range(2))
    assert first == second
    assert len(set(first)) > 10
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("augmix-m3", "not a policy"),
        ("rand-m7-m8", "gives m twice"),
        *[(f"rand-{bad}", f"option '{bad}'") for bad in ("", "m7.5", "p1.5", "inc2", "mmax0", "mstdinf", "t3a")],
    ],
)
def test_an_unknown_policy_or_option_is_refused(name, reason):
    with pytest.raises(ValueError, match=reason):
        Policy(name)


def test_a_name_can_be_checked_without_the_heavy_imports():
    code = "import sys, halfstep.data.augment.policy_names; assert not {'torch', 'numpy', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

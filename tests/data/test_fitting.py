import io
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from halfstep.data.augment import crops as augment
from halfstep.data.augment.crops import GREY, centre_crop, mean_colour, random_box, random_crop
from halfstep.data.augment.policies import Policy
from halfstep.data.batches import EvalImages, TrainImages
from halfstep.data.images.decode import Picture
from halfstep.data.sampler import Request
from halfstep.engine.config.cli import load_config
from halfstep.engine.loading.datasets import open_dataset
from tests.data.test_augment import noise
from tests.data.test_policies import PIXELS, augmented
from tests.data.test_raw import repack
from tests.support.layouts import encode, write

SHAPES = [(32, 192), (333, 101), (20, 31), (64, 64), (45, 46), (1, 1)]
MEAN, FILL = (1.0, 0.0, 0.2), (255, 0, 51)


def view_of(picture, size, seed, *area, **options):
    return random_crop(picture, size, random.Random(seed), *area, **options).resized(size, fill=FILL)


def as_array(view):
    return view[0].permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize(("fit", "mode"), [("squash", "squash"), ("pad", "border")])
@pytest.mark.parametrize("resize", [32, 37])
def test_the_evaluation_view_is_timms(fit, mode, resize):
    timm = pytest.importorskip("timm")
    theirs = timm.data.create_transform(32, crop_pct=32 / (resize + 0.01), crop_mode=mode, mean=MEAN, normalize=False)
    for encoded in (noise(*shape) for shape in SHAPES):
        ours = centre_crop(Picture(encoded), resize, 32, fit=fit, fill=mean_colour(MEAN))
        assert np.abs(as_array(ours) - as_array(theirs(Image.open(io.BytesIO(encoded)))[None])).max() <= 2


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_a_training_view_of_the_whole_area_is_the_evaluation_view(fit):
    for picture in (Picture(noise(*shape)) for shape in [*SHAPES, (1, 3000), (3000, 1)]):
        whole = centre_crop(picture, 32, 32, fit=fit, fill=FILL)
        for seed in range(20):
            assert torch.equal(view_of(picture, 32, seed, 1, hflip=0, fit=fit), whole)


@pytest.mark.parametrize("fit", ["squash", "pad"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_training_view_is_a_crop_of_the_square(fit, turned):
    pixels = np.zeros((200, 250, 3), np.uint8)
    pixels[..., 0], pixels[..., 1] = np.arange(250), np.arange(200)[:, None]
    image = Image.fromarray(pixels.transpose(1, 0, 2) if turned else pixels)
    square = image.resize((250, 250)) if fit == "squash" else Image.new("RGB", (250, 250), FILL)
    if fit == "pad":
        square.paste(image, (25, 0) if turned else (0, 25))
    picture, compared = Picture(encode(np.array(image), "PNG")), 0
    for seed in range(60):
        box = random_box(250, 250, random.Random(seed), 0.3)
        start, end = box[::2] if turned else box[1::2]
        if fit == "squash" or (start < 25) == (end > 225):  # the others slide
            ours = as_array(view_of(picture, 64, seed, 0.3, hflip=0, fit=fit))
            error = np.abs(ours - np.array(square.crop(box).resize((64, 64)))).max(2)
            # A padded picture lands on whole pixels, each 4 levels of the ramp, and Pillow blurs its two edges.
            assert error.max() <= 2 if fit == "squash" else (error > 5).mean() <= 4 / 64
            compared += 1
    assert compared >= 20


@pytest.mark.parametrize("shape", [(1, 3000), (3000, 1), (32, 192)])
def test_no_view_is_all_padding(shape):
    picture = Picture(noise(*shape))
    for seed in range(100):
        assert (as_array(view_of(picture, 24, seed, fit="pad")) != FILL).any()


@pytest.mark.parametrize("shape", [(1, 30_000), (30_000, 1)])
def test_a_squashed_strip_is_shortened_before_it_is_widened(shape, monkeypatch):
    widened, real = [], augment.F.interpolate

    def interpolate(image, size, **options):
        widened.append(image.shape[2] * size[1])  # torch resizes each row first
        return real(image, size, **options)

    monkeypatch.setattr(augment.F, "interpolate", interpolate)
    ramp = np.linspace(0, 255, 30_000).repeat(3).reshape(*shape, 3).astype(np.uint8)
    view = as_array(centre_crop(Picture(encode(ramp, "PNG")), 224, 224, fit="squash"))
    assert np.abs(view - np.array(Image.fromarray(ramp).resize((224, 224)))).max() <= 2
    assert max(widened) <= 224 * 224


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_raw_shards_give_the_same_views_from_their_rows_alone(index_of, tmp_path, monkeypatch, fit):
    source = index_of({f"{split}/{name}/0.png": noise(60, 40) for split in ("train", "val") for name in "ab"})
    raw, reads, real = repack(source, tmp_path / "raw", raw=True), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(real(*arguments)) or reads[-1])
    for seed in range(10):
        theirs, ours = (TrainImages(each.train, 16, fit=fit).load(Request([0], [seed])) for each in (source, raw))
        assert torch.equal(ours.batch.pixels, theirs.batch.pixels)
        _, top, _, bottom = random_box(60, 60, random.Random(seed))
        assert reads[-1] == (bottom - top) * 40 * 3
    with pytest.raises(ValueError, match="fit must be one of crop, squash, pad"):
        EvalImages(source.val, 16, 16, fit="stretch")


@pytest.mark.parametrize("aspect", [(1, 1), (2, 3), (0.1, 0.2)])
def test_the_aspect_range_is_torchvisions(aspect):
    torch.manual_seed(0)
    rng, image = random.Random(0), Image.new("L", (500, 375))
    ours = [(b[2] - b[0], b[3] - b[1]) for b in (random_box(500, 375, rng, 0.08, aspect) for _ in range(500))]
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), aspect)[:1:-1] for _ in range(500)]
    assert np.mean(ours, 0) == pytest.approx(np.mean(theirs, 0), rel=0.05)
    assert all(0.98 * aspect[0] <= width / height <= 1.02 * aspect[1] for width, height in ours)
    assert random_box(1, 1, rng, 0.08, aspect) == (0, 0, 1, 1)


@pytest.mark.parametrize(("change", "hue"), [(0.4, 0.1), (1, 0), (0, 0.5)])
def test_a_seed_gives_the_pixels_of_torchvisions_colour_jitter(change, hue):
    trivial = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    theirs = v2.Compose([v2.ColorJitter(change, change, change, hue), trivial])
    for seed in range(40):
        torch.manual_seed(seed)
        ours = augmented(Policy("trivial", color_jitter=change, hue=hue), seed)
        assert np.array_equal(ours, theirs(Image.fromarray(PIXELS)))


def test_each_key_reaches_the_batches(tmp_path):
    levels = {"train": 0, "val": 9}  # the same pixels in other bytes, so that they are not copies
    files = {
        f"{split}/{name}/0.png": encode(PIXELS, "PNG", compress_level=levels[split])
        for split in levels
        for name in "ab"
    }
    whole = ["data=folder", f"data.root='{write(tmp_path, files)}'", "data.image_size=32", "augment.min_area=1"]
    config = load_config([*whole, "data.fit=pad", "augment.hflip=0"])

    def views(mean=None, **changes):
        data, chosen = replace(config.data, mean=mean), replace(config.augment, **changes)
        dataset, request = open_dataset(data, chosen, pinned=False), Request([0] * 200, list(range(200)))
        return dataset.train.load(request).batch.pixels.numpy(), dataset.val.load(Request([0], [])).batch.pixels.numpy()

    def share(batch, view):
        return (batch == view).all((1, 2, 3)).mean()

    plain, (val,) = views()
    assert (share(plain, val), tuple(val[0, 0])) == (1, GREY)
    assert np.array_equal(val[4:27], PIXELS)
    flipped, _ = views(hflip=0.2, vflip=0.7)
    shares = [share(flipped, view) for view in (val, val[:, ::-1], val[::-1], val[::-1, ::-1])]
    assert shares == pytest.approx([0.24, 0.06, 0.56, 0.14], abs=0.07)
    for change in ({"color_jitter": 0.4}, {"hue": 0.2}, {"aspect": [2, 2]}):
        assert share(views(**change)[0], val) < 0.1

    # The image has no red above 200, so only a fill has this colour.
    plain, (val,) = views(MEAN)
    assert (share(plain, val), tuple(val[0, 0])) == (1, FILL)
    for change in ({"erasing": 1}, {"policy": "rand-m10-p1"}):
        inside = views(MEAN, **change)[0][:, 4:27]
        assert (inside == FILL).all(3).any()
        assert (inside == GREY).all(3).sum() < 20

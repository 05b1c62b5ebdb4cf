import pytest
import torch

from halfstep.ops import normalize_images, reference, resize_and_normalize
from tests.support.cases import each_value
from tests.support.precision import assert_as_exact_as_stock

MEAN, STD = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])


@each_value(
    shape=[(1, 1, 1), (3, 31, 17), (2, 32, 32), (5, 64, 64)], dtype=[torch.float16, torch.bfloat16, torch.float32]
)
def test_it_matches_fp64_and_pads_with_zeros(device, dtype, shape):
    pixels = torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    ours = normalize_images(pixels.to(device), MEAN.to(device), STD.to(device), dtype=dtype).cpu()
    assert ours.dtype == dtype
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert not ours[:, 3].any()
    exact = ((pixels.double() - MEAN) / STD).permute(0, 3, 1, 2)
    assert_as_exact_as_stock(ours[:, :3].to(device), reference.normalize_images(pixels, MEAN, STD).to(dtype), exact)


@pytest.mark.parametrize("mix", [None, [0.25, 2, 3, 9, 20]])
def test_three_channels_are_the_first_of_the_four(device, mix):
    pixels = torch.randint(256, (3, 31, 17, 3), dtype=torch.uint8, device=device)
    inputs, mix = (pixels, MEAN.to(device), STD.to(device)), mix and torch.tensor(mix, device=device)
    ours = normalize_images(*inputs, mix=mix, channels=3)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(ours, normalize_images(*inputs, mix=mix)[:, :3])


def test_a_strided_batch_reads_like_its_copy(device):
    pixels = torch.randint(256, (4, 3, 9, 9), dtype=torch.uint8, device=device).permute(0, 2, 3, 1)[1:]
    constants = MEAN.to(device), STD.to(device)
    assert torch.equal(normalize_images(pixels, *constants), normalize_images(pixels.contiguous(), *constants))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"uint8 of shape \(N, H, W, 3\)"):
        normalize_images(torch.zeros(2, 3, 8, 8, dtype=torch.uint8), MEAN, STD)
    with pytest.raises(ValueError, match="channels must be 3 or 4, not 1"):
        normalize_images(torch.zeros(2, 8, 8, 3, dtype=torch.uint8), MEAN, STD, channels=1)
    with pytest.raises(ValueError, match="std must be three"):
        normalize_images(torch.zeros(2, 8, 8, 3, dtype=torch.uint8), MEAN, STD[:1])


def crops_of(shapes):
    """Noise, with every pair of flips."""
    lengths = torch.tensor([3 * height * width for height, width in shapes])
    pixels = torch.randint(256, (int(lengths.sum()),), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    starts = (lengths.cumsum(0) - lengths).tolist()
    return pixels, torch.tensor([[starts[n], *shape, n % 2, n // 2 % 2] for n, shape in enumerate(shapes)])


def resized_on(device, pixels, crops, size, **options):
    return resize_and_normalize(pixels.to(device), crops.to(device), size, MEAN.to(device), STD.to(device), **options)


@each_value(size=[7, 16, 33], dtype=[torch.float16, torch.bfloat16, torch.float32], mix=[None, [0.25, 2, 3, 5, 20]])
def test_resized_crops_match_fp64(device, size, dtype, mix):
    pixels, crops = crops_of([(size, size), (1, 1), (40, 3), (2, 37), (size + 1, size - 1), (29, 31)])
    mix = mix and torch.tensor(mix)
    ours = resized_on(device, pixels, crops, size, max_side=40, dtype=dtype, mix=mix if mix is None else mix.to(device))
    assert ours.dtype == dtype
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert not ours[:, 3].any()
    stock, exact = (
        reference.normalize_images(reference.resize_crops(pixels, crops, size, wide), MEAN.to(wide), STD.to(wide), mix)
        for wide in (torch.float32, torch.float64)
    )
    assert_as_exact_as_stock(ours[:, :3], stock.to(dtype), exact)


def test_crops_of_the_results_size_are_only_flipped(device):
    pixels, crops = crops_of([(8, 8)] * 4)
    plain, mirrored, upturned, both = pixels.view(4, 8, 8, 3)
    flipped = torch.stack([plain, mirrored.flip(1), upturned.flip(0), both.flip(0, 1)])
    expected = normalize_images(flipped.to(device), MEAN.to(device), STD.to(device), channels=3)
    assert torch.equal(resized_on(device, pixels, crops, 8, max_side=8, channels=3), expected)


@pytest.mark.parametrize("crop", [(-3, 4, 4), (97, 4, 4), (2**62, 4, 4), (0, 0, 4), (0, 4, -1), (0, 1, 7)])
def test_a_crop_that_is_out_of_bounds_gives_nans_and_spoils_no_other(device, crop):
    pixels, crops = crops_of([(4, 4)] * 3)
    expected = resized_on(device, pixels, crops, 3, max_side=6)
    crops[1, :3] = torch.tensor(crop)
    ours = resized_on(device, pixels, crops, 3, max_side=6)
    assert ours[1, :3].isnan().all()
    assert torch.equal(ours[::2], expected[::2])


def test_bad_crops_are_named():
    pixels, crops = crops_of([(4, 4)])
    with pytest.raises(ValueError, match="uint8 of one dimension"):
        resize_and_normalize(pixels.view(4, 4, 3), crops, 4, MEAN, STD, max_side=4)
    with pytest.raises(ValueError, match=r"crops must be int64 of shape \(N, 5\)"):
        resize_and_normalize(pixels, crops.int(), 4, MEAN, STD, max_side=4)
    with pytest.raises(ValueError, match="size must be between 1 and 30,000, not 0"):
        resize_and_normalize(pixels, crops, 0, MEAN, STD, max_side=4)

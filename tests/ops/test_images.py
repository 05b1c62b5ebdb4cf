import pytest
import torch

from halfstep.ops import normalize_images, reference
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

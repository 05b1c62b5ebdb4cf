"""Crops that are left for the device to resize are the ones that the host would have resized."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halfstep import ops
from halfstep.data.augment.policies import Policy
from halfstep.data.batches import TrainImages
from halfstep.data.crop_buffer import capacity, max_side
from halfstep.data.loader import load_batches
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request, TrainSampler
from tests.support.layouts import encode


@pytest.fixture
def split(photos, tmp_path):
    return open_index(photos, cache=tmp_path / "cache").train


def resized(crops, device="cpu"):
    """In grey levels, as (N, H, W, 3)."""
    crops, zeros, ones = crops.to(device), torch.zeros(3, device=device), torch.ones(3, device=device)
    options = {"max_side": max_side(crops.size), "dtype": torch.float32, "channels": 3}
    images = ops.resize_and_normalize(crops.pixels, crops.table, crops.size, zeros, ones, **options)
    return images.permute(0, 2, 3, 1).cpu()


def both_ways(source, request):
    return (replace(source, resize_on=where).load(request) for where in ("host", "device"))


@pytest.mark.parametrize(("size", "count"), [(88, 6), (176, 2), pytest.param(176, 16, marks=pytest.mark.sweep)])
def test_photos_are_within_a_grey_level_of_the_hosts_resize(device, test_data, tmp_path, size, count):
    photos = open_index(test_data / "photos", cache=tmp_path, need=()).train
    samples = list(range(0, len(photos), 4))
    (host, _), (left, _) = both_ways(TrainImages(photos, size, vflip=0.5), Request(samples, samples))
    # Those that the host has shrunk would prove nothing.
    was_left = (left.pixels.table[:, 1:3] != size).any(1).nonzero()[:count, 0]
    assert len(was_left) == count
    error = resized(left.pixels[was_left], device) - host.pixels[was_left]
    assert error.abs().mean((1, 2, 3)).max() < 0.5
    assert error.abs().max() < 1.5


@pytest.mark.parametrize("fit", ["crop", "squash"])
def test_repeats_replacements_and_sizes_are_the_hosts(root, tmp_path, fit):
    (root / "train/red/red3.jpg").write_bytes(b"damaged")
    source = TrainImages(open_index(root, cache=tmp_path).train, 32, sizes=[24], vflip=0.5, fit=fit)
    for epoch in (0, 1):
        host, left = both_ways(source, Request([*range(48), 5, 0, 5], list(range(51)), epoch))
        assert left.damaged == host.damaged != {}
        assert torch.equal(left.batch.labels, host.batch.labels)
        assert left.batch.pixels.shape == host.batch.pixels.shape
        assert (resized(left.batch.pixels) - host.batch.pixels).abs().max() < 1.5


def test_a_crop_that_is_too_large_is_shrunk_as_the_host_would(index_of):
    pixels = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    split = index_of({f"{name}/0.png": encode(pixels, "PNG") for name in "ab"}, need=()).train
    (host, _), (left, _) = both_ways(TrainImages(split, 24), Request([0] * 40, list(range(40))))
    sides = left.pixels.table[:, 1:3]
    assert 24 < sides.max() <= max_side(24)
    was_shrunk = (sides == 24).all(1)
    assert 5 < was_shrunk.sum() < 35
    assert torch.equal(resized(left.pixels)[was_shrunk], host.pixels[was_shrunk].float())


def test_the_largest_crops_fill_a_slot_exactly(index_of):
    square = encode(np.zeros((max_side(24), max_side(24), 3), np.uint8), "PNG")
    split = index_of({f"{name}/0.png": square for name in "ab"}, need=()).train
    source = TrainImages(split, 24, min_area=1, aspect=(1, 1), resize_on="device")
    ((batch, _),) = load_batches(source, [Request([0, 1], [0, 1])], 2, workers=1)
    assert len(batch.pixels.pixels) == len(batch.pixels.clone().pixels) == capacity(2, 24)


@pytest.mark.parametrize(("ranks", "accumulate", "workers"), [(1, 1, 2), (2, 1, 0), (2, 2, 1)])
def test_a_global_batch_is_the_same_for_any_ranks_and_workers(split, ranks, accumulate, workers):
    source, steps = TrainImages(split, 16, resize_on="device"), range(5)

    def global_batches(ranks, accumulate, workers):
        shares = []
        for rank in range(ranks):
            sampler = TrainSampler(48, 16, 0, rank, ranks, accumulate)
            loaded = list(load_batches(source, sampler.requests(steps), sampler.micro_batch_size, workers=workers))
            shares.append(torch.cat([resized(batch.pixels) for batch, _ in loaded]).unflatten(0, (len(steps), -1)))
        return torch.cat(shares, 1)

    assert torch.equal(global_batches(ranks, accumulate, workers), global_batches(1, 1, 0))


@pytest.mark.parametrize("options", [{"policy": Policy(erasing=0.1)}, {"interpolation": "bicubic"}, {"fit": "pad"}])
def test_what_the_device_cannot_do_is_refused(split, options):
    with pytest.raises(ValueError, match="the device resizes only"):
        TrainImages(split, 24, resize_on="device", **options)


@pytest.mark.gpu
def test_a_gpu_copies_crops_straight_from_a_ring_that_is_pinned_while_it_runs(split):
    source, stream = TrainImages(split, 32, sizes=[8], resize_on="device"), torch.cuda.Stream()
    requests = list(TrainSampler(48, 16, 0).requests(range(6)))  # the second epoch's are longer
    lent, copies = [], []
    for batch, _ in load_batches(source, requests, 16, workers=1, pinned=True, copy_stream=stream):
        flat = batch.pixels.pixels
        assert flat.is_pinned()
        lent.append(flat)
        with torch.cuda.stream(stream):
            copies.append(flat.to("cuda", non_blocking=True))
    stream.synchronize()
    assert len({flat.data_ptr() for flat in lent}) == 2
    assert not any(flat.is_pinned() for flat in lent)
    for copy, request in zip(copies, requests, strict=True):
        assert torch.equal(copy.cpu(), source.load(request).batch.pixels.pixels)


@pytest.mark.gpu
def test_a_ring_that_cannot_be_pinned_is_copied_out_with_one_warning(split, monkeypatch, capsys):
    runtime = torch.cuda.cudart()
    register = runtime.cudaHostRegister

    def refuse(address, length, flags):
        """Pinning twice is an error of CUDA's own, which it keeps for the next kernel."""
        register(address, length, flags)
        status = register(address, length, flags)
        runtime.cudaHostUnregister(address)
        return status

    monkeypatch.setattr(runtime, "cudaHostRegister", refuse)
    torch.ones(1, device="cuda")  # so the allocator has a block at hand, and the error is left to a launch
    source, stream = TrainImages(split, 32, resize_on="device"), torch.cuda.Stream()
    requests, pinned = list(TrainSampler(48, 16, 0).requests(range(4))), []
    loaded = load_batches(source, requests, 16, workers=1, pinned=True, copy_stream=stream)
    for (batch, _), request in zip(loaded, requests, strict=True):
        pinned.append(batch.pixels.pixels.is_pinned())
        with torch.cuda.stream(stream):
            copy = batch.pixels.pixels.to("cuda", non_blocking=True) + 0
            assert torch.equal(copy.cpu(), source.load(request).batch.pixels.pixels)
    assert pinned == [False, False, True, True]
    assert capsys.readouterr().err.count("warning: cannot pin") == 1

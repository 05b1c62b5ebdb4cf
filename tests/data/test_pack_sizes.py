"""A pack of several sizes."""

import json
from dataclasses import replace

import pytest
import torch

from halfstep.data.batches import TrainImages
from halfstep.data.errors import DataError
from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request
from halfstep.engine import UserError
from halfstep.scripts.pack import main
from tests.data.test_pack import reopen, shards_of, stop_after
from tests.support.runs import train


@pytest.fixture
def source(photos, tmp_path):
    return open_index(photos, cache=tmp_path / "cache")


def packed(source, folder, sides, **options):
    pack(source, folder, max_short_side=sides, shard_images=20, **options)
    return folder


@pytest.mark.parametrize("holdout", [None, 0.25])
def test_an_epoch_reads_the_smallest_size_of_one_and_a_half_times_its_crop(source, tmp_path, holdout):
    several = reopen(packed(source, tmp_path / "several", [30, 12, 18]), holdout=holdout)
    assert "packed shards shrunk to 12 and 18 and 30 px" in several.layout
    side_by_crop = {8: 12, 9: 18, 12: 18, 13: 30, 40: 30}
    images, samples = TrainImages(several.train, 40, sizes=[8, 9, 12, 13]), list(range(len(several.train)))
    for epoch, side in enumerate(side_by_crop.values()):
        alone = reopen(packed(source, tmp_path / str(side), side), holdout=holdout)
        request = Request(samples, samples, epoch)
        expected = replace(images, split=alone.train).load(request)
        torch.testing.assert_close(images.load(request).batch, expected.batch, rtol=0, atol=0)
        assert several.train.fingerprint == alone.train.fingerprint


def test_the_largest_size_is_an_ordinary_pack(source, tmp_path):
    several, alone = packed(source, tmp_path / "several", [12, 30]), packed(source, tmp_path / "alone", 30)
    extra = shards_of(several).items() - shards_of(alone).items()
    assert sorted(name for name, _ in extra) == [f"train12-0000{number}.tar" for number in range(3)]
    ours, theirs = (json.loads((folder / "halfstep.json").read_text()) for folder in (several, alone))
    (smaller,) = ours["splits"]["train"].pop("smaller")
    assert (smaller["max_short_side"], smaller["index"]) == (12, "train12-index.npz")
    assert (ours["format"], ours["splits"]) == (1, theirs["splits"])


def test_it_resumes_by_the_same_command_alone(source, tmp_path):
    folder = tmp_path / "stopped"
    with pytest.raises(KeyboardInterrupt):
        packed(source, folder, [12, 30], report=stop_after(32))
    assert sorted(shards_of(folder)) == ["train-00000.tar", "train12-00000.tar"]
    with pytest.raises(DataError, match="was packed with --max-short-side 12,30"):
        packed(source, folder, 30)
    assert pack(source, folder, max_short_side=[30, 12], shard_images=20).written == 5
    assert shards_of(folder) == shards_of(packed(source, tmp_path / "whole", [12, 30]))
    assert not (folder / ".packing").exists()
    assert pack(source, folder, max_short_side=[12, 30], shard_images=20) is None


@pytest.mark.parametrize(
    ("name", "message"), [("train12-00001.tar", "has 2 bytes"), ("train12-index.npz", "is damaged")]
)
def test_damage_to_a_smaller_size_is_named(source, tmp_path, name, message):
    folder = packed(source, tmp_path / "several", [12, 30])
    (folder / name).write_text("PK")
    with pytest.raises(DataError, match=f"{name} {message}"):
        reopen(folder)


def test_bad_sizes_are_refused(photos, tmp_path, capsys):
    command = [str(photos), str(tmp_path / "packed")]
    with pytest.raises(DataError, match="--raw takes one --max-short-side"):
        main([*command, "--raw", "--max-short-side=12,30"])
    for sides in ("12,", "0,30", "small"):
        with pytest.raises(SystemExit):
            main([*command, f"--max-short-side={sides}"])
        assert "argument --max-short-side" in capsys.readouterr().err
    assert not (tmp_path / "packed").exists()


def test_a_run_says_which_size_it_reads_and_resumes_only_on_those(source, tiny, tmp_path, small_resnet, capsys):
    several, alone = packed(source, tmp_path / "several", [36, 48]), packed(source, tmp_path / "alone", 48)
    settings = [*tiny, "data.image_size=32", "data.start_size=24", "data.rise_epochs=[1,1]"]
    train(*settings, f"data.root='{several}'", "train.max_steps=1")
    assert "crops of 24 px come from the pack's 36 px images" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"reads smaller copies of 36 px, and .* no smaller copies"):
        train(*settings, f"data.root='{alone}'")
    assert train(*settings, f"data.root='{several}'", "train.max_steps=5")["steps"] == 5

import io
import json
import os
import shutil
import tarfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from halfstep.data.batches import EvalImages, TrainImages
from halfstep.data.errors import DataError
from halfstep.data.images.decode import decode
from halfstep.data.images.pictures import open_picture
from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.scripts import check_data
from halfstep.scripts.pack import main
from tests.data.test_pack import shards_of, stop_after
from tests.support import layouts
from tests.support.layouts import encode
from tests.support.runs import train

PIXELS = np.random.default_rng(0).integers(256, size=(8, 40, 60, 3), dtype=np.uint8)
EVERY_IMAGE = Request([*range(8), 3, 3], list(range(10)))


def turned(pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(pixels, "PNG", exif=exif)


FILES = {f"train/{'ab'[number // 4]}/{number}.png": turned(PIXELS[number], number + 1) for number in range(8)}
FILES |= {"val/a/0.png": encode(PIXELS[0], "PNG")}


@pytest.fixture
def packed(tmp_path):
    return tmp_path / "packed"


def repack(index, folder, **options):
    pack(index, folder, **options)
    return open_index(folder, cache=folder.parent / "cache", need=())


def pretend_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))


@pytest.mark.parametrize("orient", [False, True])
def test_unshrunk_raw_shards_give_their_sources_batches(index_of, packed, orient):
    source = index_of(FILES | {"train/b/7.png": "torn"})
    raw = repack(source, packed, raw=True, shard_images=3)
    assert (raw.layout, raw.train.read(7)) == ("train: raw shards; val: packed shards", b"torn")
    assert raw.val.read(0) == source.val.read(0)
    for images in (TrainImages, partial(EvalImages, short_side=20)):
        ours, theirs = (images(index.train, 16, orient=orient).load(EVERY_IMAGE) for index in (raw, source))
        torch.testing.assert_close(ours.batch, theirs.batch, rtol=0, atol=0)
        assert list(ours.damaged) == [7]


def test_the_members_are_ppm_that_pillow_reads_and_earlier_releases_refuse(index_of, packed, tmp_path):
    source = index_of(FILES)
    assert repack(source, packed, raw=True, max_short_side=20).layout.startswith("train: raw shards shrunk to 20 px")
    with tarfile.open(packed / "train-00000.tar") as shard:
        for number, pixels in enumerate(PIXELS):
            stored = Image.open(io.BytesIO(shard.extractfile(f"{number:08d}.ppm").read()), formats=["PPM"])
            assert np.array_equal(stored, Image.fromarray(pixels).resize((30, 20), Image.Resampling.LANCZOS))
    pack(source, tmp_path / "plain")
    formats = [json.loads((folder / "halfstep.json").read_text())["format"] for folder in (packed, tmp_path / "plain")]
    assert formats == [2, 1]


def test_a_crop_reads_its_rows_alone_and_repeated_views_read_once(index_of, packed, monkeypatch):
    split, reads, real = repack(index_of(FILES), packed, raw=True).train, [], os.preadv
    monkeypatch.setattr(os, "pread", None)
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(real(*arguments)) or reads[-1])
    assert np.array_equal(open_picture(split, 5).crop((7, 11, 30, 20)), PIXELS[5, 11:20, 7:30])
    TrainImages(split, 16).load(Request([2, 4] * 3, list(range(6))))
    assert reads == [9 * 60 * 3, PIXELS[2].size, PIXELS[4].size]


@pytest.mark.parametrize(
    ("harm", "reason"), [(os.unlink, "No such file"), (lambda path: os.truncate(path, 600), "ends before the image")]
)
def test_a_shard_that_is_lost_during_a_run_gives_damaged_images(index_of, packed, harm, reason):
    split = repack(index_of(FILES), packed, raw=True, shard_images=4).train
    harm(packed / "train-00000.tar")
    damaged = TrainImages(split, 16).load(EVERY_IMAGE).damaged
    assert sorted(damaged) == np.flatnonzero(split.places["archive"] == 0).tolist()
    assert all(reason in fault for fault in damaged.values())


def test_raw_shards_repack_with_their_orientation(index_of, packed, tmp_path):
    raw = repack(index_of(FILES), packed, raw=True)
    assert repack(raw, tmp_path / "copy").train.raw
    assert shards_of(tmp_path / "copy") == shards_of(packed)
    jpeg = repack(raw, tmp_path / "jpeg", max_short_side=20).train
    assert (jpeg.raw, jpeg.read(5)[:2]) == (False, b"\xff\xd8")
    assert [decode(jpeg.read(5), orient=orient).shape for orient in (False, True)] == [(20, 30, 3), (30, 20, 3)]


def test_parquet_packs_raw(index_of, packed):
    rows = [(f"{n}.png", layouts.SYNSETS[n % 3], encode(PIXELS[n], "PNG")) for n in range(8)]
    source = index_of({"train-0.parquet": layouts.parquet_file(rows, layouts.SYNSETS)}, need=(), allow_parquet=True)
    assert np.array_equal(open_picture(repack(source, packed, raw=True).train, 6).crop((0, 0, 60, 40)), PIXELS[6])


def test_the_size_is_told_first_and_too_small_a_disk_is_left_untouched(index_of, tmp_path, monkeypatch, capsys):
    index_of({f"train/{name}/0.png": encode(np.zeros((400, 600), np.uint8), "PNG") for name in "abc"}, need=())
    command = [str(tmp_path / "set"), str(tmp_path / "new/packed"), "--raw", "--workers=1"]
    pretend_free(monkeypatch, 1_000_000)
    with pytest.raises(DataError, match=r"take about 2.2 MB, and \S+ has 1.0 MB free.*--max-short-side"):
        main(command)
    assert not (tmp_path / "new").exists()
    assert main([*command, "--max-short-side=200"]) == 0
    *_, told, written = capsys.readouterr().out.splitlines()
    assert "take about 545.4 kB" in told
    assert written.endswith("1 shard, 553.0 kB")


def test_resuming_needs_room_only_for_what_is_left(index_of, packed, tmp_path, monkeypatch):
    index, options = index_of(FILES), {"raw": True, "shard_images": 2}
    whole = repack(index, tmp_path / "in one go", **options)
    with pytest.raises(KeyboardInterrupt):
        pack(index, packed, report=stop_after(6), **options)
    with pytest.raises(DataError, match=r"packed with --raw\."):
        pack(index, packed, shard_images=2)
    pretend_free(monkeypatch, 20_000)
    with pytest.raises(DataError, match=r"remaining shards take about 27\.\d kB"):
        pack(index, packed, **options)
    (packed / ".packing/train-00003.tar.partial").write_bytes(bytes(10_000))  # as a killed pack leaves it
    assert repack(index, packed, **options).train.places.tolist() == whole.train.places.tolist()
    assert shards_of(packed) == shards_of(tmp_path / "in one go")


def test_a_pack_of_the_runs_sizes_is_advised_only_to_a_run_without_one(index_of, packed):
    source = index_of(FILES)
    packs = [({"raw": True}, False), ({"max_short_side": 256}, True), ({"max_short_side": [160, 256]}, False)]
    indexes = [(repack(source, packed / str(number), **how), advised) for number, (how, advised) in enumerate(packs)]
    for index, advised in [(source, True), *indexes]:
        data = SimpleNamespace(train=TrainImages(index.train, 176, [88, 120]))
        loaders = SimpleNamespace(workers=3, world=SimpleNamespace(cores=4), data=data)
        assert ("pack --max-short-side 160,256." in DataLoaders.advice(loaders)) == advised


@pytest.mark.sweep
def test_raw_shards_are_checked_trained_on_and_held_out(photos, packed, tiny, small_resnet):
    assert main([str(photos), str(packed), "--raw", "--max-short-side=32", "--shard-images=20", "--workers=2"]) == 0
    assert check_data.main([str(packed), "--workers=2"]) == 0
    result = train(*tiny, f"data.root='{packed}'", "data.holdout=0.25", "data.workers=2", "augment.repeats=2")
    assert [result[key] for key in ("val_images", "damaged_train_images", "damaged_val_images")] == [12, 0, 0]

import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from halfstep.data.indexing import scanner
from halfstep.data.indexing.listing import Listing
from halfstep.data.readers import open_index
from tests.support import layouts
from tests.support.layouts import DATA, EXPECTED, LAYOUTS, contents, tar, write

FOLDERS = layouts.class_folders(DATA)


@pytest.fixture
def scans(monkeypatch):
    """Grows by one for each split that is scanned, and lets files be cached as soon as they are written."""
    monkeypatch.setattr(scanner, "CLOCK_TICK_SECONDS", 0)
    made, make = [], Listing.of
    monkeypatch.setattr(Listing, "of", lambda *args, **options: made.append(1) or make(*args, **options))
    return made


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_a_cached_index_is_the_same_index(layout, index_of, scans):
    built, cached = index_of(layout(DATA)), index_of({"runs/log.txt": "no part of the data"})
    assert len(scans) == 2
    assert (cached.classes, cached.train.fingerprint) == (built.classes, built.train.fingerprint)
    assert {split: contents(cached, split) for split in DATA} == EXPECTED


@pytest.mark.parametrize(
    ("layout", "change", "images"),
    [
        (layouts.class_folders, {"train/n01440764/new.jpg": ""}, 16),
        (layouts.class_folders, {"train/new/1.jpg": ""}, 16),
        (layouts.webdataset, {"set-train-02.tar": tar({"x.jpg": "", "x.cls": "0"})}, 16),
        (layouts.webdataset, {"set-train-01.tar": tar({"x.jpg": "", "x.cls": "0"})}, 9),
        (layouts.class_folders, {"test.txt": "train/n01440764/n01440764_7.JPEG"}, 14),
        (
            layouts.class_folders,
            {"train/metadata.csv": "file_name,label\nn01440764/n01440764_7.JPEG,a\nn01440764/n01440764_8.JPEG,b"},
            2,
        ),
        (layouts.csv_files, {"train.csv": "n01440764_7.JPEG,a\nn01440764_8.JPEG,b"}, 2),
    ],
)
def test_a_change_is_noticed(layout, change, images, index_of, scans):
    before = index_of(layout(DATA), need=("train",)).train
    time.sleep(0.02)  # past a tick of the kernel's clock
    after = index_of(change, need=("train",)).train
    assert len(after) == images
    assert after.fingerprint != before.fingerprint


def test_a_cached_index_still_says_what_was_left_out(index_of, scans):
    built, cached = index_of(FOLDERS | {"train/n01440764/1.heic": ""}), index_of({})
    assert len(scans) == 2
    assert built.layout == cached.layout == "train: class folders (left out: 1 .heic); val: class folders"


def test_files_that_are_still_changing_are_not_cached(index_of, tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "CLOCK_TICK_SECONDS", 3600)
    index_of(FOLDERS)
    assert not list(tmp_path.glob("cache/**/*.npz"))


def test_no_image_is_looked_at_to_open_a_cached_index(index_of, scans, monkeypatch):
    index_of(FOLDERS)
    looked_at, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked_at.append(str(path)) or stat(path, **options))
    index_of({})
    assert any(path.endswith("n01440764") for path in looked_at)
    assert not any(path.endswith(".JPEG") for path in looked_at)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b.replace(b".JPEG", b".JPEX", 1)])
def test_a_damaged_cache_is_rebuilt(damage, index_of, scans, tmp_path):
    index_of(FOLDERS)
    for file in tmp_path.glob("cache/**/*.npz"):
        file.write_bytes(damage(file.read_bytes()))
    assert contents(index_of({}), "train") == EXPECTED["train"]
    assert len(scans) == 4


def test_an_unwritable_cache_is_not_an_error(index_of, scans, tmp_path):
    (tmp_path / "cache").write_text("a file in its place, since root ignores permissions")
    assert contents(index_of(FOLDERS), "val") == EXPECTED["val"]


def fingerprints_of_four_ranks(index_of):
    together = threading.Barrier(4)

    def rank(_):
        together.wait()
        return index_of({}).train.fingerprint

    with ThreadPoolExecutor(4) as ranks:
        return set(ranks.map(rank, range(4)))


def test_of_many_ranks_one_builds_the_index(index_of, scans, tmp_path):
    write(tmp_path / "set", FOLDERS)
    assert len(fingerprints_of_four_ranks(index_of)) == 1
    assert len(scans) == 2


def test_ranks_agree_on_a_file_system_without_locks(index_of, scans, tmp_path, monkeypatch):
    monkeypatch.setattr("halfstep.data.indexing.cache.FileLock", Mock(side_effect=NotImplementedError))
    write(tmp_path / "set", FOLDERS)
    assert fingerprints_of_four_ranks(index_of) == {index_of({}).train.fingerprint}
    assert [file.suffix for file in tmp_path.glob("cache/index/*")] == [".npz", ".npz"]


def test_the_fingerprint_follows_names_and_labels_and_not_the_mount(index_of, tmp_path):
    files = layouts.csv_files(DATA)
    here = index_of(files).val.fingerprint
    assert open_index(shutil.copytree(tmp_path / "set", tmp_path / "moved"), cache=tmp_path).val.fingerprint == here
    assert index_of({"val.csv": files["val.csv"].replace("n03000684", "n01440764", 1)}).val.fingerprint != here


def test_a_split_keeps_few_files_open_and_pickles_without_them(index_of, monkeypatch):
    monkeypatch.setattr("halfstep.data.index.MAX_OPEN_ARCHIVES", 3)
    split = index_of({f"train-{n}.tar": tar({"a.jpg": str(n), "a.cls": "0"}) for n in range(9)}, need=()).train
    before = len(os.listdir("/dev/fd"))
    images = list(map(split.read, range(9)))
    assert len(os.listdir("/dev/fd")) <= before + 3
    split = pickle.loads(pickle.dumps(split))
    assert len(os.listdir("/dev/fd")) <= before
    assert list(map(split.read, range(9))) == images == [b"%d" % n for n in range(9)]


def test_an_archive_that_was_cut_short_after_indexing_raises(index_of):
    split = index_of(layouts.official_tars(DATA)).val
    os.truncate(split.path(0), 600)
    with pytest.raises(OSError, match="ends before"):
        split.read(9)

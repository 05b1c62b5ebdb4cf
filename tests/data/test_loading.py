import shutil

import pytest
import torch

from data.batches import EvalImages, TrainImages
from data.demo import demo_folder
from data.errors import DataError
from data.index import index_folders
from data.loader import load_batches
from data.sampler import TrainSampler, eval_requests


@pytest.fixture
def root(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


def test_batches_are_the_same_for_any_number_of_workers(photos):
    source, sampler = TrainImages(index_folders(photos).train, 24), TrainSampler(48, 8, seed=1)
    alone, shared = (list(load_batches(source, sampler.requests(range(8)), workers=count)) for count in (0, 2))
    assert len(alone) == 8
    torch.testing.assert_close(alone, shared, rtol=0, atol=0)


def test_labels_follow_names_when_validation_lacks_a_class(root):
    shutil.rmtree(root / "val" / "blue")
    index = index_folders(root)
    (batch,) = load_batches(EvalImages(index.val, 20, 16), eval_requests(8, 8))
    brightest = batch.pixels.float().mean((1, 2)).argmax(1).tolist()
    assert [index.classes[label] for label in batch.labels] == [("red", "green", "blue")[c] for c in brightest]


def test_leftovers_are_neither_classes_nor_images(root):
    for junk in (".ipynb_checkpoints/a.jpg", "__MACOSX/red/a.jpg", "red/._red0.jpg", "red/notes.txt"):
        (root / "train" / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / "train" / junk).write_text("junk")
    index = index_folders(root)
    assert (index.classes, len(index.train)) == (["blue", "green", "red"], 48)


def test_a_validation_class_that_training_lacks_is_named(root):
    (root / "val" / "red").rename(root / "val" / "crimson")
    with pytest.raises(DataError, match="crimson"):
        index_folders(root)


def test_a_damaged_file_is_named_in_one_line_from_a_worker(root):
    (root / "val" / "red" / "red0.jpg").write_text("not a picture")
    with pytest.raises(DataError, match=r"^cannot read \S+red0.jpg [^\n]+$"):
        list(load_batches(EvalImages(index_folders(root).val, 20, 16), eval_requests(13, 8), workers=1))


def test_the_demo_is_drawn_once(tmp_path):
    index = index_folders(demo_folder(tmp_path))
    assert (len(index.classes), len(index.train), len(index.val)) == (10, 1280, 320)
    drawn = index.train.path(0).stat().st_mtime_ns
    assert index_folders(demo_folder(tmp_path)).train.path(0).stat().st_mtime_ns == drawn

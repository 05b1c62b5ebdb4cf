"""No validation image counts in a run's score if its bytes were trained on."""

import json
import shutil
import time
from collections import Counter
from functools import partial

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.indexing import contents, trace
from halfstep.data.indexing.copies import originals_of
from halfstep.data.pack import shard
from halfstep.data.readers import open_index
from halfstep.scripts import bench, check_data, pack
from tests.support import layouts
from tests.support.evaluations import evaluate, on
from tests.support.runs import checkpoint_of, tiny_run, train

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture
def overlap(root):
    """3 of its 16 validation images are training images, one of them in another class."""
    for number, name in enumerate(["red/red0.jpg", "red/red9.jpg", "blue/blue3.jpg"]):
        shutil.copy(root / "train" / name, root / "val" / "red" / f"copy{number}.jpg")
    return root


def one_step(root, folder, *settings):
    return train(*tiny_run(root, folder), "precision=fp32", "train.max_steps=1", *settings)


def counts(result):
    return result["val_images"], result["copied_val_images"]


def rows_of(root, split):
    return [(path.name, path.parent.name, path.read_bytes()) for path in sorted((root / split).glob("*/*"))]


def packed(source, *options):
    pack.main([str(source), f"{source}-pack", "--workers=1", *options])
    return source.with_name(f"{source.name}-pack")


def in_one_list(root):
    rows = [
        f"{split}/{label}/{name},{label},{split}\n"
        for split in ("train", "val")
        for name, label, _ in rows_of(root, split)
    ]
    images = shutil.copytree(root, root.with_name("listed") / "images")
    (images.parent / "labels.csv").write_text("file,label,split\n" + "".join(f"images/{row}" for row in rows))
    return images.parent


def in_tars(root):
    files = {}
    for split in ("train", "val"):
        members = {}
        for number, (_, label, image) in enumerate(rows_of(root, split)):
            members |= {f"{number}.jpg": image, f"{number}.cls": label}
        files[f"{split}-0.tar"] = layouts.tar(members)
    return layouts.write(root.with_name("tars"), files)


def from_parquet(root):
    names = ["blue", "green", "red"]
    files = {f"{split}-0.parquet": layouts.parquet_file(rows_of(root, split), names) for split in ("train", "val")}
    return packed(layouts.write(root.with_name("parquet"), files), "--raw")


def shrunk_by_a_release(root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "shrink", partial(shard.shrink, tiled=False))
        return layouts.without_sources(packed(root, "--max-short-side=24", "--workers=1"))


LAYOUTS = {
    "list": in_one_list,
    "tars": in_tars,
    "parquet": from_parquet,
    "pack": packed,
    "shrunk": lambda root: packed(root, "--max-short-side=24"),
    "packed twice": lambda root: packed(packed(root, "--raw")),
    "released raw": lambda root: layouts.without_sources(packed(root, "--raw", "--max-short-side=24")),
    "released shrunk": shrunk_by_a_release,
}


def test_copies_change_neither_training_nor_the_score(photos, overlap, tmp_path, capsys):
    clean, mixed = one_step(photos, tmp_path / "clean"), one_step(overlap, tmp_path / "mixed")
    assert capsys.readouterr().out.count("3 validation images are copies of training images, and are left out") == 1
    assert (counts(clean), counts(mixed), mixed["loss"]) == ((13, 0), (13, 3), clean["loss"])
    models = [checkpoint_of(tmp_path / name)["model"] for name in ("clean", "mixed")]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    scored = evaluate(tmp_path / "mixed", tmp_path / "eval")
    assert (counts(scored), scored["correct1"]) == ((13, 3), mixed["correct1"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sample("^shrunk")
def test_every_layout_leaves_them_out(overlap, tmp_path, layout):
    assert counts(one_step(LAYOUTS[layout](overlap), tmp_path / "run")) == (13, 3)
    assert counts(evaluate(tmp_path / "run", tmp_path / "eval")) == (13, 3)


@pytest.mark.sweep
def test_a_set_that_is_too_large_to_record_leaves_them_out_too(overlap, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_IMAGES", 0)
    monkeypatch.setattr(trace, "PROBES", 2)
    assert counts(one_step(overlap, tmp_path / "run")) == (13, 3)
    shutil.rmtree(overlap / "train")
    assert counts(evaluate(tmp_path / "run", tmp_path / "eval")) == (13, 3)


def test_a_repeated_row_is_not_on_both_sides_of_a_holdout(root, tmp_path):
    rows = [f"{label}/{name},{label}\n" for name, label, _ in rows_of(root, "train") for _ in range(3)]
    (root / "train" / "labels.csv").write_text("".join(rows))
    # Each class holds out 10 of its 48 rows: three files whole, and one row of a fourth.
    assert counts(one_step(root / "train", tmp_path / "run", "data.holdout=0.2")) == (27, 3)


def test_a_run_stops_if_none_is_left(root, tmp_path):
    shutil.rmtree(root / "val")
    shutil.copytree(root / "train", root / "val")
    with pytest.raises(DataError, match=r"all 48 validation images.* none is left"):
        one_step(root, tmp_path / "run")


@pytest.mark.sweep
def test_imagenet_keeps_its_protocol(overlap, tmp_path):
    assert counts(one_step(overlap, tmp_path / "run", "data=imagenet")) == (16, 0)
    assert counts(evaluate(tmp_path / "run", tmp_path / "eval")) == (16, 0)
    with pytest.raises(DataError, match="none is left"):
        evaluate(tmp_path / "run", tmp_path / "eval", f"data.root='{overlap}/train'")


@pytest.mark.sweep
def test_weights_without_a_record_are_scored_as_their_run_was(overlap, tmp_path):
    trained = one_step(overlap, tmp_path / "run")
    stripped = {key: checkpoint_of(tmp_path / "run")[key] for key in ("format", "classes", "model")}
    torch.save(stripped, tmp_path / "weights.pt")
    scored = evaluate(tmp_path / "weights.pt", tmp_path / "eval", *on(overlap), "precision=fp32", "data.image_size=24")
    assert (counts(scored), scored["correct1"]) == ((13, 3), trained["correct1"])


def test_check_data_names_each_copy_and_its_original(overlap, capsys):
    assert check_data.main([str(overlap), "--workers=1"]) == 0
    *_, last_copy, total = capsys.readouterr().out.splitlines()
    assert last_copy == (
        f"copied: {overlap}/val/red/copy2.jpg: it has the bytes of the training image {overlap}/train/blue/blue3.jpg"
    )
    assert total == "64 images in 3 classes, 3 copied, 0 bad"


def test_only_files_of_a_shared_size_are_read_and_only_until_they_change(tmp_path, monkeypatch):
    files = {"train/a/0.jpg": "same", "train/a/1.jpg": "also", "train/b/2.jpg": "longer", "train/b/3.jpg": ""}
    files |= {"val/a/4.jpg": "same", "val/a/5.jpg": "four", "val/b/6.jpg": "one", "val/b/7.jpg": ""}
    root, reads, read = layouts.write(tmp_path / "set", files), Counter(), Split.read
    monkeypatch.setattr(contents, "CLOCK_TICK_SECONDS", 0)
    monkeypatch.setattr(Split, "read", lambda split, at: reads.update([split.path(at).stem]) or read(split, at))

    def originals():
        index = open_index(root, cache=tmp_path / "cache")
        val, trained = (contents.Contents(split, tmp_path / "cache") for split in (index.val, index.train))
        return originals_of(val, trained).tolist()

    assert originals() == originals() == [0, -1, -1, -1]
    assert reads == Counter("0145")
    time.sleep(0.02)  # a tick of the file system's clock
    (root / "val/a/5.jpg").write_text("also")
    assert originals() == [0, 1, -1, -1]
    assert reads == Counter("01455")


def tensors(*, shared):
    images = torch.randn(32, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    images[24 : 24 + shared] = images[:shared]
    return TensorDataset(images, torch.arange(32) % 3)


def pictures(root, split):
    return [(Image.open(path).convert("RGB"), label) for path, label in ImageFolder(root / split).samples]


OWN_SETS = {
    "folders": lambda root: (ImageFolder(root / "train"), ImageFolder(root / "val"), 13),
    "subsets": lambda root: (
        Subset(ImageFolder(root / "train"), range(40)),
        ConcatDataset([Subset(ImageFolder(root / "train"), range(37, 48))]),
        8,
    ),
    "tensors": lambda _: (Subset(tensors(shared=3), range(24)), Subset(tensors(shared=3), range(24, 32)), 5),
    "lists": lambda root: (pictures(root, "train"), pictures(root, "val"), 13),
}


@pytest.mark.parametrize("kind", OWN_SETS)
@pytest.mark.sample("folders")
def test_the_users_own_datasets_follow_the_rule(overlap, tmp_path, kind):
    train_set, val_set, left = OWN_SETS[kind](overlap)
    settings = [each for each in tiny_run("", tmp_path / "run") if not each.startswith(("data=", "data.root"))]
    result = engine.train([*settings, "precision=fp32", "train.max_steps=1"], train_set=train_set, val_set=val_set)
    assert counts(result) == (left, 3)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["model.weights", "distill.teacher"])
@pytest.mark.sample("teacher")
def test_own_folders_leave_out_what_a_source_was_trained_on_and_pass_that_on(photos, root, tmp_path, source):
    one_step(photos, tmp_path / "source")
    shutil.move(root / "train/red/red0.jpg", root / "val/red/moved.jpg")
    settings = [each for each in tiny_run("", tmp_path / "run") if not each.startswith(("data=", "data.root"))]
    settings += ["precision=fp32", f"{source}='{tmp_path}/source'"]
    sets = {f"{split}_set": ImageFolder(root / split) for split in ("train", "val")}
    for steps in (1, 2):
        assert counts(engine.train([*settings, f"train.max_steps={steps}"], **sets)) == (13, 1)
    assert counts(evaluate(tmp_path / "run", tmp_path / "eval", f"data.root='{root}'")) == (13, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["model.weights", "distill.teacher"])
def test_a_large_sources_images_are_noticed_when_they_are_added_before_a_resume(
    photos, root, tmp_path, monkeypatch, source
):
    monkeypatch.setattr(trace, "MOST_IMAGES", 0)
    monkeypatch.setattr(trace, "PROBES", 2)  # the first image and the last
    one_step(photos, tmp_path / "source")
    for name in ("blue0.jpg", "blue1.jpg"):
        (root / "train/blue" / name).unlink()
    settings = [*tiny_run(root, tmp_path / "run"), "precision=fp32", f"{source}='{tmp_path}/source'"]
    engine.train([*settings, "train.max_steps=1"])
    for name in ("blue0.jpg", "blue1.jpg"):
        shutil.copy(photos / "train/blue" / name, root / "val/blue" / f"added_{name}")
    if source == "distill.teacher":
        assert counts(engine.train([*settings, "train.max_steps=2"])) == (13, 2)
    else:
        with pytest.raises(engine.UserError, match="was trained on some of the validation images"):
            engine.train([*settings, "train.max_steps=2"])


def test_bench_copies_finds_those_that_it_planted(tmp_path):
    assert bench.main(["copies", "--images=1000", "--sizes=2", f"--json={tmp_path}/copies.json"]) == 0
    results = json.loads((tmp_path / "copies.json").read_text())["results"]
    found = [(each["images"], each["first"]["copies"], each["again"]["copies"]) for each in results]
    assert found == [(500, 2, 2), (1000, 4, 4)]

"""What earlier releases stored still opens, and resumes by the command that began it. Each is taken from git."""

import io
import json
import re
import shutil
import subprocess
import tarfile
from functools import partial
from operator import itemgetter
from pathlib import Path

import pytest
import torch

from halfstep import engine
from halfstep.data.batches import TrainImages
from halfstep.data.errors import DataError
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import Reading
from halfstep.data.sampler import Request
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.keys import flatten, settings_of
from halfstep.engine.config.overrides import with_files_read
from halfstep.engine.evaluation import evaluate
from halfstep.scripts import compare, pack
from tests.support import describe_index, layouts
from tests.support.layouts import DATA, write
from tests.support.runs import ROOT, checkpoint_of, finish, metrics_of, result_of, start, tiny_run, train
from tests.support.tables import IMAGES, OTHERS, records, rows, under
from tests.support.weights import random_state, saved

FIRST = "9e5a3db"
RELEASES = [FIRST, "1c7894b"]


@pytest.fixture(params=RELEASES, scope="module")
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / request.param
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.mark.sample(FIRST)
def test_a_released_run_evaluates_and_resumes_as_it_would_have(release, photos, tmp_path):
    settings = [*tiny_run(photos, "")[:-1], "deterministic=true", "data.image_size=40"]
    stops = ["train.max_steps=3,8", f"run.dir='{tmp_path}/runs'"]
    emulated = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}  # the release used a CPU's own fp16, which sums otherwise
    finish(start(release / "train.py", "--multirun", *settings, *stops, cwd=release, env=emulated))
    stopped, whole = tmp_path / "runs" / "0", tmp_path / "runs" / "1"

    compare.main([str(tmp_path / "runs"), "--json", str(tmp_path / "rows.json")])
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["top1"], row["ips"]) for row in rows] == [
        itemgetter("top1", "ips")(result_of(f)) for f in (stopped, whole)
    ]
    assert (rows[1]["settings"], rows[1]["time_is_estimated"]) == ({"train.max_steps": 8}, release.name == FIRST)
    repeated = load_config(with_files_read([str(whole / "config.yaml")]))
    convs = "ops.conv=reference" if release.name == FIRST else "ops.conv=auto"
    assert settings_of(repeated) == settings_of(
        load_config([*settings, "train.max_steps=8", convs, "data.resize_on=host"])
    )

    overrides = ["mode=eval", f"model.weights='{stopped}/checkpoints/last.pt'", f"run.dir='{tmp_path}/eval'"]
    scored = evaluate(load_config(overrides), overrides)
    assert (scored["correct1"], scored["loss"]) == pytest.approx(
        [result_of(stopped)[key] for key in ("correct1", "loss")]
    )

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the release had, for the same order of sums
    try:
        resumed = train(*settings, f"run.dir='{stopped}'")
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(checkpoint_of(stopped)["model"], checkpoint_of(whole)["model"], rtol=0, atol=0)
    assert [setup["backends"] for setup in resumed["setups"]] == [resumed["backends"]]
    assert checkpoint_of(stopped)["config"]["data"]["resize_on"] == "host"  # which a GPU would not have chosen


@pytest.mark.sweep
@pytest.mark.parametrize("release", [FIRST], indirect=True)
def test_a_released_adamw_run_resumes_on_the_fused_optimizer(release, photos, tmp_path, capsys):
    settings = [*tiny_run(photos, "")[:-1], "recipe=finetune", "precision=fp32", "data.image_size=40"]
    stops = ["train.max_steps=3,5", f"run.dir='{tmp_path}/runs'"]
    finish(start(release / "train.py", "--multirun", *settings, *stops, cwd=release))
    stopped, whole = tmp_path / "runs" / "0", tmp_path / "runs" / "1"
    before = result_of(stopped)
    resumed = train(*settings, "train.max_steps=5", f"run.dir='{stopped}'")
    assert [setup["backends"]["optimizer"] for setup in resumed["setups"]] == ["reference", "portable"]
    ours, theirs = ([saved["model"], saved["optimizer"]["state"]] for saved in map(checkpoint_of, (stopped, whole)))
    torch.testing.assert_close(ours, theirs)
    assert resumed["train_seconds"] > 3 * 12 / before["ips"]
    assert "is estimated from its speed" in capsys.readouterr().out


@pytest.mark.sweep
def test_a_released_run_resumes_by_the_command_that_began_it(release, photos, tmp_path):
    """A time limit ends each start after one step. The first release fine-tuned from random weights too."""
    command = [*tiny_run(photos, tmp_path / "run"), "recipe=finetune", "run.time_limit_minutes=1e-9"]
    if release.name != FIRST:  # as its README has it: the recipe has changed since, in its length and its rate
        command.remove("train.epochs=2")
        command.append(f"model.weights='{saved(random_state(), tmp_path / 'weights.pt')}'")
    command += ["data.holdout=0.25", "ema.decay=0.9"]
    finish(start(release / "train.py", *command, cwd=release))
    began = flatten(checkpoint_of(tmp_path / "run")["config"])
    for _ in range(2):  # the second starts from a checkpoint of today's
        assert engine.train(command) is None
    resumed = checkpoint_of(tmp_path / "run")
    assert resumed["step"] == 3
    assert resumed["model"]["bn1.num_batches_tracked"] == 3 - resumed["scaler"].get("skipped_steps", 0)
    assert began.items() <= flatten(resumed["config"]).items()


@pytest.mark.sweep
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_released_sprint_goes_on_evaluating_every_epoch(release, photos, tmp_path):
    command = [*tiny_run(photos, tmp_path), "recipe=sprint", "train.epochs=3"]
    finish(start(release / "train.py", *command, "run.time_limit_minutes=1e-9", cwd=release))
    train(*command, "train.max_steps=2")
    train(*command)  # from a checkpoint of today's
    assert [line["step"] for line in metrics_of(tmp_path) if "val/top1" in line] == [2, 4, 8, 12]


OWN_PARTS = """
import sys
from torch import nn
from torchvision import datasets
from halfstep import engine

photos, *settings = sys.argv[1:]
sets = {f"{split}_set": datasets.ImageFolder(f"{photos}/{split}") for split in ("train", "val")}
engine.train(settings, model=nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 3)), **sets)
"""


@pytest.mark.sweep
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_released_run_of_the_users_own_parts_resumes_by_its_program(release, photos, tmp_path):
    settings = [each for each in tiny_run(photos, tmp_path) if not each.startswith(("data=", "data.root"))]
    for step, source in enumerate((release, ROOT), 1):
        finish(start("-c", OWN_PARTS, photos, *settings, "run.time_limit_minutes=1e-9", cwd=source))
        saved = checkpoint_of(tmp_path)
        assert (saved["step"], "inputs" in saved) == (step, source == ROOT)


@pytest.mark.sweep
def test_released_shards_train(release, photos, tmp_path):
    finish(start(release, "pack", photos, tmp_path / "shards", cwd=release))
    result = train(*tiny_run(tmp_path / "shards", tmp_path / "run"), "train.max_steps=1")
    assert (result["train_images"], result["val_images"], result["damaged_val_images"]) == (48, 13, 0)


@pytest.mark.sweep
def test_a_releases_shrunk_pack_has_todays_pixels_and_shows_its_copies(release, root, tmp_path):
    shutil.copy(root / "train/red/red0.jpg", root / "val/red/copy.jpg")
    finish(start(release, "pack", root, tmp_path / "before", "--max-short-side=28", cwd=release))
    pack.main([str(root), str(tmp_path / "now"), "--max-short-side=28"])
    before, now = (open_index(tmp_path / name, cache=tmp_path / "cache").train for name in ("before", "now"))
    request = Request(list(range(48)), list(range(48)))
    assert torch.equal(*(TrainImages(split, 24).load(request).batch.pixels for split in (before, now)))
    assert train(*tiny_run(tmp_path / "before", tmp_path / "run"), "train.max_steps=1")["copied_val_images"] == 1


def described_by(release, top):
    program = Path(describe_index.__file__).read_text()
    return json.loads(finish(start("-c", program, top, cwd=release)).stdout)


@pytest.mark.sweep
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_release_reads_a_pack_of_several_sizes_as_its_largest(release, photos, tmp_path):
    for name, sides in {"several": "12,30", "alone": "30"}.items():
        pack.main([str(photos), str(tmp_path / "packs" / name), f"--max-short-side={sides}", "--workers=1"])
    before = described_by(release, tmp_path / "packs")
    assert before["several"] == before["alone"] == described_now(tmp_path / "packs" / "alone")


def described_now(root, **settings):
    return describe_index.describe(partial(open_index, root, Reading(**settings), cache=root.parent / ".now"))


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_every_layout_has_the_releases_classes_order_holdout_and_batches(release, tmp_path):
    others = [layouts.tiny_imagenet, layouts.sorted_tiny_imagenet, layouts.imagenet21k]
    for layout in (*layouts.LAYOUTS, *others):
        write(tmp_path / layout.__name__, layout(DATA))
    for name, options in {"format 1": [], "format 2": ["--raw"]}.items():
        finish(
            start(release, "pack", tmp_path / "caffe_lists", tmp_path / name, "--workers", "1", *options, cwd=release)
        )
    before = described_by(release, tmp_path)
    assert len(before) == 14
    assert {name: described_now(tmp_path / name) for name in before} == before


def labels(text, name="labels.csv"):
    return IMAGES | OTHERS | {name: text}


NUMBERS = labels(rows("{file} {number}"), "train.txt")
# What the release read and now stops, each with the changelog's step: settings, and files to write or to remove.
UPGRADES = {
    "cp1252": (labels(rows("{file},é{name}").encode("cp1252")), {"encoding": "cp1252"}, {}),
    "other headings": (
        labels("Bild;Art\n" + rows("{file};{name}")),
        {"image_column": "Bild", "label_column": "Art"},
        {},
    ),
    "two label columns": (
        labels("file,label,class_name\n" + rows("{file},{number},{name}")),
        {"label_column": "class_name"},
        {},
    ),
    "another split column": (
        labels("file,label,use\n" + rows("{file},{name},train") + rows("{file},{name},val", OTHERS)),
        {"split_column": "use"},
        {},
    ),
    "no split column": (labels("file,label,holdout\n" + rows("{file},{name},{number}")), {"split_column": "none"}, {}),
    "a list that draws on test": (
        under("test") | {"train.txt": rows("test/{file} {name}")},
        {"split_column": "none"},
        {},
    ),
    "test in the names": (
        {f"a/{split}_{file}": kind for split in ("train", "test") for file, kind in IMAGES.items()}
        | {"labels.csv": rows("a/train_{file},{name}") + rows("a/test_{file},{name}")},
        {},
        {"labels.csv": "file,label,split\n" + rows("a/train_{file},{name},train") + rows("a/test_{file},{name},test")},
    ),
    "three cells": (
        labels(rows("{file},{name},train") + rows("{file},{name},val", OTHERS)),
        {},
        {"labels.csv": "file,label,split\n" + rows("{file},{name},train") + rows("{file},{name},val", OTHERS)},
    ),
    "two words": (
        labels(rows("{file} wild {name}"), "train.txt"),
        {},
        {"train.txt": "file label\n" + rows("{file} wild {name}")},
    ),
    "an unread table": (labels(rows("{file},{name}")) | {"old.csv": rows("{file},x")}, {"labels": "labels.csv"}, {}),
    "captions": (
        under("{name}")
        | {"metadata.jsonl": records("jsonl", [{"file_name": f, "text": "A"} for f in under("{name}")])},
        {"labels": "folders"},
        {},
    ),
    "a class called test": (under("{name}") | under("test", OTHERS), {"labels": "folders"}, {}),
    "only further folders": (under("{name}/camera{half}"), {"labels": "folders"}, {}),
    "masks in the classes": (under("train/{name}") | under("train/{name}/masks", OTHERS), {"labels": "folders"}, {}),
    "tags": (
        labels("file,label\n" + rows("{file},a {name} b") + rows("{file},a b", OTHERS)),
        {},
        {"classes.txt": "a daisy b\na roses b\na tulips b"},
    ),
    "an odd label": (labels(rows("{file},{name}").replace("roses", "None")), {}, {"classes.txt": "None"}),
    "a header over names": (NUMBERS | {"classes.txt": "name\na\nb\nc"}, {}, {"classes.txt": "0 a\n1 b\n2 c"}),
    "names against folders": (
        under("{name}") | {"train.txt": rows("{name}/{file} {number}"), "classes.txt": "roses\ndaisy\ntulips"},
        {},
        {"classes.txt": None},
    ),
}


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_an_input_that_now_stops_reads_as_before_after_its_step(release, tmp_path):
    for name, (files, _, _) in UPGRADES.items():
        write(tmp_path / name, files)
    before = described_by(release, tmp_path)
    for name, (_, settings, edits) in UPGRADES.items():
        with pytest.raises(DataError, match=re.escape(name)):
            described_now(tmp_path / name)
        for file, text in edits.items():
            (tmp_path / name / file).unlink(missing_ok=True)
            write(tmp_path / name, {file: text} if text else {})
        assert described_now(tmp_path / name, **settings) == before[name], name


@pytest.mark.sweep
def test_a_run_on_such_an_input_resumes_after_its_step(release, root, tmp_path):
    (root / "notes.csv").write_text("".join(f"{photo.name},blurred\n" for photo in root.glob("train/*/*")))
    command = [*tiny_run(root, tmp_path / "run"), "run.time_limit_minutes=1e-9"]
    finish(start(release / "train.py", *command, cwd=release))
    with pytest.raises((DataError, engine.UserError), match=r"data\.labels=folders"):
        engine.train(command)
    engine.train([*command, "data.labels=folders"])
    assert checkpoint_of(tmp_path / "run")["step"] == 2

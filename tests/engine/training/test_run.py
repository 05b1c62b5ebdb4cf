import json
import re
import sys

import pytest
import torch
import torchvision
from omegaconf import OmegaConf
from PIL import Image
from torchvision import transforms

from halfstep.data.augment.crops import MEAN, STD
from halfstep.data.errors import DataError
from halfstep.engine.reporting.board import GLANCE, GLANCE_BY_TIME
from halfstep.engine.runtime import distributed as world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import atomic_write, to_json
from halfstep.engine.runtime.pace import Stopwatch
from tests.support.apex import apex_from
from tests.support.runs import ROOT, checkpoint_of, events_of, metrics_of, result_of, tiny_run, train

TAGS = {
    *(f"{split}/{name}" for split in ("train", "val") for name in ("loss", "top1", "top5")),
    *(f"optim/{name}" for name in ("lr", "loss_scale", "skipped_steps", "grad_norm")),
    *("val/best_top1", "val/balanced_top1", "perf/mean_ips", *GLANCE.values()),
    *(f"val_class/{name}" for name in ("blue", "green", "red")),
    *(f"perf/{name}" for name in ("ips", "batch_cost", "reader_cost", "peak_memory", "train_seconds")),
}


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    folders = {ops: tmp_path_factory.mktemp(ops) for ops in ("fused", "reference")}
    for ops, folder in folders.items():
        train(*tiny_run(photos, folder), f"ops={ops}", "train.epochs=4")
    return folders


@pytest.mark.parametrize(("ops", "backend"), [("fused", "portable"), ("reference", "reference")])
def test_each_path_learns_and_says_what_ran(runs, ops, backend):
    result = result_of(runs[ops])
    assert result["backends"].pop("conv") == "reference"  # `auto` resolves to this on a CPU
    assert set(result["backends"].values()) == {backend}
    assert [result[key] for key in ("train_images", "val_images", "num_classes", "steps")] == [48, 13, 3, 16]
    assert (result["correct1"], result["top1"], result["correct5"]) == (13, 100, 13)
    assert result["ips"] > 0


def test_both_paths_write_the_same_curves_and_see_the_same_images(runs):
    fused, reference = (events_of(folder) for folder in runs.values())
    assert set(fused.Tags()["scalars"]) == set(reference.Tags()["scalars"]) == {*TAGS, GLANCE_BY_TIME}
    for tag in TAGS:
        assert [point.step for point in fused.Scalars(tag)] == [point.step for point in reference.Scalars(tag)]
    assert [point.step for point in fused.Scalars("val/top1")] == [48, 96, 144, 192]
    assert fused.Scalars("train/loss")[0].value == pytest.approx(reference.Scalars("train/loss")[0].value, rel=0.01)
    pictures = [events.Images("train/images")[0].encoded_image_string for events in (fused, reference)]
    assert pictures[0] == pictures[1]
    assert b"ops.loss" in fused.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_the_run_folder_holds_what_the_docs_say(runs):
    folder = runs["fused"]
    names = {re.sub(r"tfevents.*", "tfevents", str(path.relative_to(folder))) for path in folder.rglob("*.*")}
    assert names == {
        *("config.yaml", "metrics.jsonl", "result.json", "events.out.tfevents"),
        *("checkpoints/last.pt", "checkpoints/previous.pt", "checkpoints/best.pt", ".lock", ".flock"),
    }
    assert OmegaConf.load(folder / "config.yaml").optim.lr == pytest.approx(0.1 * 12 / 256)
    scores = [line for line in metrics_of(folder) if "val/top1" in line]
    assert checkpoint_of(folder, "best")["step"] == max(scores, key=lambda line: line["val/top1"])["step"]


def test_the_docs_name_every_key_of_the_checkpoint_and_the_result(runs):
    text = (ROOT / "docs" / "reference" / "files.md").read_text()
    assert [key for key in (*checkpoint_of(runs["fused"]), *result_of(runs["fused"])) if f"`{key}`" not in text] == []


def test_torchvision_loads_the_checkpoint_and_gets_our_validation_loss(runs, photos):
    checkpoint = checkpoint_of(runs["fused"])
    assert (checkpoint["format"], checkpoint["classes"]) == (1, ["blue", "green", "red"])
    assert {value.dtype for value in checkpoint["model"].values()} == {torch.float32, torch.int64}
    model = torchvision.models.resnet18(num_classes=3).eval()
    model.load_state_dict(checkpoint["model"], strict=True)
    steps = [transforms.Resize(27), transforms.CenterCrop(24), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    val = torchvision.datasets.ImageFolder(photos / "val", transforms.Compose(steps), loader=Image.open)
    loss = torch.nn.functional.cross_entropy(model(torch.stack([image for image, _ in val])), torch.tensor(val.targets))
    assert loss.item() == pytest.approx(result_of(runs["fused"])["loss"], rel=0.02)


def test_max_steps_stops_early_on_the_full_schedule(runs, tiny, tmp_path):
    assert train(*tiny, "train.epochs=4", "train.max_steps=3")["steps"] == 3
    stopped, full = metrics_of(tmp_path / "run")[0], metrics_of(runs["fused"])[0]
    assert [stopped[key] for key in ("step", "optim/lr", "train/loss")] == [3, full["optim/lr"], full["train/loss"]]
    assert checkpoint_of(tmp_path / "run")["step"] == 3


def test_bf16_trains_with_no_loss_scale(tiny, tmp_path, small_resnet):
    assert train(*tiny, "precision=bf16", "data=synthetic", "data.root=null", "train.max_steps=1")["val_images"] == 256
    assert metrics_of(tmp_path / "run")[0]["optim/loss_scale"] == 1


def test_the_apex_path_trains_against_a_fake_apex(tiny, small_resnet):
    with apex_from():
        backends = train(*tiny, "ops=apex", "train.max_steps=2")["backends"]
    assert [backends[op] for op in ("loss", "accuracy", "optimizer")] == ["apex", "reference", "apex"]


def test_the_apex_path_without_apex_gives_the_way_to_build_it(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", None)
    with pytest.raises(UserError, match="APEX_XENTROPY=1"):
        train(*tiny, "ops.optimizer=apex")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.root=/no/such/folder", "/no/such/folder is not a folder"),
        (f"data.root='{ROOT / 'configs'}'", "holds no labelled images"),
        ("train.batch_size=64", "more than the 48 training images"),
        ("train.accumulate=5", "Try train.batch_size=10"),
        (f"run.dir='{ROOT / 'LICENSE'}'", "Choose another run.dir"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_writes_nothing(tiny, tmp_path, override, expected):
    with pytest.raises((UserError, DataError), match=expected):
        train(*tiny, override)
    assert not (tmp_path / "run").exists()


def test_an_empty_folder_is_named(tiny, tmp_path):
    (tmp_path / "empty" / "train" / "cats").mkdir(parents=True)
    with pytest.raises(DataError, match="empty/train holds no labelled images"):
        train(*tiny, f"data.root='{tmp_path / 'empty'}'")


def test_auto_stops_when_torch_cannot_use_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(world, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert world.join_world("auto").device.type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match="device=cpu"):
        world.join_world("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert world.join_world("auto").device.type == "cpu"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def fill_the_disk():
        with atomic_write(tmp_path / "last.pt") as file:
            file.write(b"ne")
            raise OSError(28, "No space left on device")

    (tmp_path / "last.pt").write_bytes(b"old")
    with pytest.raises(UserError, match="No space left"):
        fill_the_disk()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_json_has_no_nan():
    assert to_json({"loss": float("nan"), "all": [float("inf"), 1.5]}) == '{"loss": null, "all": [null, 1.5]}\n'


def test_the_profiler_traces_the_steps_asked_for(tiny, tmp_path, small_resnet):
    train(*tiny, "profile.steps=[2,3]", "train.max_steps=4")
    names = {event["name"] for event in json.loads((tmp_path / "run" / "trace-rank0.json").read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    assert "aten::convolution" in names


@pytest.mark.parametrize(("waited", "warnings"), [(0.6, 1), (0.05, 0)])
def test_a_slow_loader_is_reported_once(tiny, small_resnet, monkeypatch, capsys, waited, warnings):
    lap = Stopwatch.lap
    monkeypatch.setattr(Stopwatch, "lap", lambda self: lap(self) | {"perf/batch_cost": 1, "perf/reader_cost": waited})
    monkeypatch.setattr(world.DistributedContext, "cores", 8)
    train(*tiny, "log.every_steps=1")
    assert capsys.readouterr().out.count("waiting for images. Raise data.workers from 0") == warnings

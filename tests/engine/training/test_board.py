"""What a run gives TensorBoard, beyond its plain curves."""

import io
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.plugins.hparams import api_pb2, metadata

from halfstep.data.batches import Batch
from halfstep.engine.reporting import board
from halfstep.engine.reporting.console import ConsoleReporter
from halfstep.engine.reporting.pictures import as_seen
from halfstep.engine.runtime.meter import Confusion
from halfstep.engine.train_step.step import TrainStep
from tests.support.runs import events_of, free_port, metrics_of, random_batch, train
from tests.support.steps import make_train_step

pytestmark = pytest.mark.usefixtures("small_resnet")


def test_the_first_group_the_layout_the_classes_and_the_table(tiny, tmp_path):
    result = train(*tiny, "run.name='optim.momentum=0.5'", "optim.momentum=0.5", "audit.at_start=true")
    events = events_of(tmp_path / "run" / "optim.momentum=0.5")
    tags = sorted(events.Tags()["scalars"])
    assert tags[:3] == [*board.GLANCE.values(), board.GLANCE_BY_TIME]
    for tag, copy in board.GLANCE.items():
        original, copied = ([(point.step, point.value) for point in events.Scalars(each)] for each in (tag, copy))
        assert copied == original
    assert events.Scalars(board.GLANCE_BY_TIME)[-1].step == round(result["train_seconds"])
    patterns = [pattern for charts in board.LAYOUT.values() for _, (pattern,) in charts.values()]
    assert [pattern for pattern in patterns if not any(re.match(pattern, tag) for tag in tags)] == []

    shares = [events.Scalars(f"val_class/{name}")[-1].value for name in ("blue", "green", "red")]
    assert np.average(shares, weights=(5, 4, 4)) == pytest.approx(result["top1"])
    assert Image.open(io.BytesIO(events.Images("val/confusion")[-1].encoded_image_string)).height > 3 * 30

    content = events.PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    row = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    columns = {column.name: column for column in experiment.hparam_infos}
    first = {name for name in columns if columns[name].differs}
    assert first == {"optim.momentum", "ops", "model.name", "recipe.name", "optim.lr"}
    assert (columns["ema.decay"].type, "ema.decay" in row) == (api_pb2.DATA_TYPE_FLOAT64, False)
    assert (row["ops"].string_value, row["optim.momentum"].number_value) == ("fused", 0.5)
    finals = [events.Scalars(metric.name.tag)[-1].value for metric in experiment.metric_infos]
    assert finals == pytest.approx([result[key] for key in ("top1", "best_top1", "ips", "train_seconds", "top5")])


def test_a_run_that_is_renamed_on_resuming_keeps_one_curve(tiny, tmp_path):
    train(*tiny, "train.max_steps=4")
    train(*tiny, "run.name=later")
    assert [point.step for point in events_of(tmp_path / "run" / "later").Scalars("val/top1")] == [48, 96]
    assert not list((tmp_path / "run").glob("events*"))


@pytest.mark.parametrize("clip", ["null", "0.01"])
@pytest.mark.parametrize("settings", ["ops.optimizer=fused", "ops.optimizer=fused precision=bf16", "seed=0"])
@pytest.mark.sample("portable|bf16-null")
def test_the_gradient_norm_is_unscaled_and_unclipped(device, settings, clip):
    train_step = make_train_step("ops=reference", *settings.split(), f"optim.max_grad_norm={clip}", device=device)
    train_step.updater.measures_norm = True
    train_step.compute_gradients([random_batch(device)])
    scaled = torch.cat([weight.grad.flatten() for weight in train_step.model.parameters()]).double().norm()
    expected = scaled.item() / train_step.updater.scaler_state().get("scale", 1)
    train_step.update()
    assert train_step.updater.grad_norm.item() == pytest.approx(expected, rel=1e-5)


def test_each_logged_norm_is_its_own_steps(tiny, tmp_path, monkeypatch):
    norms, update = [], TrainStep.update

    def noted(self):
        norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in self.model.parameters()]).item())
        update(self)

    monkeypatch.setattr(TrainStep, "update", noted)
    train(*tiny, "precision=fp32")
    logged = {line["step"]: line["optim/grad_norm"] for line in metrics_of(tmp_path / "run") if "optim/lr" in line}
    assert logged == pytest.approx({step: norms[step - 1] for step in (3, 4, 8)}, rel=1e-4)


def test_the_confusion_counts_by_label_with_no_host_read():
    Confusion(3, "meta").add(torch.empty(4, 3, device="meta"), torch.empty(4, dtype=torch.int64, device="meta"))
    confusion = Confusion(2, "cpu")
    confusion.add(torch.tensor([[0.0, 1], [0, 1], [1, 0], [torch.nan, 0]]), torch.tensor([0, 0, 0, 0]))
    assert confusion.counts.tolist() == [[1, 2], [0, 0]]


def test_the_grid_shows_the_mixed_images_above_their_labels():
    pixels = torch.tensor([0, 200, 100], dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 32, 32, 3)
    batch, classes = Batch(pixels, torch.tensor([0, 1, 1])), ["night", "day"]
    mixup = as_seen(batch, torch.tensor([0.75, 0.75, 0, 0, 0, 0]), classes)
    cutmix = as_seen(batch, torch.tensor([0.5, 1, 0, 0, 16, 32]), classes)
    assert mixup[:, 60, 60, 0].tolist() == [25, 150, 125]
    assert cutmix[1, 60, [20, 110], 0].tolist() == [0, 200]
    has_text = [[bool((tile[top : top + 14] < 128).any()) for top in (133, 152)] for tile in mixup]
    assert has_text == [[True, True], [True, True], [True, False]]  # the last is mixed with its own class


def test_the_bar_names_the_epoch_that_is_under_way(monkeypatch):
    progress, shown = ConsoleReporter(range(4, 12), lambda step: (step - 1) // 4 + 1, num_classes=10), []
    monkeypatch.setattr(progress, "_on_terminal", True)
    for _ in range(8):
        shown.append(progress._bar.tasks[0].fields["epoch"])
        progress.on_step(None)
    assert [*shown, progress._bar.tasks[0].fields["epoch"]] == [2] * 4 + [3] * 5


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_opens_on_top1_and_speed_and_sorts_the_table(tiny, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    scores = {}
    for job, lr in enumerate((0.02, 0.0)):
        name = f"optim.lr={lr}"
        scores[lr] = train(*tiny, name, f"run.name='{name}'", f"run.dir='{tmp_path}/runs/{job}'")["top1"]
    assert scores[0.02] > scores[0.0]
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["-m", "tensorboard.main", f"--logdir={tmp_path}/runs", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen([sys.executable, *command, "--load_fast=false"]) as server, sync_playwright() as driver:
        try:
            for _ in range(600):
                with suppress(OSError):
                    if urllib.request.urlopen(f"{url}/data/plugin/scalars/tags").read().count(b"val/top1") == 2:
                        break
                time.sleep(0.1)
            quiet = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
            page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
            page.set_viewport_size({"width": 1700, "height": 900})
            expect.set_options(timeout=60_000)
            page.goto(url)
            for text in (*board.GLANCE.values(), board.GLANCE_BY_TIME, "0/optim.lr=0.02", "1/optim.lr=0.0"):
                expect(page.get_by_text(text.rpartition("glance/")[2]).first).to_be_in_viewport()

            page.goto(f"{url}/#hparams")
            trials = page.locator("vaadin-grid-cell-content").filter(has_text=re.compile(r"optim\.lr=0"))
            expect(trials).to_have_count(2)
            page.get_by_label("Sort by").click()
            page.get_by_role("option", name="Final top-1").click()
            for direction, first in (("Descending", "0/"), ("Ascending", "1/")):
                page.get_by_label("Direction").click()
                page.get_by_role("option", name=direction).click()
                for _ in range(100):  # the grid reuses its cells, so only their places show the order
                    top = min(trials.all(), key=lambda cell: cell.bounding_box()["y"]).inner_text()
                    if top.strip().startswith(first):
                        break
                    time.sleep(0.1)
                assert top.strip().startswith(first)
        finally:
            server.kill()

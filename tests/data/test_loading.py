import hashlib
import http.server
import io
import multiprocessing
import os
import shutil
import signal
import tarfile
import threading

import numpy as np
import pytest
import simplejpeg
import torch

from halfstep.data import imagenette
from halfstep.data.augment.policies import Policy
from halfstep.data.batches import EvalImages, TrainImages
from halfstep.data.demo import demo_folder
from halfstep.data.errors import DataError, WorkerDied
from halfstep.data.loader import load_batches
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request, TrainSampler, eval_requests
from halfstep.scripts import check_data
from tests.support import layouts
from tests.support.runs import train


def index_of(root):
    return open_index(root, cache=root.parent / "cache")


def colours(batch):
    return [("red", "green", "blue")[channel] for channel in batch.pixels.float().mean((1, 2)).argmax(1)]


def test_batches_are_the_same_for_any_number_of_workers(root):
    (root / "train/red/red0.jpg").write_text("damaged")
    source, sampler = TrainImages(index_of(root).train, 24), TrainSampler(48, 4, seed=1)
    alone, *shared = (list(load_batches(source, sampler.requests(range(24)), 4, workers=count)) for count in (0, 1, 2))
    assert len(alone) == 24
    for loaded in shared:
        torch.testing.assert_close([each.batch for each in loaded], [each.batch for each in alone], rtol=0, atol=0)
        assert [each.damaged for each in loaded] == [each.damaged for each in alone]


@pytest.mark.parametrize(("size", "decodes"), [(48, 2), (12, 6)])  # small views of large crops are decoded at 3 scales
def test_an_images_views_share_a_decode_and_keep_their_pixels(tmp_path, monkeypatch, size, decodes):
    noise = np.random.default_rng(0).integers(256, size=(2, 150, 170, 3), dtype=np.uint8)
    files = {f"{number}/0.jpg": layouts.encode(pixels, "JPEG") for number, pixels in enumerate(noise)}
    split = open_index(layouts.write(tmp_path / "set", files), cache=tmp_path / "cache", need=()).train
    source, samples, calls, real = TrainImages(split, size), [0, 1] * 30, [], simplejpeg.decode_jpeg
    apart = [source.load(Request([sample], [seed])).batch.pixels for seed, sample in enumerate(samples)]
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *data, **options: calls.append(1) or real(*data, **options))
    pixels, labels = source.load(Request(samples, list(range(60)))).batch
    assert torch.equal(pixels, torch.cat(apart))
    assert (labels.tolist(), len(calls)) == (samples, decodes)


def test_each_view_of_a_damaged_image_gets_the_replacement_that_it_would_alone(root):
    (root / "train/blue/blue0.jpg").write_text("damaged")
    source = TrainImages(index_of(root).train, 24)
    apart = [source.load(Request([0], [seed])).batch for seed in range(4)]
    together, damaged = source.load(Request([0] * 4, list(range(4))))
    torch.testing.assert_close(tuple(together), tuple(map(torch.cat, zip(*apart, strict=True))), rtol=0, atol=0)
    assert list(damaged) == [0]


def test_the_interpolation_reaches_the_policy_and_an_unknown_one_is_refused(root, monkeypatch):
    split, seen = index_of(root).train, []
    monkeypatch.setattr(Policy, "__call__", lambda _, image, seed, interpolation: seen.append(interpolation) or image)
    views = [
        TrainImages(split, 24, policy=Policy("rand"), interpolation=name).load(Request([0], [0])).batch.pixels
        for name in ("bilinear", "bicubic")
    ]
    assert seen == ["bilinear", "bicubic"]
    assert not torch.equal(*views)
    with pytest.raises(ValueError, match="not 'nearest'"):
        TrainImages(split, 24, interpolation="nearest")


def test_a_replacement_brings_its_own_label(root):
    for path in (root / "train/red").iterdir():
        path.write_text("damaged")
    index = index_of(root)
    ((batch, damaged),) = load_batches(TrainImages(index.train, 24), TrainSampler(48, 48, 0).requests(range(1)), 48)
    assert [index.classes[label] for label in batch.labels] == colours(batch)
    assert len(damaged) == 16


def test_labels_follow_names_when_validation_lacks_a_class(root):
    shutil.rmtree(root / "val" / "blue")
    index = index_of(root)
    ((batch, _),) = load_batches(EvalImages(index.val, 16, 20), eval_requests(8, 8), 8)
    assert [index.classes[label] for label in batch.labels] == colours(batch)


def test_deleted_data_stops_a_worker_with_a_two_line_message(root):
    source = TrainImages(index_of(root).train, 24)
    shutil.rmtree(root)
    with pytest.raises(DataError, match=r"^50 training images in a row .*No such file or directory\n[^\n]+$"):
        list(load_batches(source, TrainSampler(48, 8, 0).requests(range(1)), 8, workers=1))


def test_a_workers_death_interrupts_no_other_code(root):
    source, requests = TrainImages(index_of(root).train, 24), TrainSampler(48, 4, 0).requests(range(9))
    others, batches = set(multiprocessing.active_children()), load_batches(source, requests, 4, workers=1)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)
    with pytest.raises(WorkerDied):
        list(batches)


def test_a_run_names_and_counts_damaged_files(root, tiny, small_resnet, capsys):
    for name in ("train/red/red3.jpg", "val/red/red1.jpg"):
        (root / name).write_bytes((root / name).read_bytes()[:700])
    (root / "val/red/red1.jpg").rename(root / "val/red/\x1b[2J.jpg")  # which must send no codes to the terminal
    result = train(*tiny, f"data.root='{root}'", "precision=fp32")
    assert (result["damaged_train_images"], result["damaged_val_images"]) == (1, 1)
    assert (result["val_images"], result["correct5"]) == (13, 12)  # of 3 classes, so only that one can be wrong
    log = capsys.readouterr().out
    assert log.count(f"damaged and replaced: {root}/train/red/red3.jpg: image file is truncated") == 1
    assert log.count(rf"damaged and counted as wrong: {root}/val/red/\x1b[2J.jpg") == 1


def test_check_data_reports_the_layout_the_classes_and_each_bad_file(root, capsys):
    assert check_data.main([str(root), "--workers=1"]) == 0
    (root / "val/blue/blue0.jpg").rename(root / "val/blue/\x1b[2J.jpg").write_bytes(b"")
    assert check_data.main([str(root), "--workers=2"]) == 3
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "class folders" in lines[0]
    assert "blue 16 5" in lines
    assert lines[-2:] == [rf"bad: {root}/val/blue/\x1b[2J.jpg: the file is empty", "61 images in 3 classes, 1 bad"]


def test_the_demo_is_drawn_once(tmp_path, monkeypatch):
    monkeypatch.setattr("halfstep.data.demo._SIZE", 8)
    index = index_of(demo_folder(tmp_path))
    assert (len(index.classes), len(index.train), len(index.val)) == (10, 1280, 320)
    drawn = index.train.path(0).stat().st_mtime_ns
    assert index_of(demo_folder(tmp_path)).train.path(0).stat().st_mtime_ns == drawn


@pytest.fixture
def server(photos, tmp_path, monkeypatch):
    """Serves the tiny dataset in Imagenette's form, and gives a list whose one item is what it answers."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for split in ("train", "val"):
            tar.add(photos / split, f"imagenette2-320/{split}")
        noisy = tmp_path / "noisy.csv"
        noisy.write_text("".join(f"{photo.relative_to(photos)},red\n" for photo in photos.glob("train/*/*")))
        tar.add(noisy, "imagenette2-320/noisy_imagenette.csv")
    answers = [archive.getvalue()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if answers[0] is None:
                self.send_error(503)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answers[0])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(imagenette, "URL", f"http://127.0.0.1:{httpd.server_port}/imagenette2-320.tgz")
        monkeypatch.setattr(imagenette, "MD5", hashlib.md5(answers[0]).hexdigest())
        yield answers
        httpd.shutdown()


def test_imagenette_is_downloaded_checked_and_kept(server, tiny, tmp_path, small_resnet, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    whole = server[0]
    for answer, expected in ((None, "Service Unavailable"), (whole[:-100], "corrupted")):
        server[0] = answer
        with pytest.raises(DataError, match=expected):
            imagenette.imagenette_folder(tmp_path / "cache")
        assert {path.name for path in (tmp_path / "cache").iterdir()} <= {"imagenette.lock"}
    server[0] = whole
    assert train(*tiny, "data=imagenette", "data.root=null", "train.max_steps=1")["train_images"] == 48
    server[0] = None
    assert imagenette.imagenette_folder(tmp_path / "cache").is_dir()

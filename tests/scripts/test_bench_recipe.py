import errno
import fcntl
import itertools
import json
import os
import time
from types import SimpleNamespace

import pytest
import torch

from halfstep.data.batches import EvalImages, TrainImages
from halfstep.data.index import Split
from halfstep.data.loader import PREFETCH
from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request
from halfstep.engine.loading.loaders import Loader
from halfstep.engine.runtime import host_memory
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.inference import Inference
from halfstep.engine.train_step.step import TrainStep
from halfstep.scripts.bench import disk, projection, rates, recipe
from halfstep.scripts.bench.phases import Disk, Phase
from tests.support.runs import halfstep

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture
def costs(monkeypatch):
    """A clock that only these move: a step by the pixels of a side, a batch's load or score, and so on."""
    costs = {"step": 0.01, "load": 0.6, "uncached load": 3.0, "decode": 0.3, "score": 0.05, "start": 7, "save": 0.5}
    now = [0.0]

    def charge(owner, name, seconds):
        real = getattr(owner, name)

        def charged(*args, **options):
            now[0] += seconds(*args)
            return real(*args, **options)

        monkeypatch.setattr(owner, name, charged)

    charge(TrainStep, "step", lambda _step, batches, *_: costs["step"] * batches[0].pixels.shape[1])
    charge(TrainImages, "load", lambda source, *_: costs["load" if type(source.split) is Split else "uncached load"])
    charge(EvalImages, "load", lambda *_: costs["decode"])
    charge(Inference, "score", lambda *_: costs["score"])
    charge(projection, "rehearsed", lambda *_: costs["start"])
    charge(projection, "snapshot", lambda *_: costs["save"])
    clock = SimpleNamespace(perf_counter=lambda: now[0] + time.perf_counter() * 1e-9)
    for module in (projection, rates):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(recipe, "process_seconds", lambda: 2)
    return costs


@pytest.fixture
def projected(tiny, tmp_path, costs):
    """Three epochs at 24 px and two at 48, with three evaluations of the weights and their average."""

    def run(*overrides):
        settings = [*tiny, "data.image_size=48", "train.epochs=5", "data.rise_epochs=[3,3]", "eval.every_epochs=2"]
        assert recipe.main(["sprint", "--steps=2", *settings, *overrides, "--json", str(tmp_path / "out.json")]) == 0
        (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
        return result

    return run


@pytest.mark.parametrize(
    ("load", "bounds", "verdict"),
    [
        (0.6, ["cores", "cores"], "At 24 px a rank needs about 3 workers"),
        (0.3, ["cores", "device"], "The model is the limit for"),
    ],
)
def test_the_projection_adds_up_a_whole_run_and_names_each_sizes_bound(
    projected, folder, costs, capsys, load, bounds, verdict
):
    costs["load"] = load
    result = projected()
    phases = [(phase["size"], phase["images"]) for phase in result["phases"]]
    assert phases == [(24, 3 * 48), (48, 2 * 48), (61, 13), (61, 2 * 13)]
    assert [phase["bound"] for phase in result["phases"]] == [*bounds, "cores", "device"]
    small = result["phases"][0]
    measured = [small[key] for key in ("device_ips", "loader_ips", "ips")]
    assert measured == pytest.approx([12 / 0.24, 12 / load, 12 / (0.24 + load)])
    training, validation = 12 * (0.24 + load) + 8 * (0.48 + load), 13 / 12 * (0.3 + 3 * 2 * 0.05)
    seconds = 2 + 7 + training + validation + 5 * 0.5
    assert result["minutes"] == pytest.approx(seconds / 60)
    out = capsys.readouterr().out
    assert f"Projection, not a measured run: {seconds / 60:.1f} minutes for 48 training" in out
    assert verdict in out
    assert "H100" not in out
    assert not folder.exists()


def test_images_that_do_not_fit_in_memory_are_timed_uncached(projected, photos, monkeypatch, capsys):
    stored = sum(path.stat().st_size for path in photos.glob("train/*/*"))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: stored // 4)
    small, _, validation = projected()["phases"]
    assert small["disk"] == {"stored_bytes": stored, "cached_bytes": stored // 4, "uncached_ips": pytest.approx(4)}
    assert 60 * small["minutes"] == pytest.approx(12 * (0.24 + 0.25 * 0.6 + 0.75 * 3.0), rel=1e-3)
    assert (small["bound"], validation["images"]) == ("disk", 3 * 13)
    assert "The disk is the limit" in capsys.readouterr().out


def test_a_disk_that_cannot_be_timed_is_not_passed_over(projected, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    monkeypatch.setattr(disk, "fcntl", SimpleNamespace(fcntl=refuse, F_SETFL=fcntl.F_SETFL))
    projected()
    assert "the disk is not counted, and the run may take much longer" in capsys.readouterr().out


@pytest.mark.parametrize(("uncached_ips", "ips", "bound"), [(150, 90, "device"), (25, 1 / 0.0225, "disk")])
def test_workers_hide_the_disk_until_it_makes_them_slower_than_the_card(uncached_ips, ips, bound):
    half_cached = Disk(stored_bytes=2, cached_bytes=1, uncached_ips=uncached_ips)
    phase = Phase("Training", 88, 6000, workers=4, device_ips=100, loader_ips=200, ips=90, disk=half_cached)
    assert (phase.minutes, phase.bound) == (pytest.approx(100 / ips), bound)


@pytest.mark.parametrize("packing", [None, {"max_short_side": (24, 32)}, {"raw": True}], ids=str)
def test_uncached_reads_give_the_same_batches_and_bypass_the_page_cache(photos, tmp_path, monkeypatch, packing):
    index = open_index(photos, cache=tmp_path)
    if packing:
        pack(index, tmp_path / "shards", workers=1, **packing)
        index = open_index(tmp_path / "shards", cache=tmp_path)
    request, flags, preadv = Request(list(range(48)), list(range(48))), [], os.preadv
    expected = TrainImages(index.train, 16).load(request)
    if not (direct := disk.uncached(index.train)):
        pytest.skip("this file system has no O_DIRECT")
    monkeypatch.setattr(os, "preadv", lambda *args: flags.append(fcntl.fcntl(args[0], fcntl.F_GETFL)) or preadv(*args))
    batch, damaged = TrainImages(direct, 16).load(request)
    assert torch.equal(batch.pixels, expected.batch.pixels)
    assert ([flag & os.O_DIRECT for flag in flags], damaged) == ([os.O_DIRECT] * 48, {})


def test_each_size_is_measured_by_the_stored_size_that_it_reads(projected, photos, tmp_path, monkeypatch):
    pack(open_index(photos, cache=tmp_path), tmp_path / "shards", max_short_side=(36, 72), workers=1)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0)
    small, large, _ = projected(f"data.root='{tmp_path}/shards'")["phases"]
    assert 0 < small["disk"]["stored_bytes"] < large["disk"]["stored_bytes"]


def test_a_few_photos_can_stand_in_for_imagenet_at_a_batch_larger_than_they_are(tiny, costs, capsys):
    settings = [*tiny, "train.batch_size=64", "train.accumulate=2", "data.rise_epochs=[0,0]"]
    assert recipe.main([*settings, "--imagenet", "--steps=1"]) == 0
    out = capsys.readouterr().out
    assert "for 1,281,167 training and 50,000 validation images" in out
    assert "The target on one H100 is 25 minutes." in out


SMALL = ["model=resnet18", "data.image_size=32", "train.batch_size=4", "data.rise_steps=1", "--steps=1", "--device=cpu"]


@pytest.mark.sweep
def test_the_command_needs_no_data(monkeypatch, capsys):
    monkeypatch.setattr(recipe, "STAND_IN", {"train": 8, "val": 4})
    assert recipe.main([*SMALL, "data.workers=2"]) == 0
    assert "packed at 160 and 256 px. Loader workers on each rank: 2" in capsys.readouterr().out


@pytest.mark.sweep
def test_the_command_runs_under_torchrun():
    out = halfstep("bench", "recipe", *SMALL, "data=synthetic", "data.workers=1", ranks=2).stdout
    assert out.count("Projection, not a measured run") == 1
    assert "generated photos" not in out


@pytest.mark.parametrize("per_step", [1, 2, 4])
def test_a_timing_begins_once_every_slot_was_used_and_copies_by_its_own_loader(monkeypatch, per_step):
    made, used_by_then = [], []

    def load(loader, _requests):
        while True:
            made.append(loader)
            yield loader

    def on_device(loader, loaded):
        for maker in loaded:
            assert maker is loader
            yield None

    monkeypatch.setattr(Loader, "load", load)
    monkeypatch.setattr(Loader, "on_device", on_device)
    monkeypatch.setattr(rates.Timer, "_rate", lambda *_: used_by_then.append(len(made)) or made.clear())
    loader = Loader(None, 1, workers=4, world=DistributedContext(torch.device("cpu")))
    timer = rates.Timer(loader, itertools.repeat(None), per_step, least_steps=1)
    timer.loader_alone()
    timer.together(rates.discard)
    timer.loader_on(None)
    assert used_by_then == [4 * PREFETCH] * 3

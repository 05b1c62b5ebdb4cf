import json
import sys
from types import SimpleNamespace

import pytest

from halfstep.data.batches import TrainImages
from halfstep.data.images.decode import decode
from halfstep.scripts.bench import main


def test_each_route_is_credited_with_the_images_that_it_really_decoded(photos, tmp_path, capsys, monkeypatch):
    """A fake clock charges a decode 4 ms for torchvision, 2 on files, 1 on shards and 0.25 raw, and a policy 1."""
    from torchvision.datasets import ImageFolder

    class Clock:
        now = 0.0

        def perf_counter():
            return Clock.now

    def charge(owner, method, seconds_for):
        def charged(*arguments, real=getattr(owner, method)):  # noqa: B008
            Clock.now += seconds_for(*arguments)
            return real(*arguments)

        monkeypatch.setattr(owner, method, charged)

    def our_seconds(images, request, _buffer=None):
        decode = 0.00025 if images.split.raw else 0.001 if images.split.path(0).suffix == ".tar" else 0.002
        return len(set(request.samples)) * decode + len(request.samples) * 0.001 * bool(images.policy)

    monkeypatch.setattr("halfstep.ops.runtime.capture.time", Clock)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    charge(ImageFolder, "__getitem__", lambda *_: 0.004)
    charge(TrainImages, "load", our_seconds)
    monkeypatch.setattr(TrainImages, "_views", lambda *_: [])  # for speed
    sizes = ["--image-size=16", "--max-short-side=24", "--raw-short-side=20", "--rounds=2"]  # 8 images are left over
    assert main(["loader", str(photos / "train"), *sizes, f"--json={tmp_path / 'report.json'}"]) == 0
    stock, dali, *ours = json.loads((tmp_path / "report.json").read_text())["results"]
    rates = {"halfstep, original files": 500}
    for route, plain, augmented in (("shards at 24 px", 1000, 500), ("raw shards at 20 px", 4000, 800)):
        rates |= {f"halfstep, {route}": plain, f"halfstep, {route}, 4 repeats": 4 * plain}
        rates |= {
            f"halfstep, {route}, {name}": augmented
            for name in ("trivial", "rand", "rand-m7-mstd0.5-inc1", "erasing 0.1")
        }
    assert stock["images_per_second"] == pytest.approx(250)
    for key, baseline in (("images_per_second", 1), ("against_torchvision", 250), ("against_shards", 1000)):
        assert {row["route"]: row[key] * baseline for row in ours} == pytest.approx(rates)
    assert dali["untimed"] == "not installed"
    assert "on one core" in " ".join(capsys.readouterr().out.split())


def test_each_resizing_route_is_set_against_plain_shards_at_its_own_size(photos, tmp_path, monkeypatch):
    """A fake clock charges an image 1 ms for each pixel of its short side, and as much for the host's resize."""
    clock, real, tiled = SimpleNamespace(now=0.0), TrainImages.load, {}

    def load(images, request, memory):
        encoded = images.split_for(request).read(0)
        side = min(decode(encoded).shape[:2])
        tiled[bool(images.split.smaller)] = b"\xff\xdd" in encoded
        clock.now += len(request.samples) * (side + images.size * (images.resize_on == "host")) / 1000
        return real(images, request, memory)

    monkeypatch.setattr("halfstep.ops.runtime.capture.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(TrainImages, "load", load)
    options = ["--resize-to=8,16", "--pack-sides=12,24", "--rounds=2", f"--json={tmp_path / 'report.json'}"]
    assert main(["loader", str(photos / "train"), *options]) == 0
    rows = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [1000 / row["images_per_second"] for row in rows] == pytest.approx([32, 20, 12, 40, 40, 24])
    assert [row["against_plain_shards"] for row in rows] == pytest.approx([1, 32 / 20, 32 / 12, 1, 1, 40 / 24])
    assert rows[2]["route"] == "8 px from the pack's 12, device resize"
    assert tiled == {False: False, True: True}

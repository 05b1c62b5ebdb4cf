import json
import sys

import pytest

from halfstep.data.batches import TrainImages
from halfstep.engine.runtime import pace
from halfstep.scripts.bench import main


def test_each_route_is_credited_with_the_images_that_it_really_decoded(photos, tmp_path, capsys, monkeypatch):
    """A fake clock advances by 4 ms per image for torchvision, 2 for halfstep on files, and 1 on shards."""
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

    def our_seconds(images, request, _buffer):
        return len(request.samples) * (0.001 if images.split.path(0).suffix == ".tar" else 0.002)

    monkeypatch.setattr(pace, "time", Clock)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    charge(ImageFolder, "__getitem__", lambda *_: 0.004)
    charge(TrainImages, "load", our_seconds)
    sizes = ["--image-size=16", "--batch-size=10", "--max-short-side=24", "--rounds=2"]  # 8 images are left over
    assert main(["loader", str(photos / "train"), *sizes, f"--json={tmp_path / 'report.json'}"]) == 0
    stock, dali, *ours = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [row["route"] for row in ours] == ["halfstep, original files", "halfstep, shards at 24 px"]
    assert [row["images_per_second"] for row in (stock, *ours)] == pytest.approx([250, 500, 1000])
    assert [row["against_torchvision"] for row in ours] == pytest.approx([2, 4])
    assert dali["untimed"] == "not installed"
    assert "on one core" in " ".join(capsys.readouterr().out.split())

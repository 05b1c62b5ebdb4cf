import json
import time
from types import SimpleNamespace

import pytest
import torch

from halfstep.data.batches import TrainImages
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.step import TrainStep
from halfstep.scripts.bench import projection, recipe
from tests.support.runs import halfstep

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture
def costs(monkeypatch):
    """A clock that only steps and loads move: by the seconds for each pixel of a side, and for each batch."""
    costs, now = {"step": 0.01, "load": 0.6}, [0.0]

    def charge(owner, name, seconds):
        real = getattr(owner, name)

        def charged(*args, **options):
            now[0] += seconds(*args)
            return real(*args, **options)

        monkeypatch.setattr(owner, name, charged)

    def evaluate(_step, batches):
        now[0] += 0.1 * len(list(batches))

    charge(TrainStep, "step", lambda _step, batches, *_: costs["step"] * batches[0].pixels.shape[1])
    charge(TrainImages, "load", lambda *_: costs["load"])
    monkeypatch.setattr(TrainStep, "evaluate", evaluate)
    monkeypatch.setattr(projection, "time", SimpleNamespace(perf_counter=lambda: now[0] + time.perf_counter() * 1e-9))
    return costs


@pytest.mark.parametrize(("load", "bound"), [(0.6, "loader"), (0.1, "CPU")])
def test_the_projection_adds_up_each_sizes_epochs_and_names_the_bound(tiny, tmp_path, costs, capsys, load, bound):
    costs["load"] = load
    settings = [*tiny, "data.image_size=48", "train.epochs=5", "data.rise_epochs=[3,3]", "eval.every_epochs=2"]
    assert recipe.main(["sprint", "--steps=2", *settings, "--json", str(tmp_path / "out.json")]) == 0
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    phases = [(phase["size"], phase["images"]) for phase in result["phases"]]
    assert phases == [(24, 3 * 48), (48, 2 * 48), (61, 3 * 2 * 13)]  # three evaluations, of the average too
    small = result["phases"][0]
    rates = [small[key] for key in ("device_ips", "loader_ips", "ips")]
    assert rates == pytest.approx([12 / 0.24, 12 / load, 12 / (0.24 + load)])
    seconds = 12 * (0.24 + load) + 8 * (0.48 + load) + 78 / 12 * 0.1 + (0.24 + 0.48 + 0.1)  # the last are first steps
    assert result["minutes"] == pytest.approx(seconds / 60)
    out = capsys.readouterr().out
    assert f"Projection, not a measured run: {seconds / 60:.1f} minutes for 48 training" in out
    assert f"The {bound} bounds it" in out
    assert "H100" not in out


def test_a_few_photos_can_stand_in_for_imagenet_at_a_batch_larger_than_they_are(tiny, costs, capsys):
    settings = [*tiny, "train.batch_size=64", "train.accumulate=2", "data.rise_epochs=[0,0]"]
    assert recipe.main([*settings, "--imagenet", "--steps=1"]) == 0
    out = capsys.readouterr().out
    assert "for 1,281,167 training and 50,000 validation images" in out
    assert "The target on one H100 is 25 minutes." in out


@pytest.mark.parametrize(("gibibytes", "ranks", "parts"), [(78, 8, 1), (20, 1, 16)])
def test_a_nodes_batch_is_accumulated_to_fit_one_card(monkeypatch, gibibytes, ranks, parts):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gibibytes * 2**30, 0))
    monkeypatch.setattr(DistributedContext, "gather", lambda _, value: [value])
    world = DistributedContext(torch.device("cuda"), 0, ranks)
    assert recipe._fitting_batch(["recipe=sprint", "data=synthetic"], set(), world) == [f"train.accumulate={parts}"]


SMALL = ["model=resnet18", "data.image_size=32", "train.batch_size=4", "data.rise_steps=1", "--steps=1", "--device=cpu"]


@pytest.mark.sweep
def test_the_command_needs_no_data(monkeypatch, capsys):
    monkeypatch.setattr(recipe, "STAND_IN", {"train": 8, "val": 4})
    assert recipe.main([*SMALL, "data.workers=2"]) == 0
    assert "raw shards of 256 px. Loader workers on each rank: 2" in capsys.readouterr().out


@pytest.mark.sweep
def test_the_command_runs_under_torchrun():
    out = halfstep("bench", "recipe", *SMALL, "data=synthetic", "data.workers=1", ranks=2).stdout
    assert out.count("Projection, not a measured run") == 1
    assert "raw shards" not in out

"""A run decodes its validation set once where it has room, and scores the same either way."""

import multiprocessing
from collections import Counter
from contextlib import closing
from itertools import islice

import pytest
import torch
from torch import nn

from halfstep import engine
from halfstep.data.index import Split
from halfstep.engine.config.cli import load_config
from halfstep.engine.job import open_loaders
from halfstep.engine.runtime import host_memory
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.meter import Score
from halfstep.engine.training.validation import plan_cache
from tests.support.runs import At, checkpoint_of, metrics_of, train

pytestmark = pytest.mark.usefixtures("small_resnet")

CPU = torch.device("cpu")
AVERAGED = ("ema.decay=0.9", "optim.warmup_epochs=0", "train.epochs=3")
CACHE_BYTES = 13 * (24 * 24 * 3 + 8)


class Reads(engine.Callback):
    """The validation files that are read for each evaluation."""

    def __init__(self, monkeypatch):
        self.by_evaluation, self._since, read = [], Counter(), Split.read

        def counted(split, sample):
            if split.path(sample).parts[-3] == "val":
                self._since[split.path(sample).name] += 1
            return read(split, sample)

        monkeypatch.setattr(Split, "read", counted)

    def on_start(self, run):
        self._since.clear()

    def on_evaluation(self, run, scalars):
        self.by_evaluation.append(self._since.copy())
        self._since.clear()

    def totals(self):
        return [reads.total() for reads in self.by_evaluation]


@pytest.fixture
def reads(monkeypatch):
    return Reads(monkeypatch)


def scores_of(folder):
    lines = (line for line in metrics_of(folder) if "val/top1" in line)
    return [{tag: value for tag, value in line.items() if tag.startswith("val")} for line in lines]


def test_later_evaluations_open_no_file_and_score_as_a_streamed_run(tiny, folder, tmp_path, reads, capsys):
    engine.train([*tiny, *AVERAGED], callbacks=[reads])
    assert "val    decoded once, and kept in host memory: 0.1 MiB of crops" in capsys.readouterr().out
    engine.train([*tiny, *AVERAGED, "eval.cache=false", f"run.dir='{tmp_path}/streamed'"], callbacks=[reads])
    assert reads.totals() == [13, 0, 0, 13, 13, 13]
    assert scores_of(folder) == scores_of(tmp_path / "streamed")


def test_the_shared_pass_scores_as_an_evaluation_of_each_does(tiny, root, folder, tmp_path):
    (root / "val/red/red0.jpg").write_bytes(b"no image")
    train(*tiny, *AVERAGED, f"data.root='{root}'")
    saved = checkpoint_of(folder)
    assert saved["val"]["loss"] != saved["val_ema"]["loss"]
    for key, use_ema in {"val": False, "val_ema": True}.items():
        weights = [f"model.weights='{folder}/checkpoints/last.pt'", f"model.use_ema={use_ema}"]
        alone = train("mode=eval", "device=cpu", *weights, f"run.dir='{tmp_path}/{key}'")
        assert saved[key] == {name: alone[name.replace("images", "val_images")] for name in saved[key]}


def test_only_a_damaged_file_is_tried_again_and_it_counts_once_it_is_back(tiny, root, folder, tmp_path, reads):
    victim, settings = root / "val/red/red0.jpg", [*tiny, *AVERAGED, "train.epochs=4", f"data.root='{root}'"]
    picture = victim.read_bytes()
    faults = [At(4, lambda _: victim.unlink()), At(12, lambda _: victim.write_bytes(picture))]
    assert engine.train(settings, callbacks=[reads, *faults])["damaged_val_images"] == 0
    assert reads.by_evaluation[1] == {"red0.jpg": 1}
    assert reads.totals() == [13, 1, 14, 0]
    engine.train([*settings, "eval.cache=false", f"run.dir='{tmp_path}/streamed'"], callbacks=faults)
    assert scores_of(folder) == scores_of(tmp_path / "streamed")


def test_a_set_that_does_not_fit_is_streamed(tiny, monkeypatch, reads, capsys):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 * CACHE_BYTES - 1)
    engine.train([*tiny, *AVERAGED], callbacks=[reads])
    assert "val    streamed, since 0.1 MiB of crops do not fit in memory" in capsys.readouterr().out
    assert reads.totals() == [13, 13, 13]


def test_crops_are_not_kept_if_their_room_has_gone_by_the_first_evaluation(tiny, monkeypatch, reads, capsys):
    take_memory = At(4, lambda _: monkeypatch.setattr(host_memory, "available_bytes", lambda: CACHE_BYTES))
    engine.train(tiny, callbacks=[reads, take_memory])
    assert "short of memory at step 4. Validation is streamed from now on." in capsys.readouterr().out
    assert reads.totals() == [13, 13]


@pytest.mark.parametrize(("ranks_on_node", "device"), [(1, CPU), (2, None)])
def test_the_ranks_of_a_node_share_its_memory(tiny, monkeypatch, ranks_on_node, device):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 * CACHE_BYTES)
    config = load_config(tiny)
    loaders = open_loaders(config, DistributedContext(CPU, local_size=ranks_on_node))
    assert plan_cache(config, loaders, fits_card=False).device == device


V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 200"}
V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "active_file 50\ninactive_file 150\nshmem 9"}


@pytest.mark.parametrize(
    ("membership", "limited", "files"),
    [("0::/job/step", "job", V2), ("0::/not/mounted", "", V2), ("5:cpu:/\n4:memory:/job/step", "memory/job", V1)],
    ids=["a parent's", "a container's", "v1"],
)
def test_a_cgroups_limit_bounds_the_available_memory(tmp_path, monkeypatch, membership, limited, files):
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    (tmp_path / "membership").write_text(membership)
    (tmp_path / limited / "step").mkdir(parents=True)
    assert host_memory.available_bytes() > 1000
    for name, text in files.items():
        (tmp_path / limited / name).write_text(text)
        (tmp_path / limited / "step" / name).write_text("max" if name == "memory.max" else text)
    assert host_memory.available_bytes() == 500


def test_an_abandoned_pass_is_not_kept_and_a_whole_one_ends_its_workers(tiny):
    def pixels_of(batches_to_take=None):
        seen = []
        loaders.validate(
            lambda batches: (
                seen.extend(each.pixels.clone() for each in islice(batches, batches_to_take)) or Score(0.0, 0, 0, 0)
            )
        )
        return torch.cat(seen)

    others, config = multiprocessing.active_children(), load_config([*tiny, "data.workers=1", "train.batch_size=4"])
    with closing(open_loaders(config, DistributedContext(CPU))) as loaders:
        streamed = pixels_of()
        loaders.val.cache_on(CPU)
        assert torch.equal(pixels_of(2), streamed[:8])
        assert torch.equal(pixels_of(), streamed)
        assert set(multiprocessing.active_children()) <= set(others)
        assert torch.equal(pixels_of(), streamed)


class Memoising(nn.Linear):
    """Derives a table from its weights once in evaluation mode, as timm's LeViT does."""

    table = None

    def train(self, mode=True):
        self.table = None if mode else self.weight.detach().clone()
        return super().train(mode)

    def forward(self, images):
        return nn.functional.linear(images.flatten(1), self.weight if self.training else self.table)


def test_a_users_model_changes_mode_for_its_average_and_still_decodes_once(tiny, folder, reads):
    settings = [*tiny, *AVERAGED, "precision=fp32", "optim.lr=1e-5"]
    engine.train(settings, model=Memoising(3 * 24 * 24, 3, bias=False), callbacks=[reads])
    assert checkpoint_of(folder)["val"]["loss"] != checkpoint_of(folder)["val_ema"]["loss"]
    assert reads.totals() == [13, 0, 0]


def test_a_users_dataset_is_asked_again_at_each_evaluation(tiny, folder):
    def noise(seed):
        pixels = torch.randint(256, (12, 3, 24, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
        return [(image, number % 3) for number, image in enumerate(pixels)]

    def break_an_item(_run):
        val_set[0] = None

    val_set, settings = noise(1), [each for each in tiny if not each.startswith(("data=", "data.root"))]
    with pytest.raises(engine.UserError, match="item 0 of the dataset is not a pair"):
        engine.train(settings, train_set=noise(0), val_set=val_set, callbacks=[At(2, break_an_item)])


def test_sprint_evaluates_every_fifth_epoch_unless_a_resume_asks_otherwise(tiny, folder):
    settings = [*tiny, "recipe=sprint", "train.epochs=7", "train.batch_size=48"]
    train(*settings, "train.max_steps=5")
    train(*settings, "eval.every_epochs=2")
    assert [line["step"] for line in metrics_of(folder) if "val/top1" in line] == [5, 6, 7]

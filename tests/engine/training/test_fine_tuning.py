"""A lower rate for the backbone, and classes of unequal size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from halfstep.engine.job import open_loaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.meter import Confusion
from halfstep.engine.train_step.criterion import Criterion
from tests.support.runs import checkpoint_of, events_of, random_batch, tiny_run, train, write_class_folders
from tests.support.steps import make_train_step

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("unequal"), train=(40, 18, 2), val=(8, 2, 2))


@pytest.mark.parametrize("path", ["fused", "reference"])
def test_the_backbone_takes_its_share_of_the_classifiers_step(path):
    changes = []
    for factor in (1, 0.25):
        train_step = make_train_step(f"ops={path}", "precision=fp32", f"optim.backbone_lr_factor={factor}")
        before = {name: weight.detach().clone() for name, weight in train_step.model.named_parameters()}
        train_step.load_state_dict(train_step.state_dict())
        train_step.step([random_batch("cpu")], 1.0)
        changes.append({name: weight - before[name] for name, weight in train_step.model.named_parameters()})
    expected = {name: change * (1 if name.startswith("fc.") else 0.25) for name, change in changes[0].items()}
    torch.testing.assert_close(changes[1], expected)


def loaders_of(root, balance, **world):
    config = load_config([*tiny_run(root, "unused"), f"train.balance={balance}"])
    return open_loaders(config, DistributedContext(torch.device("cpu"), **world))


def test_sampling_draws_the_classes_equally_and_alike_for_any_ranks(unequal):
    def drawn(**world):
        return [each.samples for each in loaders_of(unequal, "sampling", **world).sampler.requests(range(200))]

    whole, labels = drawn(), loaders_of(unequal, "none").data.labels
    assert np.bincount(labels[np.ravel(whole)]) / 2400 == pytest.approx([1 / 3] * 3, abs=0.03)
    assert drawn(rank=1, size=2) == [batch[6:] for batch in whole]


@pytest.mark.parametrize("path", ["fused", "reference"])
@pytest.mark.parametrize("share", [None, 0.25])
def test_weights_scale_each_images_own_smoothed_loss(unequal, path, share):
    weights = loaders_of(unequal, "weights").class_weights
    assert weights.tolist() == pytest.approx([20 / 40, 20 / 18, 20 / 2])
    step, logits, labels = make_train_step(f"ops={path}"), torch.randn(4, 3), torch.tensor([0, 0, 2, 1])
    criterion = Criterion(step.ops, step.config.train, weights)
    loss, _ = criterion.for_training(logits, labels, share and torch.tensor(share), 0.1)
    own, other = (
        (weights[each] * F.cross_entropy(logits, each, label_smoothing=0.1, reduction="none")).mean()
        for each in (labels, labels.roll(1))
    )
    torch.testing.assert_close(loss, own if share is None else share * own + (1 - share) * other)


@pytest.mark.parametrize("classes", [3, 1000])
def test_balanced_accuracy_is_the_mean_over_the_classes_that_have_images(classes):
    confusion = Confusion(classes, "cpu")
    confusion.add(F.one_hot(torch.tensor([0, 0, 0, 1, 0]), classes).float(), torch.tensor([0, 0, 0, 0, 2]))
    assert confusion.balanced_top1(DistributedContext("cpu")) == pytest.approx((75 + 0) / 2)


def test_a_run_warns_of_unequal_classes_and_reports_balanced_accuracy_as_evaluation_does(unequal, tmp_path, capsys):
    result = train(*tiny_run(unequal, tmp_path / "run"))
    assert "the classes are unequal, from 2 training images (red) to 40 (blue)" in capsys.readouterr().out
    by_class = [events_of(tmp_path / "run").Scalars(f"val_class/{name}")[-1].value for name in ("blue", "green", "red")]
    assert result["top1"] != result["balanced_top1"] == pytest.approx(np.mean(by_class))
    overrides = ["mode=eval", f"model.weights='{tmp_path}/run/checkpoints/last.pt'", f"run.dir='{tmp_path}/eval'"]
    assert evaluate(load_config(overrides), overrides)["balanced_top1"] == pytest.approx(result["balanced_top1"])


def test_best_may_be_chosen_by_balanced_accuracy(unequal, tmp_path, monkeypatch, capsys):
    scores = iter([40, 60, 50])
    monkeypatch.setattr(Confusion, "balanced_top1", lambda *_: next(scores))
    settings = ["train.epochs=3", "train.balance=weights", "checkpoint.best_by=balanced_top1", "audit.at_start=true"]
    result = train(*tiny_run(unequal, tmp_path), *settings)
    assert (result["best_balanced_top1"], checkpoint_of(tmp_path, "best")["step"]) == (60, 10)
    assert "The best balanced top-1 is 60.00%" in (log := capsys.readouterr().out)
    assert "classes are unequal" not in log

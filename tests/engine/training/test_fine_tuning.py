"""The fine-tuning recipe, a lower rate for the backbone, and classes of unequal size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from halfstep import engine
from halfstep.engine import Callback
from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from halfstep.engine.job import open_loaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.meter import Confusion
from halfstep.engine.train_step.criterion import Criterion
from halfstep.engine.training.classifier import ridge_classifier
from halfstep.scripts.parity.arms import known_beforehand
from halfstep.scripts.parity.matching import mismatches
from halfstep.scripts.runs import Run
from tests.support.runs import checkpoint_of, events_of, random_batch, tiny_run, train, write_class_folders
from tests.support.steps import make_train_step
from tests.support.weights import named, random_state, saved

pytestmark = pytest.mark.usefixtures("small_resnet")


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("unequal"), train=(40, 18, 2), val=(8, 2, 2))


@pytest.fixture
def tuning(tiny, tmp_path):
    """The recipe as it comes, from weights that have no classifier for these classes."""
    settings = [each for each in tiny if not each.startswith(("train.epochs", "optim."))]
    return [*settings, "recipe=finetune", f"model.weights='{saved(random_state(classes=7), tmp_path / 'weights.pt')}'"]


@pytest.mark.parametrize("images", [12, 60])  # fewer than the features, and more
def test_the_classifier_is_ridge_regression_at_the_penalty_that_predicts_left_out_images_best(images):
    torch.manual_seed(0)
    labels = torch.arange(images) % 3
    features = (torch.randn(3, 20)[labels] + 2 * torch.randn(images, 20) + 5).double()
    targets = F.one_hot(labels).double() - 0.5

    def fitted(rows, penalty):
        x, y = features[rows] - features[rows].mean(0), targets[rows] - targets[rows].mean(0)
        weight = torch.linalg.solve(x.T @ x + penalty * torch.eye(20), x.T @ y)
        return (features - features[rows].mean(0)) @ weight + targets[rows].mean(0)

    def error(penalty):
        return sum(
            (fitted(torch.arange(images) != row, penalty) - targets)[row].square().sum() for row in range(images)
        )

    unit = torch.linalg.svdvals(features - features.mean(0)).square().mean()
    expected = fitted(slice(None), min((unit * 10 ** (power / 2) for power in range(-4, 5)), key=error))
    logits = F.linear(features, *ridge_classifier(features, labels, 3, 0.1))
    assert logits.norm() >= expected.norm()
    torch.testing.assert_close(logits / logits.norm(), expected / expected.norm())


def test_a_new_classifier_is_right_before_the_first_step_and_the_statistics_stay(tuning, folder, capsys):
    assert train(*tuning, "optim.lr=0", "train.max_steps=1")["top1"] == 100
    assert "fitted to the features of 48 images" in capsys.readouterr().out
    before, after = random_state(classes=7), checkpoint_of(folder)["model"]
    assert all(torch.equal(before[key], after[key]) for key in before if "running_" in key)


def test_a_classifier_that_has_the_classes_is_not_fitted_again(tuning, tmp_path, folder):
    train(*tuning, f"model.weights='{named(random_state(), tmp_path / 'named.pt')}'", "optim.lr=0", "train.max_steps=1")
    assert torch.equal(checkpoint_of(folder)["model"]["fc.weight"], random_state()["fc.weight"])


@pytest.mark.parametrize(
    ("override", "expected"),
    [("seed=0", (50, 17, 5)), ("recipe.min_steps=8", (3, 1, 0.3)), ("train.epochs=6", (6, 1, 0.6))],
)
def test_a_small_set_gets_more_epochs_unless_they_are_given(tuning, folder, override, expected):
    for steps in (1, 2):  # and the same on a resume
        train(*tuning, override, f"train.max_steps={steps}")
    config = checkpoint_of(folder)["config"]
    found = config["train"]["epochs"], config["eval"]["every_epochs"], config["optim"]["warmup_epochs"]
    assert found == pytest.approx(expected)


def test_the_rate_follows_the_size_of_the_weights_and_a_given_one_is_not_forgotten(tuning, tmp_path):
    def rate(name, *overrides):
        train(*tuning, *overrides, "train.max_steps=1", f"run.dir='{tmp_path / name}'")
        return checkpoint_of(tmp_path / name)["config"]["optim"]["lr"]

    small = {key: value / 10 if value.ndim == 4 else value for key, value in random_state(classes=7).items()}
    assert rate("small", f"model.weights='{saved(small, tmp_path / 'small.pt')}'") == pytest.approx(
        rate("usual") / 10, 0.3
    )
    assert rate("given", "optim.lr=0.01") == 0.01
    with pytest.raises(UserError, match=r"optim\.lr was 0\.01"):
        rate("given")


def test_short_epochs_are_saved_only_when_they_are_evaluated(tuning):
    class Saves(Callback):
        def on_save(self, run, path):
            steps.append(run.step)

    steps = []
    engine.train([*tuning, "recipe.min_steps=24"], callbacks=[Saves()])
    assert steps == [8, 16, 24]


def test_a_runs_config_gives_the_same_run_though_its_epochs_are_the_recipes(tuning, folder):
    train(*tuning, "train.epochs=3", "train.max_steps=1")
    assert train(str(folder / "config.yaml"), f"run.dir='{folder}'", "train.max_steps=2")["steps"] == 2
    assert checkpoint_of(folder)["config"]["train"]["epochs"] == 3


def test_a_study_tells_a_given_length_from_the_one_that_the_recipe_would_choose(tuning, folder):
    train(*tuning, "train.epochs=1")
    run = Run(folder)
    assert not mismatches(run.settings, known_beforehand([*tuning, "train.epochs=1"], run))
    assert any("train.epochs" in each for each in mismatches(run.settings, known_beforehand(tuning, run)))


def test_drop_path_still_drops_with_frozen_statistics():
    step = make_train_step("recipe=finetune", "model.weights=x", "model.drop_path=0.5", "precision=fp32")
    images = step.normalize(random_batch("cpu").pixels)
    with step.model.dropping_paths(torch.tensor([[0.0, 1, 1, 1]]).expand(3, 4)):
        dropped = step.model(images)
    assert (dropped != step.model(images)).any(1).tolist() == [True, False, False, False]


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

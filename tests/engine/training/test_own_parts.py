"""The user's own model trains as it would in their loop, and a reused folder answers only for the same experiment."""

import copy
import signal
import sys
import threading
import time
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from halfstep import engine
from tests.support.runs import At, checkpoint_of

Outputs = namedtuple("Outputs", "logits aux_logits")


@pytest.fixture
def fit(folder):
    def fit(model, *overrides, fold=0, **parts):
        settings = "device=cpu precision=fp32 ops=reference data.workers=0 train.batch_size=8 train.epochs=2"
        settings += f" optim.lr=0.1 optim.schedule=cosine run.dir={folder}"
        parts = {"train_set": noise(fold), "val_set": noise(100)} | parts
        return engine.train([*settings.split(), *overrides], model=model, **parts)

    return fit


def noise(seed, size=4):
    images = torch.randn(24, 3, size, size, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(images, torch.arange(24) % 3)


class Adapted(nn.Linear):
    """A frozen layer with a low-rank adapter, which evaluation mode merges into it if it `merges`."""

    def __init__(self, merges):
        torch.manual_seed(0)
        super().__init__(48, 3)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 48) / 7), nn.Parameter(torch.zeros(3, 2))
        self.merges, self.is_merged = merges, False

    def train(self, mode=True):
        if self.merges and self.is_merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, images):
        inputs = images.flatten(1)
        return super().forward(inputs) + (0 if self.is_merged else inputs @ self.down.T @ self.up.T)


def test_an_adapter_that_merges_learns_and_scores_like_one_that_does_not(fit, folder):
    plain, merging = (nn.Sequential(Adapted(merges)) for merges in (False, True))
    settings = ["ema.decay=0.5", "checkpoint.every_steps=2"]
    fit(plain, *settings, f"run.dir={folder}2")
    fit(merging, *settings, callbacks=[At(3, lambda run: run.model.eval())])
    assert plain[0].up.abs().max() > 0.01
    torch.testing.assert_close(merging.state_dict(), plain.state_dict())
    ours, theirs = checkpoint_of(folder), checkpoint_of(folder.with_name("run2"))
    for score in ("val", "val_ema"):
        assert ours[score]["loss"] == pytest.approx(theirs[score]["loss"], rel=1e-5)

    fit(again := nn.Sequential(Adapted(merges=True)).eval(), *settings)  # it has finished
    images = noise(5).tensors[0]
    torch.testing.assert_close(again.eval()(images), plain(images))


def test_layers_that_the_models_own_train_freezes_are_frozen_from_the_first_step(fit):
    class Net(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    fit(model := Net(nn.BatchNorm2d(3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 3)))
    assert [model[place].num_batches_tracked.item() for place in (0, 1)] == [0, 6]


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.main, self.aux, self.pack = nn.Linear(48, 3), nn.Linear(48, 3), pack

    def forward(self, images):
        return self.pack(self.main(images.flatten(1)), self.aux(images.flatten(1)))


@pytest.mark.parametrize(
    ("pack", "weight"),
    [
        (Outputs, 0.3),
        (lambda main, aux: SimpleNamespace(auxiliary=aux, logits=main), 0.3),
        (lambda main, aux: (main, None, [aux], aux[:, :2]), 0.3),
        (lambda main, aux: {"aux": aux, "logits": main}, 0.3),
        (lambda main, aux: {"logits": main, "features": aux}, 0),
    ],
)
def test_auxiliary_logits_add_to_the_loss_and_not_to_the_score(fit, pack, weight):
    stock = copy.deepcopy(model := TwoHeads(pack))
    one_step = ["train.batch_size=24", "train.epochs=1", "optim.weight_decay=0", "optim.warmup_epochs=0"]
    result = fit(model, *one_step)
    images, labels = noise(0).tensors
    main, aux = (functional.cross_entropy(head(images.flatten(1)), labels) for head in (stock.main, stock.aux))
    (main + weight * aux).backward()
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    images, labels = noise(100).tensors
    assert result["loss"] == pytest.approx(functional.cross_entropy(model.main(images.flatten(1)), labels).item())


@pytest.mark.sweep
def test_googlenet_trains_its_auxiliary_heads(fit):
    model = torchvision.models.googlenet(num_classes=3, init_weights=True)
    sets = {"train_set": noise(0, size=64), "val_set": noise(1, size=64)}
    fit(model, "ops=fused", "optim.lr=0.001", "train.max_steps=1", **sets)
    before = model.aux1.fc2.bias.detach().clone()
    fit(model, "ops=fused", "optim.lr=0.001", "train.max_steps=2", **sets)
    assert (model.aux1.fc2.bias - before).abs().max() > 1e-5


def test_an_output_without_logits_is_named(fit):
    with pytest.raises(engine.UserError, match="The dict that it gives has none"):
        fit(TwoHeads(lambda main, aux: {"scores": main}))


class Net(nn.Module):
    def __init__(self, act=torch.relu, dropout=0.1, gain=1.0, frozen=False):
        super().__init__()
        self.body, self.drop, self.head, self.act = nn.Linear(48, 32), nn.Dropout(dropout), nn.Linear(32, 3), act
        self.body.requires_grad_(not frozen).weight.data *= gain

    def forward(self, images):
        return self.head(self.drop(self.act(self.body(images.flatten(1)))))


@pytest.mark.parametrize("stop", ["train.max_steps=null", "run.time_limit_minutes=1e-9"])
@pytest.mark.sample("null")
def test_another_model_is_refused_and_left_as_it_was(fit, folder, stop):
    fit(trained := Net(), stop)
    before = (folder / "checkpoints" / "last.pt").read_bytes()
    others = {
        "computes other logits": Net(act=functional.gelu),
        r"'drop' was Dropout\(p=0.1.* is now Dropout\(p=0.5": Net(dropout=0.5),
        "starts from other weights, as in body.weight": Net(gain=3),
        "body.bias was trained": Net(frozen=True),
    }
    for difference, model in others.items():
        own = copy.deepcopy(model.state_dict())
        with pytest.raises(engine.UserError, match=f"is of another model: .*{difference}"):
            fit(model)
        torch.testing.assert_close(model.state_dict(), own, rtol=0, atol=0)
    assert (folder / "checkpoints" / "last.pt").read_bytes() == before
    assert fit(trained) == fit(Net())


def test_a_new_draw_with_an_outlier_is_the_same_model(fit):
    def drawn():
        model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1000), nn.Linear(1000, 3))
        nn.init.trunc_normal_(model[1].weight, std=0.02)
        return model

    result = fit(drawn(), "train.max_steps=1")
    (again := drawn())[1].weight.data[0, 0] = -2  # where trunc_normal_ puts a draw from the very end of its range
    assert fit(again, "train.max_steps=1") == result


def test_another_fold_is_refused(fit, folder):
    def without(image):
        whole = noise(0)
        return ConcatDataset([Subset(whole, range(image)), Subset(whole, range(image + 1, 24))])

    result = fit(Net(), train_set=without(3))
    for other in (without(6), Subset(noise(1), range(23))):
        with pytest.raises(engine.UserError, match=r"training images.* changed"):
            fit(Net(), train_set=other)
    assert fit(Net(), train_set=without(3)) == result


def test_one_other_label_is_refused_and_another_processors_rounding_is_not(fit):
    result, (images, labels) = fit(Net()), noise(0).tensors
    assert fit(Net(), train_set=TensorDataset(images.nextafter(images + 1), labels)) == result
    labels[7] = 0
    with pytest.raises(engine.UserError, match="item 7 of train_set has changed"):
        fit(Net(), train_set=TensorDataset(images, labels))


def test_another_validation_set_gets_its_own_score(fit):
    fit(model := Net())
    images, labels = noise(7).tensors
    loss = fit(Net(), val_set=noise(7))["loss"]
    assert loss == pytest.approx(functional.cross_entropy(model.eval()(images), labels).item())


class Hooked(Dataset):
    def __init__(self, hook):
        self.items, self.hook = noise(0), hook

    def __len__(self):
        return len(self.items)

    def __getitem__(self, sample):
        image, label = self.items[sample]
        return self.hook(image), label


def test_a_dataset_with_a_generator_of_its_own_resumes_only_with_the_same_validation_set(fit):
    jittered = Hooked(lambda image: image + np.random.default_rng().normal())
    fit(Net(), "train.max_steps=1", train_set=jittered)
    with pytest.raises(engine.UserError, match="may be another fold"):
        fit(Net(), train_set=jittered, val_set=noise(7))
    assert fit(Net(), train_set=jittered)["steps"] == 6


def test_sys_exit_in_a_callback_loses_no_step(fit, folder):
    with pytest.raises(SystemExit, match="7"):
        fit(Net(), "log.every_steps=1", callbacks=[At(2, lambda _: sys.exit(7))])
    assert checkpoint_of(folder)["step"] == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_in_a_dataset_loses_no_step(fit, folder, workers):
    broken = folder.with_name("broken")
    dataset = Hooked(lambda image: {}["key"] if broken.exists() else image)
    settings = ["log.every_steps=1", f"data.workers={workers}"]
    with pytest.raises(engine.UserError, match=r"raises KeyError\('key'\), at .*test_own_parts.py:\d+") as stop:
        fit(Net(), *settings, train_set=dataset, callbacks=[At(1, lambda _: broken.touch())])
    assert f"saved at step {checkpoint_of(folder)['step']}." in str(stop.value)


def test_sigterm_saves_a_run_whose_dataset_hangs_in_its_own_thread(fit, folder):
    armed = []

    def hang(image):
        if armed:
            threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]).start()
            time.sleep(1000)
        return image

    with pytest.raises(engine.Interrupted):
        fit(Net(), "log.every_steps=1", train_set=Hooked(hang), callbacks=[At(2, armed.append)])
    assert checkpoint_of(folder)["step"] == 2

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

from halfstep import ops
from halfstep.data.augment.crops import MEAN, STD
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.fields import options_of
from halfstep.engine.config.schedule import Schedule, image_size
from halfstep.engine.evaluation import evaluate
from halfstep.engine.train_step.mixing import draw_mix, soft_labels
from halfstep.models.initialisation import INITIALISATIONS
from halfstep.models.resnet import ARCHITECTURES, Architecture
from tests.support.apex import apex_from
from tests.support.runs import checkpoint_of, metrics_of, random_batch, train
from tests.support.steps import make_train_step
from tests.support.weights import random_state, saved

IMAGENET = ["data=imagenet", "data.root=/imagenet"]


@pytest.mark.parametrize(("model", "decay"), [("resnet50", 1 / 32768), ("resnext101_32x4d", 1 / 16384)])
def test_nvidias_weight_decay_depends_on_the_model_and_excludes_the_norms(model, decay):
    optim = load_config([*IMAGENET, "recipe=nvidia", f"model={model}"]).optim
    assert (optim.weight_decay, optim.norm_weight_decay, optim.momentum, optim.lr) == (decay, 0, 0.875, 0.256)


def test_no_decay_on_norms_reaches_every_norm_and_nothing_else(small_resnet):
    train_step = make_train_step("recipe=nvidia")
    spared = {
        p for group in train_step.updater.optimizer.param_groups if not group["weight_decay"] for p in group["params"]
    }
    for name, parameter in train_step.model.named_parameters():
        assert (parameter in spared) == ("bn" in name or "downsample.1" in name)


@pytest.mark.parametrize(("override", "sizes"), [("seed=0", (176, 232, 224)), ("data.image_size=88", (88, 116, 112))])
def test_v2_trains_smaller_than_it_evaluates(override, sizes):
    data = load_config([*IMAGENET, "recipe=v2", override]).data
    assert (data.image_size, data.eval_resize, data.eval_size) == sizes


def test_the_resolution_rises_late_and_stretches_with_the_run():
    sizes = [image_size(load_config([*IMAGENET, "recipe=fast"]).data, epoch) for epoch in (0, 23, 24, 25, 26, 27, 31)]
    assert sizes == [160, 160, 168, 176, 184, 192, 192]
    longer = load_config([*IMAGENET, "recipe=fast", "train.epochs=64"]).data
    assert [image_size(longer, epoch) for epoch in (47, 48, 54)] == [160, 168, 192]


def test_sprint_rises_through_five_sizes_and_does_the_published_work():
    data = load_config([*IMAGENET, "recipe=sprint"]).data
    sizes = [image_size(data, epoch) for epoch in range(29)]
    assert sorted(set(sizes)) == [88, 112, 136, 152, 176]
    assert sizes == sorted(sizes)
    assert sum((size / 224) ** 2 for size in sizes) == pytest.approx(9.5, rel=0.02)
    short = load_config([*IMAGENET, "recipe=sprint", "train.epochs=3", "data.image_size=70"]).data
    assert [image_size(short, epoch) for epoch in range(3)] == [35, 43, 70]


def test_every_initialisation_can_be_chosen_and_sprint_starts_each_class_as_unlikely(small_resnet):
    assert [load_config([f"model.init={name}"]).model.init for name in INITIALISATIONS] == [*INITIALISATIONS]
    assert make_train_step("recipe=sprint").model.fc.bias.tolist() == pytest.approx([-np.log(10)] * 10)


def test_sprints_average_has_a_half_life_of_100_steps():
    config = load_config([*IMAGENET, "recipe=sprint"])
    schedule = Schedule.of(config.train, config.optim, config.ema, steps_per_epoch=10)
    assert np.prod([1 - schedule.ema_rate(step) for step in range(100, 200)]) == pytest.approx(0.5)


@pytest.mark.parametrize("path", ["fused", "reference", "apex"])
@pytest.mark.parametrize(("overrides", "decay"), [("optim.lr=0.3", 5e-4), ("train.batch_size=512", 1.25e-4)])
def test_decoupled_decay_follows_the_schedule_and_the_batch_but_not_the_rate(small_resnet, path, overrides, decay):
    with apex_from():
        train_step = make_train_step("recipe=sprint", "precision=fp32", f"ops.optimizer={path}", overrides)
    before = [parameter.detach().clone() for parameter in train_step.model.parameters()]
    for _ in range(2):  # decay that got into the momentum would show in the second step
        for parameter in train_step.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        train_step.updater.set_lr(train_step.config.optim.lr / 2)
        train_step.updater.step()
    expected = [weight * (1 - decay / 2) ** 2 for weight in before]
    torch.testing.assert_close(list(train_step.model.parameters()), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("recipe", ["mlperf", "a2"])
def test_no_decay_on_biases_keeps_the_order_in_which_checkpoints_number_the_parameters(small_resnet, recipe):
    def listed(train_step):
        names = {parameter: name for name, parameter in train_step.model.named_parameters()}
        groups = train_step.updater.optimizer.param_groups
        return {names[parameter]: group["weight_decay"] for group in groups for parameter in group["params"]}

    decays = listed(make_train_step(f"recipe={recipe}"))
    assert list(decays) == list(listed(make_train_step()))
    assert all(bool(decay) == bool(re.search(r"(conv\d|sample.0|fc).weight", name)) for name, decay in decays.items())


@pytest.mark.parametrize("recipe", ["mlperf", "sprint", "a1", "finetune"])
def test_the_fused_and_the_stock_path_take_the_same_steps(small_resnet, recipe):
    settings = [f"recipe={recipe}", "precision=fp32", "ops.norm=reference"]  # Adam amplifies a gradient's last bits
    train_steps = [make_train_step(f"ops={path}", *settings) for path in ("fused", "reference")]
    start = copy.deepcopy(train_steps[0].model.state_dict())
    for train_step in train_steps:
        for step in range(3):
            train_step.step([random_batch("cpu", 8, seed=step)], 0.01, step)
    fused, stock = (
        torch.cat([(weight - start[name]).flatten() for name, weight in each.model.named_parameters()])
        for each in train_steps
    )
    assert (fused - stock).norm() < 1e-3 * stock.norm()


def test_a_bicubic_bce_run_scores_as_its_checkpoint_does(tiny, tmp_path, small_resnet):
    result = train(*tiny, "recipe=a3", "train.max_steps=2")

    def loss_of(*settings):
        overrides = ["mode=eval", f"model.weights='{tmp_path}/run'", f"run.dir='{tmp_path}/{len(settings)}'", *settings]
        return evaluate(load_config(overrides), overrides)["loss"]

    assert loss_of() == pytest.approx(result["loss"], rel=1e-6)
    assert loss_of("data.interpolation=bilinear") != pytest.approx(result["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "lr", "warmup"),
    [
        ("train.batch_size=128", 0.05, 0),
        ("train.batch_size=2048", 0.8, 5),
        ("train.batch_size=2048 train.epochs=18", 0.8, 1),
        ("train.batch_size=2048 optim.lr=0.1", 0.1, 0),
        ("train.batch_size=2048 optim.warmup_epochs=0", 0.8, 0),
        ("recipe=nvidia train.batch_size=2048", 2.048, 8),
        ("recipe=mlperf train.batch_size=800", 5.5, 2),
        ("recipe=finetune train.batch_size=128 recipe.lr=1e-3", 2e-3, 0.3),
    ],
)
def test_another_batch_size_rescales_the_rate_and_may_add_warm_up(overrides, lr, warmup):
    optim = load_config([*IMAGENET, *overrides.split()]).optim
    assert (optim.lr, optim.warmup_epochs) == pytest.approx((lr, warmup))


def test_a_run_says_what_it_rescaled(tiny, small_resnet, capsys):
    train(*tiny, "recipe.batch_size=6", "train.max_steps=1")
    assert "0.2 with sgd" in (log := capsys.readouterr().out)
    assert "rescaled from recipe=classic's 0.1 at batch 6, warm-up for 0.111 epochs because of the larger batch" in log


def test_one_epoch_of_one_step_is_singular(tiny, small_resnet, capsys):
    train(*tiny, "train.epochs=1", "train.batch_size=48", "--dry-run")
    assert " 1 step an epoch" in (log := capsys.readouterr().out)
    assert " over 1 epoch," in log


def test_the_ema_rate_is_torchvisions():
    config = load_config([*IMAGENET, "recipe=v2"])
    schedule = Schedule.of(config.train, config.optim, config.ema, steps_per_epoch=64)
    assert [schedule.ema_rate(step) for step in (0, 1, 320, 351)] == [1, 0, 1, 0]
    assert schedule.ema_rate(352) == pytest.approx((1 - 0.99998) * 1024 * 32 / 600)


@pytest.mark.parametrize("ops_choice", ["fused", "reference"])
def test_the_ema_matches_torch_and_skips_an_overflow(device, small_resnet, ops_choice):
    train_step = make_train_step("ops=reference", f"ops.optimizer={ops_choice}", "ema.decay=0.5", device=device)
    expected = AveragedModel(train_step.model, multi_avg_fn=get_ema_multi_avg_fn(0.75), use_buffers=True)
    for step, rate in enumerate([1, 0, 0.25, 0.25, 0.25]):
        with train_step.model.fc.register_forward_hook(
            lambda *args, overflows=step == 3: args[2] + torch.inf if overflows else None
        ):
            train_step.step([random_batch(device, seed=step)], 0.05, step, rate)
        if rate and step != 3:
            expected.update_parameters(train_step.model)
    state = train_step.state_dict()
    for name, value in expected.module.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(state["ema"][name], value.cpu())
            assert not torch.equal(state["ema"][name], state["model"][name])


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
@pytest.mark.parametrize("size", [32, 17])
def test_mixed_images_and_labels_are_torchvisions(device, kind, size):
    pixels = torch.randint(256, (5, size, size, 3), dtype=torch.uint8)
    labels, mean, std = torch.tensor([3, 1, 1, 0, 7]), 255 * torch.tensor(MEAN), 255 * torch.tensor(STD)
    images, transform = ((pixels - mean) / std).permute(0, 3, 1, 2), kind(num_classes=8)
    for seed in range(3):
        torch.manual_seed(seed)
        drawn = transform.make_params([images])
        torch.manual_seed(seed)
        expected = transform(images, labels)
        share = drawn.get("lam", drawn.get("lam_adjusted"))
        mix = torch.tensor([drawn.get("lam", 1.0), *drawn.get("box", [0] * 4)])
        *operands, mix = (each.to(device) for each in (pixels, mean, std, mix))
        ours = ops.normalize_images(*operands, dtype=torch.float32, mix=mix)[:, :3].cpu()
        torch.testing.assert_close((ours, soft_labels(labels, torch.tensor(share), 8)), expected)


@pytest.mark.parametrize(("kind", "alphas"), [(v2.MixUp, (0.2, 0)), (v2.CutMix, (0, 1.0))])
def test_mixing_parameters_are_distributed_as_in_torchvision(kind, alphas):
    from scipy.stats import ks_2samp

    torch.manual_seed(0)
    rng, transform = np.random.default_rng(0), kind(alpha=max(alphas))
    ours = np.array([draw_mix(*alphas, 32, rng) for _ in range(2000)], np.float32)
    draws = (transform.make_params([torch.empty(2, 3, 32, 32)]) for _ in range(2000))
    theirs = np.array([[d.get("lam", d.get("lam_adjusted")), d.get("lam", 1), *d.get("box", [0] * 4)] for d in draws])
    assert (
        min(ks_2samp(a.round(3), b.round(3)).pvalue for a, b in zip(ours.T, theirs.astype(np.float32).T, strict=True))
        > 1e-3
    )
    assert 0.45 < np.mean([draw_mix(0.2, 1.0, 32, rng)[4] > 0 for _ in range(2000)]) < 0.55


@pytest.mark.parametrize("loss", ["fused", "reference", "apex"])
def test_every_loss_gives_the_soft_label_loss(small_resnet, loss):
    logits, labels, share = torch.randn(6, 10), torch.arange(6), torch.tensor(0.3)
    with apex_from():
        ours, hits = make_train_step(f"ops.loss={loss}").criterion.mixed(logits, labels, share, 0.1)
    target = 0.3 * F.one_hot(labels, 10) + 0.7 * F.one_hot(labels.roll(1), 10)
    torch.testing.assert_close(ours, F.cross_entropy(logits, target, label_smoothing=0.1))
    assert hits[0] == (logits.argmax(1) == labels.roll(1)).sum()


@pytest.mark.parametrize("path", ["fused", "reference"])
def test_adamw_skips_an_overflow_without_a_host_read(small_resnet, path):
    class NoHostReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    train_step = make_train_step("recipe=finetune", f"ops.optimizer={path}", "ema.decay=0.9", "optim.max_grad_norm=1")
    train_step.step([random_batch("cpu")], 1e-3, 0, 1.0)
    before = train_step.state_dict()
    with NoHostReads(), train_step.model.conv1.register_forward_hook(lambda *args: args[2] + torch.inf):
        train_step.step([random_batch("cpu")], 1e-3, 1, 0.5)
    after = train_step.state_dict()
    torch.testing.assert_close(
        *((each["model"], each["ema"], each["optimizer"]["state"]) for each in (before, after)), rtol=0, atol=0
    )
    assert after["scaler"]["skipped_steps"] == 1


@pytest.mark.parametrize("recipe", options_of("recipe"))
@pytest.mark.parametrize("model", ["resnet50", "resnext101_32x4d"])
@pytest.mark.sample("resnet50-(?!a2|a3|paddle)|v2")
def test_every_recipe_trains_both_kinds_of_model(tiny, tmp_path, monkeypatch, recipe, model):
    groups = ARCHITECTURES[model].groups  # the models' own blocks, but fewer and narrower
    monkeypatch.setitem(
        ARCHITECTURES, model, Architecture((1, 1, 1, 1), True, groups, max(1, 8 // groups), stem_width=8)
    )
    settings = [each for each in tiny if not each.startswith("optim.")]
    if recipe == "finetune":
        settings.append(f"model.weights='{saved(random_state(model), tmp_path / 'weights.pt')}'")
        settings.append("model.fit_classifier=false")  # so that it starts from chance, as the others do
    result = train(*settings, f"recipe={recipe}", f"model={model}", "train.max_steps=3", "audit.at_start=true")
    assert (result["steps"], result["skipped_steps"], result["audit"]) == (3, 0, "passed")
    assert (result["ema_top1"] is not None) == (recipe in ("v2", "sprint"))
    assert 0.5 < metrics_of(tmp_path / "run")[1]["train/loss"] < (3 if recipe == "sprint" else 2)  # summed over classes


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tiny, tmp_path, small_resnet):
    train(*tiny, "train.max_steps=2", f"run.dir='{tmp_path / 'first'}'")
    weights = f"model.weights='{tmp_path / 'first/checkpoints/last.pt'}'"
    train(*tiny, weights, "model.freeze_backbone=true", "audit.at_start=true")
    before, after = (checkpoint_of(tmp_path / name)["model"] for name in ("first", "run"))
    changed = [name for name in before if before[name].ndim and not torch.equal(before[name], after[name])]
    assert changed == ["fc.weight", "fc.bias"]

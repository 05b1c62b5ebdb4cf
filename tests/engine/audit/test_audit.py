import gc
import re

import pytest
import torch

from halfstep import ops
from halfstep.data.batches import Batch
from halfstep.engine.audit import AuditFailure, audit
from halfstep.engine.config.cli import load_config
from halfstep.engine.train_step.registry import LOSSES, OPS
from halfstep.models.resnet import ARCHITECTURES, Architecture
from halfstep.ops import batch_norm
from halfstep.ops.conv import conv_norm
from halfstep.ops.runtime import backend, launch
from halfstep.ops.runtime.compare import Results, compare
from tests.support.runs import checkpoint_of, events_of, random_crops, train

pytestmark = pytest.mark.usefixtures("small_resnet")

_OF_A_NORM = {"output", "evaluation output", "running mean", "running variance", "input gradient"}
QUANTITIES = {
    "loss": {"value", "gradient"},
    "accuracy": {"top-1 and top-5 counts"},
    "optimizer": {"weight", "momentum"},
    "input": {"output"},
    "norm": {*_OF_A_NORM, "weight gradient", "bias gradient", "residual gradient", "pooled output", "pooled gradient"},
    "conv": {*_OF_A_NORM, "norm weight gradient", "norm bias gradient"},
}


def run_audit(*overrides, device="cpu", seed=0, classes=1000, images=16):
    settings = ["data=synthetic", "model=resnet18", "model.zero_init_residual=true", "train.label_smoothing=0.1"]
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (images, 24, 24, 3), dtype=torch.uint8, generator=generator)
    batch = Batch(pixels.to(device), torch.randint(classes, (images,), generator=generator).to(device))
    return audit(load_config([*settings, f"seed={seed}", *overrides]), classes, torch.device(device), batch)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sample(r"portable-[0-4]$|interpreter-4$")
def test_the_unbroken_ops_pass(device, seed):
    precision = ("fp16", "fp16", "bf16", "fp32")[seed % 4]
    variant = ([], ["optim.nesterov=true", "optim.max_grad_norm=0.5"], ["train.label_smoothing=0"])[seed % 3]
    variant += ["ops.conv=fused", *["recipe=v2"] * (seed % 7 == 1)]
    report = run_audit(f"precision={precision}", *variant, device=device, seed=seed, classes=(1000, 5)[seed % 5 == 4])
    assert report.unproven == []
    assert set(report.worst()) == set(OPS)
    assert report.fallbacks == {}
    checked = {op: {each.quantity for each in report.findings if each.op == op} for op in OPS}
    assert {op: expected - checked[op] for op, expected in QUANTITIES.items() if expected - checked[op]} == {}
    # Rounded results must show an error, or the op would have been compared with itself.
    assert all(worst.error > 0 for op, worst in report.worst().items() if op != "accuracy")


RULES = {
    "lars": "optim.name=lars optim.max_grad_norm=0.5",
    "lamb": "optim.name=lamb train.loss=bce train.bce_threshold=0.2 augment.mixup=0.2 optim.weight_decay=0.02",
    "adamw": "optim.name=adamw ema.decay=0.9",
    "sgdw": "optim.decoupled_decay=true train.loss=bce train.bce_sum_classes=true",
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sample("portable-0")
def test_the_other_optimizers_and_bce_pass(device, rule, seed):
    settings = ["ops.norm=reference", "optim.norm_weight_decay=0", *RULES[rule].split()]
    report = run_audit(*settings, device=device, seed=seed, classes=(1000, 5)[seed == 1])
    assert report.unproven == []
    checked = {each.quantity for each in report.findings if each.op == "optimizer" and each.error > 0}
    assert checked >= {"weight", "momentum", *["variance"] * (rule in ("lamb", "adamw"))}


@pytest.mark.parametrize(
    ("rule", "column"), [("lars", "trust"), ("lars", "momentum"), ("lamb", "log_beta2"), ("lamb", "decoupled_decay")]
)
def test_an_optimizer_setting_that_is_1_percent_off_is_caught(monkeypatch, rule, column):
    kind = {"lars": ops.FusedLARS, "lamb": ops.FusedLAMB}[rule]
    real = kind._settings

    def settings(self, group):
        right = real(self, group)
        return right._replace(**{column: 1.01 * getattr(right, column)})

    monkeypatch.setattr(kind, "_settings", settings)
    with pytest.raises(AuditFailure, match=r"^the fused optimizer failed"):
        run_audit("ops.norm=reference", "optim.norm_weight_decay=0", *RULES[rule].split())


def test_a_bce_that_ignores_its_threshold_is_caught(monkeypatch):
    real = ops.binary_cross_entropy
    monkeypatch.setitem(LOSSES["bce"].forms, "fused", lambda *args, threshold, **options: real(*args, **options))
    with pytest.raises(AuditFailure, match=r"^the fused loss failed"):
        run_audit("ops.norm=reference", *RULES["lamb"].split())


def test_an_audit_leaves_no_weights_in_memory():
    def parameters_alive():
        gc.collect()
        return sum(type(each) is torch.nn.Parameter for each in gc.get_objects())

    before = parameters_alive()
    run_audit("recipe=v2")
    assert parameters_alive() == before


def plant_in_loss(monkeypatch, change):
    real = ops.cross_entropy_with_hits
    monkeypatch.setattr(OPS["loss"], "with_hits", lambda *args, **options: change(real, *args, **options))


def gradient_rounded_before_scaling(monkeypatch):
    def change(real, logits, labels, **options):
        unscaled = logits.detach().requires_grad_()
        with torch.enable_grad():
            loss, hits = real(unscaled, labels, **options)
        (rounded,) = torch.autograd.grad(loss, unscaled)
        return loss.detach() + (rounded.float() * (logits - logits.detach()).float()).sum(), hits

    plant_in_loss(monkeypatch, change)


def gradient_too_large(monkeypatch):
    def change(real, *args, **options):
        loss, hits = real(*args, **options)
        return loss + 0.005 * (loss - loss.detach()), hits

    plant_in_loss(monkeypatch, change)


def smoothing_over_the_other_classes(monkeypatch):
    def change(real, logits, labels, label_smoothing):
        classes = logits.shape[1]  # this much over all C classes gives each of the others label_smoothing / (C - 1)
        return real(logits, labels, label_smoothing=label_smoothing * classes / (classes - 1))

    plant_in_loss(monkeypatch, change)


def top5_off_by_one(monkeypatch):
    def change(real, logits, labels, **options):
        return real(logits, labels, **options)[0], ops.count_hits(logits, labels, topk=(1, 6))

    plant_in_loss(monkeypatch, change)


def plant_in_optimizer(monkeypatch, groups, decay_afterwards):
    class Broken(ops.FusedSGD):
        def step(self, **options):
            chosen = self.param_groups[groups]
            decays = [group["weight_decay"] for group in chosen]
            for group, decay in zip(chosen, decays, strict=True):
                group["weight_decay"] = 0
                for parameter in group["params"] if decay_afterwards else ():
                    parameter.data.mul_(1 - group["lr"] * decay)
            unhooked_step(self, **options)
            for group, decay in zip(chosen, decays, strict=True):
                group["weight_decay"] = decay

    unhooked_step = ops.FusedSGD.step
    if getattr(unhooked_step, "hooked", False):  # torch wraps it, to run the hooks, when the first one is built
        unhooked_step = unhooked_step.__wrapped__
    monkeypatch.setitem(OPS["optimizer"].forms, "fused", Broken)


def decay_lost_for_one_group(monkeypatch):
    plant_in_optimizer(monkeypatch, slice(1, 2), decay_afterwards=False)


def decay_after_momentum(monkeypatch):
    plant_in_optimizer(monkeypatch, slice(None), decay_afterwards=True)


def plant_in_norm(monkeypatch, change):
    real = ops.FusedBatchNormAct.compute
    monkeypatch.setattr(ops.FusedBatchNormAct, "compute", lambda *args: change(real, *args))


def biased_running_variance(monkeypatch):
    def change(real, layer, x, *rest):
        outputs = real(layer, x, *rest)
        if layer.training:
            layer.running_var.data -= layer.momentum * x.detach().float().var((0, 2, 3)) / x[:, 0].numel()
        return outputs

    plant_in_norm(monkeypatch, change)


def shortcut_gradient_lost(monkeypatch):
    def change(real, *args):
        first, second = real(*args)
        return first, second.detach() + 0 * second

    plant_in_norm(monkeypatch, change)


def pool_gradient_sent_to_the_wrong_pixel(monkeypatch):
    real = ops.FusedMaxPool.compute

    def compute(layer, x):
        return real(layer, x.detach() + (x - x.detach()).roll(1, 3))

    monkeypatch.setattr(ops.FusedMaxPool, "compute", compute)


FAULTS = [
    (pool_gradient_sent_to_the_wrong_pixel, "norm"),
    (biased_running_variance, "norm"),
    (shortcut_gradient_lost, "norm"),
    (gradient_rounded_before_scaling, "loss"),
    (gradient_too_large, "loss"),
    (smoothing_over_the_other_classes, "loss"),
    (top5_off_by_one, "accuracy"),
    (decay_lost_for_one_group, "optimizer"),
    (decay_after_momentum, "optimizer"),
]


@pytest.mark.parametrize(("plant", "op"), FAULTS)
@pytest.mark.sample("portable")
def test_an_injected_bug_is_caught_and_its_op_is_named(device, monkeypatch, plant, op):
    plant(monkeypatch)
    with pytest.raises(AuditFailure) as failure:
        run_audit(device=device)
    assert re.findall(r"the fused (\w+) failed", str(failure.value)) == [op]
    assert re.search(rf"of shape \(.*\), is off by \d.*\n.* add ops.{op}=reference", str(failure.value))


@pytest.mark.parametrize(("plant", "op"), FAULTS)
@pytest.mark.sample("biased|too_large|top5|one_group")
def test_the_override_that_the_error_suggests_works(monkeypatch, plant, op):
    plant(monkeypatch)
    assert set(run_audit(f"ops.{op}=reference").worst()) == set(OPS) - {op, "conv"}


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.sample("portable-fp16")
def test_unbroken_bottlenecks_pass(device, small_resnext, precision):
    report = run_audit("ops=reference", "ops.conv=fused", f"precision={precision}", device=device)
    assert report.unproven == []
    layers = {finding.where.rpartition(".")[2] for finding in report.findings}
    in_kernels = precision != "fp32" and backend.uses_kernels("conv", device)
    assert layers == {"bn1", "conv3", "0"} | ({"conv1", "conv2", "junction"} if in_kernels else set())


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("images", [4, 6])
@pytest.mark.sample("4-fp16|6-bf16")
def test_bottlenecks_pass_where_a_norm_has_two_or_three_values(small_resnext, precision, images):
    report = run_audit("ops=reference", "ops.conv=fused", f"precision={precision}", images=images)
    assert report.unproven == []


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.sample("portable")
def test_a_dropped_variance_term_is_caught(device, monkeypatch, precision):
    """The term `a K` is the input gradient's path through the variance. Without it training works, a little worse."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((1, 0, 0, 0), group_width=16, stem_width=16))
    form = conv_norm.fold_form_for(torch.empty(0, dtype=torch.float16, device=device))

    def gradients(grad, x, weight, terms, sums, *rest):
        without_k = real(grad, x, weight, terms, sums._replace(weight=torch.zeros_like(sums.weight)), *rest)
        return without_k[0], real(grad, x, weight, terms, sums, *rest)[1], without_k[2]

    real, settings = form.gradients, ["ops=reference", f"precision={precision}"]
    monkeypatch.setattr(form, "gradients", gradients)
    with pytest.raises(
        AuditFailure, match=r"conv failed its audit: its input gradient at layer1.*\n.* ops.conv=reference"
    ):
        run_audit(*settings, "ops.conv=fused", device=device)
    run_audit(*settings, "ops.loss=fused", device=device)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sample("portable-0")
def test_unbroken_drop_path_passes(device, small_resnext, seed):
    settings = [f"precision={('fp16', 'bf16', 'fp32')[seed % 3]}", f"model.drop_path={(0.05, 0.9)[seed % 2]}"]
    report = run_audit("ops.conv=fused", *settings, device=device, seed=seed, images=(16, 4)[seed // 4])
    assert report.unproven == []


FROZEN = ("model.weights=unread.pt", "model.freeze_statistics=true")
ONLY_NORMS = ("ops=reference", "ops.norm=fused")


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.sample("portable-fp16")
def test_unbroken_norms_pass_with_frozen_statistics(device, precision):
    report = run_audit(*FROZEN, *ONLY_NORMS, f"precision={precision}", "model.drop_path=0.1", device=device)
    assert report.unproven == []
    assert {each.quantity for each in report.findings if each.op == "norm"} == QUANTITIES["norm"]


@pytest.mark.sweep
def test_a_backward_pass_that_takes_frozen_statistics_for_the_batchs_is_caught(interpreted, monkeypatch):
    real = batch_norm.gradients
    monkeypatch.setattr(batch_norm, "gradients", lambda *args, training, **options: real(*args, **options))
    with pytest.raises(AuditFailure, match="norm failed its audit: its input gradient"):
        run_audit(*FROZEN, *ONLY_NORMS)


def kernels_for(module, device):
    if module == "fold":
        return conv_norm.fold_form_for(torch.empty(0, dtype=torch.float16, device=device))
    if not backend.uses_kernels("conv", device):
        pytest.skip("its portable form is the stock one")
    return pytest.importorskip(f"halfstep.ops.kernels.{module}")


@pytest.mark.parametrize(
    "launcher",
    [
        *("fold.convolve", "fold.gradient_products", "fold.gradients", "junction.convolve", "junction.gradients"),
        *("batch_norm.normalize", "batch_norm.gradient_sums", "batch_norm.input_gradient"),
    ],
)
@pytest.mark.sample("portable-fold.gradient")
def test_a_pass_that_ignores_drop_path_is_caught(device, monkeypatch, launcher):
    module, launcher = launcher.split(".")
    depth, op = 3 if module == "junction" else 2, "norm" if module == "batch_norm" else "conv"
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((depth, 0, 0, 0), group_width=16, stem_width=16))
    form = kernels_for(module, device)
    real = getattr(form, launcher)
    monkeypatch.setattr(form, launcher, lambda *args: real(*args[:-1], None))
    with pytest.raises(AuditFailure, match=f"{op} failed its audit: .* at layer1.{depth - 1}"):
        run_audit("ops=reference", f"ops.{op}=fused", "model.drop_path=1e-6", device=device)  # the step drops nothing


# A kernel, one of the arguments that it writes, and where the audit should see a fault in that.
RESULTS_OF_KERNELS = [
    ("space_to_depth", "out_ptr", "conv1"),
    ("gram", "products_ptr", "layer1"),
    ("projection", "variance_ptr", "layer1"),
    ("factors", "through_variance_ptr", "layer1"),
    ("fold_gradient", "partials_ptr", "layer1"),
    ("input_gradient", "grad_weight_ptr", ""),
    *[("junction", name, "layer1.1.junction") for name in ("y", "z", "partials_ptr")],
    *[
        ("junction_gradient", name, "layer1.1.junction")
        for name in ("grad_y", "next_products_ptr", "products_ptr", "sums_ptr")
    ],
]


@pytest.mark.parametrize(("name", "result", "where"), RESULTS_OF_KERNELS)
@pytest.mark.sample("junction_gradient-sums")
def test_a_kernels_result_that_is_2_percent_off_is_caught(interpreted, monkeypatch, name, result, where):
    def run_on(device, kernel, grid, *args, **options):
        real(device, kernel, grid, *args, **options)
        if kernel.__name__ == f"{name}_kernel" and (written := args[kernel.arg_names.index(result)]) is not None:
            written.data.mul_(1.02)

    real = launch.run_on
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((2, 0, 0, 0), group_width=16, stem_width=16))
    monkeypatch.setattr(launch, "run_on", run_on)
    with pytest.raises(AuditFailure, match=f"conv failed its audit: .* at {where}"):
        run_audit("ops=reference", "ops.conv=fused", images=8)


def test_swapped_colours_are_caught(monkeypatch, interpreted):
    real = ops.normalize_images
    monkeypatch.setitem(
        OPS["input"].forms, "fused", lambda pixels, *args, **kwargs: real(pixels.flip(3), *args, **kwargs)
    )
    with pytest.raises(AuditFailure, match="the fused input failed"):
        run_audit("ops=reference", "ops.input=fused")


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_the_resize_passes_and_a_lost_flip_is_caught(device, precision, monkeypatch):
    settings = ["data=synthetic", "model=resnet18", "ops=reference", "ops.input=fused", "augment.mixup=1"]
    arguments = load_config([*settings, f"precision={precision}"]), 10, device, random_crops(device, images=8)
    assert set(audit(*arguments).worst()) == {"input"}

    def unflipped(pixels, crops, *args, **options):
        return ops.resize_and_normalize(pixels, crops * crops.new_tensor([1, 1, 1, 0, 1]), *args, **options)

    monkeypatch.setattr("halfstep.engine.train_step.normalizer.resize_and_normalize", unflipped)
    with pytest.raises(AuditFailure, match="the fused input failed"):
        audit(*arguments)


def test_a_wrong_moving_average_is_caught(monkeypatch):
    real = ops.FusedSGD.keep_averages
    monkeypatch.setattr(ops.FusedSGD, "keep_averages", lambda self, averages, rate: real(self, averages, rate + 0.2501))
    with pytest.raises(AuditFailure, match="the fused optimizer failed its audit: its moving average"):
        run_audit("recipe=v2")


def test_a_bias_smaller_than_the_rounding_error_is_caught(monkeypatch):
    gradient_too_large(monkeypatch)
    with pytest.raises(AuditFailure, match=r"bias of \+\d\.\de-03"):
        run_audit("precision=bf16")


def test_a_fused_op_that_always_overflows_fails(monkeypatch):
    plant_in_loss(monkeypatch, lambda real, logits, labels, **options: real(logits * torch.nan, labels, **options))
    with pytest.raises(AuditFailure, match="the fused loss failed"):
        run_audit()


@pytest.mark.parametrize("value", [0.0, 1e6, torch.nan])
def test_zeros_and_overflows_are_inconclusive(value):
    exact = torch.full((8,), value, dtype=torch.float64)
    assert compare("loss", "portable", Results("gradient", exact.half(), exact.half(), exact)) is None


def test_a_run_whose_audit_is_inconclusive_does_not_train(tiny):
    one_class = ["data=synthetic", "data.root=null", "data.synthetic.num_classes=1"]
    with pytest.raises(AuditFailure, match="only zeros or overflows for: loss gradient"):
        train(*tiny, *one_class, "audit.at_start=true", "train.max_steps=1")


def test_a_failed_audit_stops_a_run_before_it_trains(tiny, tmp_path, monkeypatch):
    gradient_too_large(monkeypatch)
    with pytest.raises(AuditFailure, match=r"ops\.loss=reference"):
        train(*tiny, "audit.at_start=true")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_repeated_audits_are_plotted_and_change_nothing(tiny, tmp_path):
    plain, audited = tmp_path / "run", tmp_path / "audited"
    assert train(*tiny)["audit"] is None
    assert train(*tiny, "audit.every_steps=3", "ops.conv=fused", f"run.dir='{audited}'")["audit"] == "passed"
    for part in ("model", "optimizer", "scaler", "val"):
        torch.testing.assert_close(checkpoint_of(audited)[part], checkpoint_of(plain)[part], rtol=0, atol=0)
    events = events_of(audited)
    for op in OPS:
        assert [point.step for point in events.Scalars(f"audit/{op}/error")] == [0, 36, 72]


def test_an_error_of_our_own_in_a_launch_is_no_reason_to_fall_back(tiny, interpreted, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: {}["ROWS"])
    with pytest.raises(KeyError, match="ROWS"):
        train(*tiny, "audit.at_start=true", "train.max_steps=1")


def test_kernels_that_cannot_be_built_fall_back_with_one_warning(tiny, interpreted, monkeypatch, capsys):
    from triton.runtime.errors import PTXASError
    from triton.runtime.interpreter import InterpretedFunction

    real = InterpretedFunction.run

    def run(kernel, *args, **options):
        if kernel.fn.__module__.endswith(("cross_entropy", "sgd")):
            raise PTXASError("not for this target")
        return real(kernel, *args, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(backend, "_without_kernels", set())
    backends = train(*tiny, "audit.at_start=true", "train.max_steps=1", "ops.norm=reference")["backends"]
    assert [backends[op] for op in ("loss", "optimizer", "accuracy")] == ["portable", "portable", "triton-interpreter"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.match("warning: .* loss, optimizer. .*not for this target", warning)

import contextlib
import pickle

import pytest
import torch

from halfstep.ops.runtime.launch import record_launches
from tests.support.runs import random_batch, random_crops
from tests.support.steps import make_train_step

HOST_READ = "meta"  # a tensor there has no values, so any read raises, and the message says so


@pytest.fixture(params=["kernels", "portable"])
def launches(request):
    with record_launches() if request.param == "kernels" else contextlib.nullcontext() as recorded:
        yield recorded


@pytest.mark.parametrize(
    "setting",
    ["precision=fp16", "precision=fp32", *(f"recipe={name}" for name in ("v2", "finetune", "mlperf", "sprint", "a1"))],
)
def test_a_fused_step_makes_no_host_read(launches, setting, small_resnet):
    train_step = make_train_step(setting, "train.accumulate=2", "optim.max_grad_norm=1", device="meta")
    for lr in (0.1, 0.2):
        train_step.step([random_batch("meta")] * 2, lr, ema_rate=lr)
    if launches is None:
        assert set(train_step.ops.backends().values()) == {"portable", "reference"}
    else:  # an op that silently fell back would leave its kernels untested
        launched = {launch.kernel.fn.__module__.rpartition(".")[2] for launch in launches}
        assert launched >= {"images", "batch_norm", "max_pool", "cross_entropy", "sgd"}
    assert all(train_step.updater.optimizer.state.get(weight) for weight in train_step.model.parameters())


def test_resizing_crops_makes_no_host_read(launches, small_resnet):
    train_step = make_train_step("augment.mixup=0.2", device="meta")
    train_step.step([random_crops("meta")], 0.1)
    if launches is not None:
        inputs = [launch.kernel.__name__ for launch in launches if launch.kernel.fn.__module__.endswith(".images")]
        assert inputs == ["resize_and_normalize_kernel"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_fused_convolutions_make_no_host_read(launches, precision, small_resnext):
    train_step = make_train_step("ops.conv=fused", f"precision={precision}", "model.drop_path=0.1", device="meta")
    train_step.step([random_batch("meta")], 0.1)
    assert launches is None or "fold_kernel" in {launch.kernel.__name__ for launch in launches}


@pytest.mark.parametrize("read", ["item", "tolist", "cpu"])
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_the_host_read_check_catches_an_injected_read(launches, read, hook):
    train_step = make_train_step(device="meta")
    getattr(train_step.model.fc, hook)(lambda _module, _inputs, outputs: getattr(outputs[0].sum(), read)())
    with pytest.raises((RuntimeError, NotImplementedError), match=HOST_READ):
        train_step.step([random_batch("meta")], 0.1)


@pytest.mark.gpu
def test_a_fused_step_never_synchronises_a_gpu():
    train_step, batch = make_train_step(device="cuda"), random_batch("cuda")
    train_step.step([batch], 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step.step([batch], 0.2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert train_step.meter.collect(train_step.world).images == 8


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_an_overflow_skips_the_update_and_halves_the_scale(ops):
    train_step = make_train_step(f"ops={ops}", "precision.initial_scale=16777216")
    before = [parameter.clone() for parameter in train_step.model.parameters()]
    train_step.step([random_batch("cpu")], 0.1)
    torch.testing.assert_close(list(train_step.model.parameters()), before, rtol=0, atol=0)
    state = train_step.updater.scaler_state()
    assert (state["scale"], state["skipped_steps"]) == (2**23, 1)


def test_both_paths_take_the_same_steps():
    settings = ["precision=fp32", "model.zero_init_residual=true", "optim.nesterov=true", "optim.max_grad_norm=2"]
    train_steps = [
        make_train_step(f"ops={ops}", "train.label_smoothing=0.1", *settings) for ops in ("fused", "reference")
    ]
    for train_step in train_steps:
        for step in range(3):
            train_step.step([random_batch("cpu", 16, seed=step)], 0.01 * (step + 1))
    fused, reference = (train_step.meter.collect(train_step.world) for train_step in train_steps)
    assert (fused.correct1, fused.correct5, fused.images) == (reference.correct1, reference.correct5, 48)
    assert fused.loss == pytest.approx(reference.loss, rel=1e-5)
    torch.testing.assert_close(*(train_step.model.state_dict() for train_step in train_steps), rtol=1e-4, atol=1e-5)


def test_the_objective_can_be_pickled(small_resnet):
    objective, batch = make_train_step("precision=fp32").objective, random_batch("cpu")
    torch.testing.assert_close(pickle.loads(pickle.dumps(objective))(*batch), objective(*batch), rtol=0, atol=0)


def test_each_further_batch_adds_its_gradients_in_one_op():
    train_step, batch = make_train_step("train.accumulate=4"), random_batch("cpu")
    with torch.profiler.profile() as profile:
        train_step.compute_gradients([batch] * 4)
    calls = [(event.name, event.cpu_parent and event.cpu_parent.name) for event in profile.events()]
    assert [name for name, _ in calls].count("aten::_foreach_add_") == 3
    assert ("aten::add_", "torch::autograd::AccumulateGrad") not in calls

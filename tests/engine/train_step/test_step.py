import contextlib

import pytest
import torch

from halfstep.ops.launch import record_launches
from tests.support.learners import make_learner
from tests.support.runs import random_batch

HOST_READ = "meta"  # a tensor there has no values, so any read raises, and the message says so


@pytest.fixture(params=["kernels", "portable"])
def launches(request):
    with record_launches() if request.param == "kernels" else contextlib.nullcontext() as recorded:
        yield recorded


@pytest.mark.parametrize("setting", ["precision=fp16", "precision=fp32", "recipe=v2"])
def test_a_fused_step_makes_no_host_read(launches, setting):
    learner = make_learner(setting, "train.accumulate=2", "optim.max_grad_norm=1", device="meta")
    for lr in (0.1, 0.2):
        learner.step([random_batch("meta")] * 2, lr, ema_rate=lr)
    assert launches is None or len(launches) >= 10


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_fused_convolutions_make_no_host_read(launches, precision, small_resnext):
    learner = make_learner("ops.conv=fused", f"precision={precision}", device="meta")
    learner.step([random_batch("meta")], 0.1)
    assert launches is None or "fold_kernel" in {launch.kernel.__name__ for launch in launches}


@pytest.mark.parametrize("read", ["item", "tolist", "cpu"])
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_that_check_catches_a_planted_read(launches, read, hook):
    learner = make_learner(device="meta")
    getattr(learner.model.fc, hook)(lambda _module, _inputs, outputs: getattr(outputs[0].sum(), read)())
    with pytest.raises((RuntimeError, NotImplementedError), match=HOST_READ):
        learner.step([random_batch("meta")], 0.1)


@pytest.mark.gpu
def test_a_fused_step_never_synchronises_a_gpu():
    learner, batch = make_learner(device="cuda"), random_batch("cuda")
    learner.step([batch], 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.step([batch], 0.2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.meter.collect(learner.world).images == 8


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_an_overflow_skips_the_update_and_halves_the_scale(ops):
    learner = make_learner(f"ops={ops}", "precision.initial_scale=16777216")
    before = [parameter.clone() for parameter in learner.model.parameters()]
    learner.step([random_batch("cpu")], 0.1)
    torch.testing.assert_close(list(learner.model.parameters()), before, rtol=0, atol=0)
    state = learner.updater.scaler_state()
    assert (state["scale"], state["skipped_steps"]) == (2**23, 1)


def test_both_paths_take_the_same_steps():
    settings = ["precision=fp32", "model.zero_init_residual=true", "optim.nesterov=true", "optim.max_grad_norm=2"]
    learners = [make_learner(f"ops={ops}", "train.label_smoothing=0.1", *settings) for ops in ("fused", "reference")]
    for learner in learners:
        for step in range(3):
            learner.step([random_batch("cpu", 16, seed=step)], 0.01 * (step + 1))
    fused, reference = (learner.meter.collect(learner.world) for learner in learners)
    assert (fused.correct1, fused.correct5, fused.images) == (reference.correct1, reference.correct5, 48)
    assert fused.loss == pytest.approx(reference.loss, rel=1e-5)
    torch.testing.assert_close(*(learner.model.state_dict() for learner in learners), rtol=1e-4, atol=1e-5)

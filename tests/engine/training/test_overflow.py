import re

import pytest
import torch

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.training.divergence import first_non_finite
from tests.support.runs import checkpoint_of, random_batch, train
from tests.support.steps import make_train_step

pytestmark = pytest.mark.usefixtures("small_resnet")


def inject_inf(layer):
    return layer.register_forward_hook(lambda _layer, _inputs, output: output + torch.inf)


@pytest.mark.parametrize("ops", ["fused", "reference"])
@pytest.mark.sample("portable|reference")
def test_an_inf_activation_changes_nothing_but_the_scale(device, ops):
    train_step, batches = make_train_step(f"ops={ops}", device=device), [random_batch(device)] * 2
    train_step.step(batches[:1], 0.1)
    before = train_step.state_dict()
    with inject_inf(train_step.model.layer2[0].conv1):
        train_step.step(batches, 0.1)
    after = train_step.state_dict()
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0)
    assert [after["scaler"][key] for key in ("scale", "skipped_steps", "skips_in_a_row")] == [8, 1, 1]
    train_step.step(batches[:1], 0.1)
    assert train_step.updater.scaler_state()["skips_in_a_row"] == 0
    assert train_step.model.bn1.num_batches_tracked == 2
    assert train_step.evaluate(batches).loss < 100


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_the_scale_has_a_floor_and_a_ceiling(ops):
    limits = ["precision.min_scale=8", "precision.max_scale=32", "precision.growth_interval=1"]
    train_step, scales = make_train_step(f"ops={ops}", *limits), []
    for step in range(6):
        if step == 2:
            inject_inf(train_step.model.fc)
        train_step.step([random_batch("cpu")], 0.0)
        scales.append(train_step.updater.scaler_state()["scale"])
    assert scales == [32, 32, 16, 8, 8, 8]


def test_the_diagnosis_names_the_first_layer_and_changes_no_state():
    train_step, batch = make_train_step(), random_batch("cpu")
    before = train_step.state_dict()
    assert first_non_finite(train_step, batch, backward=True) is None
    with inject_inf(train_step.model.layer3[0].conv2):
        assert first_non_finite(train_step, batch, backward=True) == "the output of layer3.0.conv2"
    with train_step.model.layer2[0].conv1.register_full_backward_pre_hook(
        lambda _layer, grads: (grads[0] + torch.inf,)
    ):
        assert first_non_finite(train_step, batch, backward=True) == "the gradient of layer2.0.conv1.weight"
    torch.testing.assert_close(train_step.state_dict()["model"], before["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "symptom"), [("fp16", r"\d steps in a row overflowed"), ("fp32", "the loss is nan")]
)
def test_a_rate_that_diverges_stops_with_a_diagnosis_and_keeps_a_good_checkpoint(tiny, tmp_path, precision, symptom):
    rising = ["optim.lr=1e25", "optim.warmup_epochs=1", "optim.warmup_from=0", "checkpoint.every_steps=1"]
    with pytest.raises(UserError) as stop:
        train(*tiny, *rising, f"precision={precision}", "precision.max_skips=3", "log.every_steps=1")
    assert re.match(
        rf"training has diverged by step \d: {symptom}.* The first inf or NaN is in the .*\nTry", str(stop.value)
    )
    assert checkpoint_of(tmp_path / "run")["step"] == 1  # that step's learning rate was 0

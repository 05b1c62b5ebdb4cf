import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfstep.ops.loss_scaler import LossScaler
from halfstep.ops.sgd import FusedSGD


def step(scaler, device, gradient):
    """Steps a fresh weight of zero at rate 1, and returns it."""
    param = torch.zeros(2, device=device)
    param.grad = torch.full_like(param, gradient)
    scaler.step(FusedSGD([param], lr=1))
    return param


@hypothesis.settings(max_examples=10)
@given(overflows=st.lists(st.booleans(), min_size=1, max_size=6), growth_interval=st.integers(1, 3))
def test_updates_the_scale_like_grad_scaler(device, overflows, growth_interval):
    ours = LossScaler(device, growth_interval=growth_interval)
    theirs = torch.amp.GradScaler(device.type, growth_interval=growth_interval)
    for overflow in overflows:
        gradient = theirs.scale(torch.tensor(torch.inf if overflow else 1.0, device=device)).item()
        assert step(ours, device, gradient).tolist() == step(theirs, device, gradient).tolist()
        theirs.update()
        assert ours.overflowed.item() == overflow
    assert ours.state_dict() == theirs.state_dict() | {"skipped_steps": sum(overflows)}


def test_scale_stays_within_its_limits(device):
    scaler = LossScaler(device, init_scale=4, growth_interval=1, min_scale=3, max_scale=10)
    scales = []
    for gradient in (1, 1, 1, torch.nan, torch.nan, torch.nan):
        step(scaler, device, gradient)
        scales.append(scaler.loss_scale.item())
    assert scales == [8, 10, 10, 5, 3, 3]


@pytest.mark.filterwarnings("ignore:overflow")  # NumPy's, in the interpreter
def test_a_finite_gradient_with_an_infinite_square_is_not_an_overflow(device):
    scaler = LossScaler(device, init_scale=2)
    assert step(scaler, device, 2.0**127).tolist() == [-(2.0**126)] * 2
    assert not scaler.overflowed


def test_a_step_with_no_gradients_is_clean(device):
    scaler = LossScaler(device, growth_interval=1)
    scaler.step(FusedSGD([torch.ones(2, device=device)], lr=1, momentum=0.9, max_grad_norm=1))
    assert scaler.loss_scale.item() == 2 * 65536


def test_scales_in_fp32():
    assert LossScaler("cpu").scale(torch.full((1,), 2.0, dtype=torch.float16)).item() == 2 * 65536


def test_exchanges_state_with_grad_scaler_in_place(device):
    scaler = LossScaler(device)
    tensors = scaler.loss_scale, scaler.overflowed, scaler.skipped_steps
    saved = torch.amp.GradScaler("cpu", init_scale=8, growth_factor=4, growth_interval=3).state_dict()
    scaler.load_state_dict(saved | {"_growth_tracker": 2})
    step(scaler, device, 1)
    step(scaler, device, torch.inf)
    assert [(tensor.dtype, tensor.shape, tensor.item()) for tensor in tensors] == [
        (torch.float32, (), 16),
        (torch.bool, (), True),
        (torch.int64, (), 1),
    ]
    theirs, again = torch.amp.GradScaler("cpu"), LossScaler(device)
    for other in (theirs, again):
        other.load_state_dict(scaler.state_dict())
    assert theirs.state_dict() == saved | {"scale": 16}
    assert again.state_dict() == scaler.state_dict()


def test_a_loaded_scale_is_clamped_to_the_limits():
    scaler = LossScaler("cpu")
    scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=2.0**-10).state_dict())
    assert scaler.loss_scale.item() == 1


def test_bad_input_is_named():
    for settings in ({"min_scale": 0}, {"init_scale": 2.0**25}, {"max_scale": torch.inf}, {"growth_interval": 0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            LossScaler("cpu", **settings)
    with pytest.raises(ValueError, match="disabled GradScaler"):
        LossScaler("cpu").load_state_dict({})
    with pytest.raises(TypeError, match="GradScaler with SGD"):
        LossScaler("cpu").step(torch.optim.SGD([torch.ones(1)]))
    with pytest.raises(ValueError, match="LossScaler is on meta"):
        step(LossScaler("meta"), "cpu", 1)

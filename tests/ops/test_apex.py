import copy
import shutil
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from halfstep.ops import apex, reference_optimizers
from halfstep.ops.apex import BUILD_COMMAND, cross_entropy, make_sgd, require_apex
from tests.support.apex import STAND_INS, apex_from
from tests.support.cases import each_pair


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test against the stand-in on the CPU, and against the real apex on a GPU."""
    torch.manual_seed(0)
    if request.param == "stand-in":
        with apex_from(STAND_INS):
            yield torch.device("cpu")
    else:
        pytest.importorskip("xentropy_cuda", reason="needs NVIDIA's apex")
        yield torch.device("cuda")


@pytest.mark.parametrize("installed", ["nothing", "an unrelated apex", "no optimizer kernels", "no loss kernels"])
@pytest.mark.parametrize(
    "call", [require_apex, lambda: cross_entropy(torch.zeros(1, 2), torch.tensor([0])), lambda: make_sgd([], 0.1)]
)
def test_an_unusable_apex_raises_with_the_build_command(installed, call, tmp_path):
    site = shutil.copytree(STAND_INS, tmp_path / "site")
    with apex_from(site):
        if installed == "nothing":
            sys.modules.update(apex=None, amp_C=None)
        elif installed == "an unrelated apex":
            shutil.rmtree(site / "apex")
            (site / "apex.py").touch()
        elif installed == "no optimizer kernels":
            sys.modules.update(amp_C=None)
        else:
            (site / "apex/contrib/xentropy.py").write_text("raise ImportError('undefined symbol\\nand more')")
        with pytest.raises(ImportError) as error:
            call()
    assert str(error.value).endswith(BUILD_COMMAND)
    assert len(str(error.value).splitlines()) == 2


def test_on_rocm_the_build_command_is_for_rocms_fork(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(ImportError, match=r"APEX_BUILD_XENTROPY=1 .*github\.com/ROCm/apex$") as error:
        require_apex()
    assert "NVIDIA" not in str(error.value)


def loss_and_gradient(loss_fn, logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = loss_fn(logits, target, **options)
    return loss, torch.autograd.grad(loss * 1024, logits)[0]


@each_pair(strided=[False, True], label_smoothing=[0.0, 0.1], dtype=[torch.float16, torch.bfloat16, torch.float32])
def test_loss_and_gradient_are_torchs(device, dtype, label_smoothing, strided):
    logits = (3 * torch.randn(6, 37, device=device)).to(dtype)
    target = torch.tensor([0, 36, -100, 5, 0, -100], device=device)
    if strided:
        logits, target = logits.T.contiguous().T, target.repeat_interleave(2)[::2]

    loss, grad = loss_and_gradient(cross_entropy, logits, target, label_smoothing=label_smoothing)
    exact, exact_grad = loss_and_gradient(F.cross_entropy, logits.double(), target, label_smoothing=label_smoothing)

    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(grad, exact_grad.to(dtype), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)


def test_a_batch_with_every_label_ignored_gives_zero(device):
    target = torch.full((3,), -100, device=device)
    loss, grad = loss_and_gradient(cross_entropy, torch.randn(3, 4, device=device), target)
    assert loss == 0
    assert not grad.any()


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_gives_nan(device, label):
    assert cross_entropy(torch.randn(2, 4, device=device), torch.tensor([1, label], device=device)).isnan()


def test_soft_labels_are_refused(device):
    with pytest.raises(ValueError, match="class indices"):
        cross_entropy(torch.randn(2, 4, device=device), torch.rand(2, 4, device=device))


def make_groups(device, memory_format=torch.channels_last):
    """The same weights at every call: a convolution's, and a bias with settings of its own."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(4, 3, 2, 2, generator=generator).to(device, memory_format=memory_format)
    bias = torch.randn(4, generator=generator).to(device)
    return [{"params": [weight.requires_grad_()]}, {"params": [bias.requires_grad_()], "weight_decay": 0, "lr": 0.05}]


def weights_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, loss_factors=(1, 1, 1)):
    scaler = torch.amp.GradScaler(weights_of(optimizer)[0].device.type)
    for factor in loss_factors:
        optimizer.zero_grad()
        scaler.scale(factor * sum(weight.sin().sum() for weight in weights_of(optimizer))).backward()
        scaler.step(optimizer)
        scaler.update()
    return weights_of(optimizer)


@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True}],
    ids=["plain", "dampened", "nesterov"],
)
def test_sgd_follows_torchs_through_overflows(device, settings):
    factors = (torch.inf, 1, 1, torch.inf, 1)
    ours, stock = (train(make(make_groups(device), 0.1, **settings), factors) for make in (make_sgd, torch.optim.SGD))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize(("make_saver", "make_loader"), [(torch.optim.SGD, make_sgd), (make_sgd, torch.optim.SGD)])
def test_state_dicts_load_in_both_directions_and_across_layouts(device, make_saver, make_loader):
    saver = make_saver(make_groups(device, torch.contiguous_format), 0.1, momentum=0.9, weight_decay=0.01)
    loader = make_loader(make_groups(device, torch.channels_last), 0.7)
    for loaded, saved in zip(weights_of(loader), train(saver), strict=True):
        loaded.detach().copy_(saved.detach())
    loader.load_state_dict(copy.deepcopy(saver.state_dict()))
    torch.testing.assert_close(train(loader), train(saver))


@pytest.mark.parametrize(
    "makers",
    [
        (apex.make_adamw, torch.optim.AdamW),
        (apex.make_lamb, reference_optimizers.LAMB),
        [
            partial(module.make_sgd, momentum=0.9, decoupled_weight_decay=True)
            for module in (apex, reference_optimizers)
        ],
    ],
    ids=["adamw", "lamb", "sgdw"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_other_rules_follow_their_twins_and_take_over_their_state(device, makers, order):
    first, second = (make(make_groups(device), 0.1, weight_decay=0.1) for make in makers[::order])
    torch.testing.assert_close(*(train(each, (torch.inf, 1, 5)) for each in (first, second)))
    second.load_state_dict(makers[::order][1](make_groups(device), 0.1, weight_decay=0.1).state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(train(first), train(second))


def test_a_state_that_maximises_is_refused(device):
    state = torch.optim.SGD(make_groups(device), 0.1, maximize=True).state_dict()
    with pytest.raises(ValueError, match="maximize"):
        make_sgd(make_groups(device), 0.1).load_state_dict(state)


def test_zero_grad_takes_torchs_argument(device):
    optimizer = make_sgd(make_groups(device), 0.1)
    weights = train(optimizer)
    optimizer.zero_grad(set_to_none=False)
    assert not any(weight.grad.any() for weight in weights)
    optimizer.zero_grad(set_to_none=True)
    assert all(weight.grad is None for weight in weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_parameters_that_apex_would_skip_are_refused(device, dtype):
    skipped = torch.ones(2, dtype=dtype, device=device)
    with pytest.raises(TypeError, match=str(dtype)):
        make_sgd(iter([skipped]), 0.1)

    optimizer = make_sgd(make_groups(device), 0.1)
    with pytest.raises(TypeError, match=str(dtype)):
        optimizer.add_param_group({"params": skipped})
    assert len(optimizer.param_groups) == 2

import pytest
import torch
import torch.nn.functional as F

from halfstep.ops.runtime import precision

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_half_hardware(monkeypatch):
    monkeypatch.setattr(precision, "is_emulated", lambda *_: True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_operands_results_and_gradients_are_rounded(dtype):
    x, weight = torch.randn(2, 8, 5, 5), torch.randn(4, 8, 3, 3, requires_grad=True)
    with precision.autocast(CPU, dtype):
        y = F.conv2d(x, weight)
    assert torch.equal(y, F.conv2d(x.to(dtype).float(), weight.to(dtype).float()).to(dtype))
    y.sum().backward()
    assert torch.equal(weight.grad, weight.grad.to(dtype).float())


def test_fp16_is_emulated_even_where_onednn_claims_it(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: True)
    assert precision.is_emulated(CPU, torch.float16)
    assert not precision.is_emulated(torch.device("cuda"), torch.float16)


def test_overflow_and_underflow_are_real():
    weight = torch.full((1, 1), 300.0, requires_grad=True)
    with precision.autocast(CPU, torch.float16):
        y = F.linear(torch.full((1, 1), 300.0), weight)
    assert y.isinf().all()
    y.float().backward(torch.full((1, 1), 1e-9))
    assert weight.grad == 0

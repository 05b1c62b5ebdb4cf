import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.ops import FusedMaxPool
from tests.support.precision import assert_as_exact_as_stock

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def stock_pool(x, fork):
    return (F.max_pool2d(x, 3, stride=2, padding=1),) * 2


def forward_and_backward(pool, x, grads):
    x = x.detach().requires_grad_()
    outputs = pool(x, fork=True)
    return outputs[0].detach(), *torch.autograd.grad(outputs[: len(grads)], x, grads)


def check(device, x, consumers=2):
    shape = stock_pool(x, fork=True)[0].shape
    grads = [torch.randn(shape).to(device, x.dtype) for _ in range(consumers)]
    x = x.to(device)
    ours, stock = (forward_and_backward(pool, x, grads) for pool in (FusedMaxPool(), stock_pool))
    exact = forward_and_backward(stock_pool, x.double().contiguous(), [grad.double() for grad in grads])
    torch.testing.assert_close(ours[0], stock[0], rtol=0, atol=0, equal_nan=True)
    assert_as_exact_as_stock(ours[1], stock[1], exact[1])
    with torch.no_grad():
        torch.testing.assert_close(FusedMaxPool()(x), stock[0], rtol=0, atol=0, equal_nan=True)


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 5, 16, 80]), st.integers(1, 9), st.integers(1, 9)),
    dtype=st.sampled_from(DTYPES),
    consumers=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_any_shape_and_type_matches_fp64_with_the_ties_that_a_relu_makes(device, shape, dtype, consumers, seed):
    torch.manual_seed(seed)
    check(device, torch.randn(shape).mul(2).round().relu().to(dtype, memory_format=torch.channels_last), consumers)


def test_a_large_contiguous_input_matches_fp64(device):
    torch.manual_seed(0)
    check(device, torch.randn(5, 64, 44, 41).half())


def test_nan_and_infinities_are_pooled_as_in_pytorch(device):
    torch.manual_seed(0)
    values = torch.tensor([-math.inf] * 12 + [-1, math.inf, math.nan])
    check(device, values[torch.randint(len(values), (2, 16, 7, 8))])


def test_an_overflowed_gradient_reaches_only_the_maximum(device):
    x = torch.arange(16.0, device=device).view(1, 1, 4, 4)
    _, grad = forward_and_backward(FusedMaxPool(), x, [torch.tensor([[[[math.inf, 2], [3, math.nan]]]], device=device)])
    expected = torch.zeros(16, device=device)
    expected[[5, 7, 13, 15]] = torch.tensor([math.inf, 2, 3, math.nan], device=device)
    torch.testing.assert_close(grad.flatten(), expected, equal_nan=True)


def test_an_empty_batch(device):
    y, grad = forward_and_backward(
        FusedMaxPool(), torch.zeros(0, 8, 5, 4, device=device), [torch.zeros(0, 8, 3, 2).to(device)]
    )
    assert (y.shape, grad.shape) == ((0, 8, 3, 2), (0, 8, 5, 4))


@pytest.mark.parametrize("shape", [(8, 4, 4), (2, 0, 4, 4), (2, 8, 0, 4)], ids=str)
def test_bad_input_is_named(shape):
    with pytest.raises(ValueError, match=r"shape \(N, C, H, W\)"):
        FusedMaxPool()(torch.zeros(shape))

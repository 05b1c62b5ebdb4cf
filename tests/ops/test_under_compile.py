"""The ops inside a function that the user compiles with torch.compile."""

import pytest
import torch

from halfstep import ops


def loss(x, labels, **options):
    return ops.softmax_cross_entropy(x, labels, **options)


FUNCTIONS = {
    "mean loss": lambda x, labels: loss(x.half(), labels),
    "soft labels": lambda x, _: loss(x, x.detach().sigmoid(), reduction="none").square().sum(),
    "softmax": lambda x, labels: loss(x, labels, reduction="sum", return_softmax=True)[1].square().sum(),
    "accuracy": lambda x, labels: (x[0, :2] * (1 + ops.accuracy(x, labels, topk=(1, 5)))).sum(),
    "weighted sum": lambda x, _: ops.weighted_sum([x[0], x[1], x[2]], [0.5, x[3, 0], -2]).square().sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_the_eager_ones_with_no_graph_break(device, name):
    torch.manual_seed(0)
    torch.compiler.reset()
    x, labels = torch.randn(4, 10, device=device, requires_grad=True), torch.arange(4, device=device)
    compiled = torch.compile(FUNCTIONS[name], backend="aot_eager", fullgraph=True)
    results = [(value := each(x, labels), *torch.autograd.grad(value, x)) for each in (compiled, FUNCTIONS[name])]
    torch.testing.assert_close(*results)


def test_a_compiled_training_step_may_include_the_update(device):
    def step(weight, optimizer, scaler):
        scaler.scale(weight.square().sum()).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()

    torch.compiler.reset()
    weight = torch.ones(5, device=device, requires_grad=True)
    parts = weight, ops.FusedSGD([weight], lr=0.125, momentum=0.5), ops.LossScaler(device)
    for _ in range(2):
        torch.compile(step, backend="aot_eager")(*parts)
    assert weight.tolist() == [1 - 0.125 * 2 - 0.125 * (0.5 * 2 + 1.5)] * 5

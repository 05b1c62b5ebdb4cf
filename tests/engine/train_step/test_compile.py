import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from halfstep.models.resnet import ARCHITECTURES, Architecture
from tests.support import simulated_gpu
from tests.support.runs import random_batch, random_crops
from tests.support.steps import make_train_step


@pytest.mark.parametrize("ops", ["fused", "folded", "reference"])
@pytest.mark.sample("portable-f")
def test_the_model_and_the_loss_are_one_graph_with_eager_results(device, ops, small_resnet, monkeypatch, request):
    if ops == "reference" and "interpreter" in request.node.name:
        pytest.skip("the reference has no kernels")
    # On a CPU, Inductor's C++ would take minutes to build. This project can break only the tracing that precedes it.
    has_inductor = device.type == "cuda" and not simulated_gpu.IS_ACTIVE
    backend = CompileCounterWithBackend("inductor" if has_inductor else "aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    settings = [f"ops={ops}"]
    if ops == "folded":
        blocks = Architecture((1, 1, 0, 0), groups=4, group_width=4, stem_width=16)
        monkeypatch.setitem(ARCHITECTURES, "resnet18", blocks)
        settings = ["ops.conv=fused"]
    settings += ["model.drop_path=0.5"]
    # Inductor rounds at other places, and tracing puts torch's own BatchNorm in the place of cuDNN's.
    if has_inductor or (device.type == "cuda" and ops == "reference"):
        settings.append("precision=fp32")
    torch.backends.cudnn.allow_tf32 = False
    train_steps = [make_train_step(*settings, f"compile={on}", device=device) for on in (True, False)]
    for train_step in train_steps:
        for step in range(2):
            train_step.step([random_batch(device, seed=step)], 0.01, step)
    assert backend.frame_count == 1
    torch.testing.assert_close(*(train_step.state_dict() for train_step in train_steps), rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_crops_of_another_length_are_not_compiled_again(device, small_resnet, monkeypatch):
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    settings = ["ops=reference", "ops.input=fused", "precision=fp32"]
    train_steps = [make_train_step(*settings, f"compile={on}", device=device) for on in (True, False)]
    for train_step in train_steps:
        for step in range(2):
            train_step.step([random_crops(device, seed=step)], 0.01, step)
    assert backend.frame_count == 1
    torch.testing.assert_close(*(train_step.state_dict() for train_step in train_steps), rtol=1e-3, atol=1e-4)

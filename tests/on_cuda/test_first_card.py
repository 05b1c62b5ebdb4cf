"""What a new machine may lack: a compiler, a header, a driver, or a card that is new enough."""

import pytest
import torch

from tests.support.runs import result_of
from tests.support.simulated_gpu import T4

pytestmark = pytest.mark.sweep

FALLBACK = "ops run in their slower portable form, since Triton cannot build kernels here"
OWN_LOOP = """
    import copy, torchvision
    from halfstep import ops

    torch.manual_seed(0)
    stock = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=3).cuda()
    fused = ops.fuse(copy.deepcopy(stock))
    images, labels = torch.randn(8, 3, 32, 32, device="cuda"), torch.arange(8, device="cuda") % 3
    optimizers = ops.FusedSGD(fused.parameters(), lr=0.1), torch.optim.SGD(stock.parameters(), lr=0.1)
    for model, optimizer in zip((fused, stock), optimizers):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.testing.assert_close(fused.fc.weight, stock.fc.weight)
    with torch.autocast("cuda"):
        ops.softmax_cross_entropy(fused(images), labels).backward()
"""


@pytest.fixture(params=["no compiler", "no Python.h"])
def lacking(request, tmp_path):
    """Variables for a machine on which Triton cannot build its launcher, and has built nothing before."""
    variables = {"TRITON_HOME": str(tmp_path / "triton")}
    if request.param == "no compiler":
        return variables | {"PATH": str(tmp_path)}
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\necho 'fatal error: Python.h: No such file or directory' >&2\nexit 1\n")
    compiler.chmod(0o755)
    return variables | {"CC": str(compiler)}


def test_the_default_command_trains_in_portable_form(card, on_cuda, folder, lacking):
    output = card.run(*on_cuda, network="resnext", compiled=True, env=lacking)
    assert output.stderr.count(FALLBACK) == 1
    assert set(result_of(folder)["backends"].values()) == {"portable", "reference"}
    assert result_of(folder)["cuda_graph"]


def test_a_users_own_loop_falls_back(card, lacking):
    assert card.run(code=OWN_LOOP, compiled=True, env=lacking).stderr.count(FALLBACK) == 1


def test_with_a_compiler_the_real_binaries_build_and_launch(card, on_cuda, folder):
    output = card.run(*on_cuda, network="resnext", card=T4, dry=True, compiled=True)
    assert "warning" not in output.stderr.lower()
    assert set(result_of(folder)["backends"].values()) == {"triton"}


def test_a_card_that_torch_is_not_built_for_is_named(card, on_cuda):
    refused = card.run(*on_cuda, card=T4._replace(architecture=70), exit_code=1)
    assert f"is an sm_70 card, and torch {torch.__version__} is built for sm_75 and later" in refused.stderr


def test_kernels_that_are_built_ahead_launch_with_tma_inside_a_graph(card):
    code = """
        from halfstep.ops.conv.autotune import trials
        from halfstep.ops.conv.autotune.units import Shape, Unit
        from halfstep.ops.runtime.capture import recorder_for
        from halfstep.ops.runtime.launch import build_ahead
        from halfstep.ops.tiles import tiles_for
        import triton

        device, unit = torch.device("cuda", 0), Unit.random(Shape("shortcut", 256, 128, 8), training=True)
        tiles = tiles_for(device)[-1]
        assert tiles.tma and tiles.persistent
        build_ahead(trials.launches_of([unit], [tiles], 8, torch.half), threads=2)
        triton.knobs.runtime.jit_cache_hook = lambda **facts: print("not built ahead:", facts["repr"])
        unit.layers.to(device)
        trials.clock(unit, tiles, unit.random_inputs(8, torch.half), recorder_for(device))
    """
    assert card.run(code=code, dry=True, compiled=True).stdout == ""

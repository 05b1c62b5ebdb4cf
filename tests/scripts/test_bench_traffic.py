import json

import pytest
import torch

from halfstep.ops.tiles import Tiles
from halfstep.scripts import bench
from halfstep.scripts.bench.traffic_counter import OPTIMIZER, count_step
from halfstep.scripts.bench.workload import Workload

pytest.importorskip("triton")

SMALL = Workload("resnet18", "fp16", 4, 32)


@pytest.mark.parametrize(
    ("model", "known", "budget", "launches"),
    [
        ("resnet50", [490, 351], 205, 450),
        pytest.param("resnext101_32x4d", [920, 659], 455, 860, marks=pytest.mark.sweep),
    ],
)
def test_the_fused_step_meets_its_budget_and_the_others_give_their_known_counts(
    model, known, budget, launches, tmp_path, capsys
):
    assert bench.main(["traffic", "--models", model, "--json", str(tmp_path / "traffic.json")]) == 0
    (result,) = json.loads((tmp_path / "traffic.json").read_text())["results"]
    paths = [result["paths"][path] for path in ("reference", "unfolded", "fused")]
    *others, fused = (sum(cost["bytes"] for cost in path["costs"].values()) / 256e6 for path in paths)
    assert [round(each) for each in others] == known
    assert paths[0]["costs"]["convolutions"]["bytes"] / 256e6 < fused <= budget
    assert sum(cost["launches"] for cost in paths[2]["costs"].values()) <= launches
    assert [path["host_reads"] for path in paths] == [1, 0, 0]
    assert f"{fused:.1f}" in capsys.readouterr().out


@pytest.mark.sweep
def test_torchvisions_resnet50_after_fuse_moves_within_a_tenth_of_our_own_bytes(tmp_path):
    assert bench.main(["traffic", "--models=resnet50", "--torchvision", f"--json={tmp_path / 'traffic.json'}"]) == 0
    paths = json.loads((tmp_path / "traffic.json").read_text())["results"][0]["paths"]
    moved = {name: sum(cost["bytes"] for cost in path["costs"].values()) for name, path in paths.items()}
    assert moved["ops.fuse"] < 1.1 * moved["fused"] < moved["torchvision"] / 1.9
    assert paths["ops.fuse"]["host_reads"] == 0


def test_resizing_on_the_device_adds_only_the_crops_extra_bytes_and_their_table(small_resnext):
    plain, resizing = (count_step(SMALL, crop_side=side) for side in (None, 40))
    assert (resizing.total().launches, resizing.host_reads) == (plain.total().launches, 0)
    assert resizing.total().bytes - plain.total().bytes == SMALL.batch_size * (3 * (40**2 - 32**2) + 5 * 8)


def test_a_convolutions_backward_is_two_passes_and_partial_sums_count_both_ways(small_resnext):
    plain = count_step(SMALL).total()

    def cost_of(work):
        def alter(train_step):
            train_step.model.fc.register_forward_hook(lambda *_: work() and None)

        extra = count_step(SMALL, alter=alter).total()
        return extra.bytes - plain.bytes, extra.launches - plain.launches

    x, grad, weight = (
        torch.empty(shape, dtype=torch.half, device="meta", memory_format=torch.channels_last)
        for shape in ([4, 16, 8, 8], [4, 32, 8, 8], [32, 16, 1, 1])
    )
    settings = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False])
    stock = cost_of(lambda: torch.ops.aten.convolution_backward(grad, x, weight, *settings))
    assert stock == (2 * (grad.nbytes + x.nbytes + weight.nbytes), 2)

    from halfstep.ops.kernels.pointwise import weight_gradient

    ours = cost_of(lambda: [weight_gradient(grad, x, Tiles(128, 128, 64, 8, 3))])
    assert ours == (grad.nbytes + x.nbytes + (2 * 4 + 1) * 4 * weight.numel(), 2)  # four spans of 64 rows


@pytest.mark.usefixtures("small_resnet")
class TestPlantedFaults:
    def test_each_kind_of_host_read_is_counted_once(self):
        def read_a_logit(_module, _inputs, logits):
            times = {torch.Tensor.item: 1, torch.Tensor.tolist: 3, torch.Tensor.cpu: 9, bool: 27}  # no two sums alike
            for read, count in times.items():
                for _ in range(count):
                    read(logits.detach()[0, 0])

        traffic = count_step(SMALL, alter=lambda train_step: train_step.model.fc.register_forward_hook(read_a_logit))
        assert traffic.host_reads == 1 + 3 + 9 + 27

    def test_an_extra_pass_is_counted_to_the_byte(self):
        def copy_the_output(_module, _inputs, output):
            output.detach().clone()

        def plant(train_step):
            train_step.model.conv1.register_forward_hook(copy_the_output)

        plain = count_step(SMALL, "ops.conv=reference").total()  # a hook would unfuse the layer
        planted = count_step(SMALL, "ops.conv=reference", alter=plant)
        assert planted.total().bytes - plain.bytes == 2 * (4 * 8 * 16 * 16) * 2  # read and written, in fp16
        assert planted.total().launches - plain.launches == 1

    def test_the_optimizer_traffic_includes_the_tensors_in_its_pointer_tables(self):
        train_steps = []
        cost = count_step(SMALL, alter=train_steps.append).costs[OPTIMIZER]
        weights = sum(parameter.nbytes for parameter in train_steps[0].model.parameters())
        assert cost.launches == 3 + 1  # the step, and the count of skips in a row
        assert cost.bytes == pytest.approx(6 * weights, rel=0.01)  # gradients read twice; the rest read and written

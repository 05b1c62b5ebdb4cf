import json

import pytest
import torch

from scripts import bench
from scripts.bench.traffic_counter import LAYERS, OPTIMIZER, count_step
from scripts.bench.workload import Workload

pytest.importorskip("triton")

SMALL = Workload("resnet18", "fp16", 4, 32)


def test_resnet50_meets_its_budget_and_stock_gives_the_known_count(tmp_path, capsys):
    assert bench.main(["traffic", "--models", "resnet50", "--json", str(tmp_path / "traffic.json")]) == 0
    (result,) = json.loads((tmp_path / "traffic.json").read_text())["results"]
    stock, fused = (
        {category: cost["bytes"] / 256e6 for category, cost in result["paths"][path]["costs"].items()}
        for path in ("reference", "fused")
    )
    assert [round(stock[layer]) for layer in LAYERS] == [109, 178, 96, 67, 9]
    assert stock["convolutions"] + stock["batch norm"] < sum(fused.values()) <= 345
    assert [result["paths"][path]["host_reads"] for path in ("reference", "fused")] == [1, 0]
    assert f"{sum(fused.values()):.1f}" in capsys.readouterr().out


@pytest.mark.usefixtures("small_resnet")
class TestPlantedFaults:
    @pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool])
    def test_a_host_read_is_counted(self, read):
        def read_a_logit(_module, _inputs, logits):
            read(logits.detach()[0, 0])

        assert (
            count_step(SMALL, alter=lambda learner: learner.model.fc.register_forward_hook(read_a_logit)).host_reads
            == 1
        )

    def test_an_extra_pass_is_counted_to_the_byte(self):
        def copy_the_output(_module, _inputs, output):
            output.detach().clone()

        plain = count_step(SMALL).total()
        planted = count_step(SMALL, alter=lambda learner: learner.model.conv1.register_forward_hook(copy_the_output))
        assert planted.total().bytes - plain.bytes == 2 * (4 * 8 * 16 * 16) * 2  # read and written, in fp16
        assert planted.total().launches - plain.launches == 1

    def test_the_optimizer_is_charged_for_what_its_tables_point_at(self):
        learners = []
        cost = count_step(SMALL, alter=learners.append).costs[OPTIMIZER]
        weights = sum(parameter.nbytes for parameter in learners[0].model.parameters())
        assert cost.launches == 3 + 1  # the step, and the count of skips in a row
        assert cost.bytes == pytest.approx(6 * weights, rel=0.01)  # gradients twice; weights and momentum both ways

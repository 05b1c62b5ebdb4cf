"""The other commands, on a dry card. Their times are made up, so only their failures mean anything."""

import json

import pytest

pytestmark = pytest.mark.sweep


def test_bench_ops_graphs_every_stock_rival(card, tmp_path):
    few_weights = """
        from halfstep.scripts.bench import op_cases
        op_cases.resnet50_shapes = lambda: [(8, 4), (8,)]
    """
    quick = ["--no-compile", "--rounds=1", "--turn-seconds=0", "--classes=20", "--elements=1000", "--images=2"]
    card.run("bench", "ops", *quick, "--json=ops.json", code=few_weights, dry=True)
    results = json.loads((tmp_path / "ops.json").read_text())["results"]
    assert [row for result in results for row in result["rows"] if row["outcome"].get("failed")] == []
    (adamw,) = (result for result in results if result["op"] == "adamw")
    assert sum(row["mode"] == "graphed" and "median" in row["outcome"] for row in adamw["rows"]) == 2


@pytest.mark.parametrize("check", ["graph", "no-sync"])
def test_the_doctors_checks_pass(card, check):
    small = f"""
        from halfstep.scripts.doctor import checks
        checks._workload = lambda device: checks.Workload("resnet18", "fp16", 4, 32)
        raise SystemExit(checks.main("{check}", "cuda"))
    """
    assert card.run(code=small, network="basic").stdout.strip()

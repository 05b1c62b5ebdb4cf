"""The other commands, on a dry card. Their times are made up, so only their failures mean anything."""

import json

import pytest

pytestmark = pytest.mark.sweep


def test_bench_ops_graphs_every_stock_rival(card, tmp_path):
    few_weights = """
        from halfstep.scripts.bench import op_cases
        op_cases.resnet50_shapes = lambda: [(8, 4), (8,)]
    """
    quick = ["--no-compile", "--rounds=2", "--turn-seconds=0", "--classes=20", "--elements=1000", "--images=2"]
    card.run("bench", "ops", *quick, "--json=ops.json", code=few_weights, dry=True)
    results = json.loads((tmp_path / "ops.json").read_text())["results"]
    assert [row for result in results for row in result["rows"] if row["outcome"].get("failed")] == []
    (adamw,) = (result for result in results if result["op"] == "adamw")
    assert sum(row["mode"] == "graphed" and "median" in row["outcome"] for row in adamw["rows"]) == 2


def test_bench_recipe_takes_the_route_that_a_run_would(card, on_cuda, tmp_path):
    settings = ["sprint", *on_cuda[:-2], "audit.at_start=false", "ops.conv=reference", "eval.every_epochs=1"]
    settings += ["data.workers=1", "train.accumulate=auto", "--steps=1", "--json=recipe.json"]
    card.run("bench", "recipe", *settings, network="basic", dry=True)
    (result,) = json.loads((tmp_path / "recipe.json").read_text())["results"]
    assert (result["cuda_graph"], result["accumulate"]) == (True, 1)
    assert "kept on the card" in result["validation_cache"]


def test_the_doctor_finds_no_wait_for_the_card(card):
    small = """
        from halfstep.scripts.doctor import checks
        checks._workload = lambda device: checks.Workload("resnet18", "fp16", 4, 32)
        raise SystemExit(checks.main("no-sync", "cuda"))
    """
    assert "neither an eager nor a replayed step waits" in card.run(code=small, network="resnext", dry=True).stdout

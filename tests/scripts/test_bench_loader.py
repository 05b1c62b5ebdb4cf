import json

from halfstep.scripts.bench import main


def test_each_route_is_timed_against_torchvision(photos, tmp_path, capsys):
    sizes = ["--image-size=16", "--batch-size=8", "--max-short-side=24", "--rounds=2"]
    assert main(["loader", str(photos / "train"), *sizes, f"--json={tmp_path / 'report.json'}"]) == 0
    stock, _dali, *ours = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [row["route"] for row in ours] == ["halfstep, original files", "halfstep, shards at 24 px"]
    for row in ours:
        assert abs(row["against_torchvision"] * stock["images_per_second"] / row["images_per_second"] - 1) < 1e-9
    assert "on one core" in " ".join(capsys.readouterr().out.split())

import csv
import json
import shutil
import statistics

import pytest
import torch
import yaml
from PIL import Image

from halfstep.engine.runtime.errors import UserError
from halfstep.models.resnet import ARCHITECTURES
from halfstep.scripts import compare
from tests.scripts.studies import BASELINE, CANDIDATE
from tests.support.runs import ROOT, SMALL_RESNET, checkpoint_of, finish, metrics_of, result_of, start, train

FROM_THE_STUDY = {
    "a_stock": f"{BASELINE}/seed_7",
    "b_fused/0": f"{CANDIDATE}/seed_7",
    "b_fused/1": f"{CANDIDATE}/seed_8",
}
RUNS = [*FROM_THE_STUDY, "c_larger"]


@pytest.fixture(scope="module")
def runs(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, source in FROM_THE_STUDY.items():
        shutil.copytree(study.folder / source, folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNET)
        train(*study.overrides, f"run.dir='{folder}/c_larger'", "seed=7", "train.batch_size=24", "optim.momentum=0.5")
    return folder


@pytest.fixture
def compared(tmp_path, capsys):
    """Runs the command, and gives its list, the table's lines split into cells, and its warnings."""

    def run(*arguments):
        capsys.readouterr()
        assert compare.main([*map(str, arguments), "--json", str(tmp_path / "out.json")]) == 0
        out, err = capsys.readouterr()
        cells = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in out.splitlines()]
        return json.loads((tmp_path / "out.json").read_text()), cells, err

    return run


def test_a_row_has_the_runs_figures_and_only_the_settings_that_were_chosen_to_differ(runs, compared):
    rows, (header, *lines), warnings = compared(runs)
    results = [result_of(runs / name) for name in RUNS]
    assert [row["run"] for row in rows] == [str(runs / name) for name in RUNS]
    for key in ("top1", "best_top1", "ips", "train_seconds", "skipped_steps"):
        assert [row[key] for row in rows] == [result[key] for result in results]
    assert [row["speedup"] for row in rows] == pytest.approx([each["ips"] / results[0]["ips"] for each in results])
    assert rows[0]["peak_memory"] == max(line.get("perf/peak_memory", 0) for line in metrics_of(runs / "a_stock"))
    # Not the six keys under `ops`, nor the rate that follows the batch.
    assert rows[3]["settings"] == {"ops": "fused", "train.batch_size": 24, "optim.momentum": 0.5}
    assert warnings == ""

    stock, seeds, _ = (dict(zip(header, line, strict=True)) for line in lines[:3])
    rates = [result["ips"] for result in results[1:3]]
    assert (stock["ops"], stock["speed-up"], stock["top-1"]) == ("reference", "1.00×", f"{results[0]['top1']:.2f}")
    assert (seeds["run"], seeds["seed"]) == (f"{runs}/b_fused/{{0,1}}", "7,8")
    assert seeds["images/s"] == f"{statistics.mean(rates):,.1f} ± {statistics.stdev(rates):,.1f}"


def test_runs_under_way_stand_alone_even_with_a_half_written_line_or_nothing_logged(runs, tmp_path, compared):
    young, younger = (shutil.copytree(runs / "b_fused/1", tmp_path / name) for name in ("young", "younger"))
    lines = (young / "metrics.jsonl").read_text().splitlines(keepends=True)
    first = next(place for place, line in enumerate(lines) if "val/top1" in line)
    (young / "metrics.jsonl").write_text("".join(lines[: first + 1]) + lines[first + 1][:30])
    for path in (young / "result.json", younger / "result.json", younger / "metrics.jsonl", *younger.glob("*/*.pt")):
        path.unlink()
    rows, (_, *table), _ = compared(runs / "b_fused/0", young, younger)
    assert [(row["finished"], row["epochs"]) for row in rows] == [(True, 8), (False, 1), (False, 0)]
    assert [row["top1"] for row in rows[1:]] == [json.loads(lines[first])["val/top1"], None]
    assert [line[2] for line in table] == ["8", "1 of 8, unfinished", "0 of 8, unfinished"]


def test_other_data_and_other_hardware_are_warned_of(runs, tmp_path, compared):
    other = shutil.copytree(runs / "b_fused/1", tmp_path / "data")  # as many images, but not the same
    torch.save(checkpoint_of(other) | {"val_fingerprint": "other"}, other / "checkpoints" / "last.pt")
    assert (
        "scored on different data, so their top-1 cannot be compared (other names)"
        in compared(runs / "b_fused/0", other)[2]
    )

    moved = shutil.copytree(runs / "b_fused/1", tmp_path / "card")
    (moved / "result.json").write_text(json.dumps(result_of(moved) | {"hardware": "8 × H100"}))
    _, table, warnings = compared(runs / "b_fused/0", moved)
    assert "were timed on different hardware" in warnings
    assert "against 8 × H100" in warnings
    assert "different data" not in warnings
    assert len(table) == 1 + 2  # and they are not averaged


def test_a_run_that_switched_ops_is_not_one_more_seed(runs, switched, compared):
    _, table, warnings = compared(runs / "b_fused/0", switched)
    assert (len(table), "switched changed its ops" in warnings) == (1 + 2, True)


def test_torch_is_loaded_only_for_a_checkpoint(runs):
    code = (
        "import pathlib, sys; from halfstep.scripts import compare, runs\n"
        "run = runs.Run(pathlib.Path(sys.argv[1]))\n"
        "print(run.seed, run.result['steps'], len(run.curve('val/top1')), 'torch' in sys.modules)"
    )
    assert finish(start("-c", code, runs / "a_stock", cwd=ROOT)).stdout == "7 32 8 False\n"


def test_a_folder_without_runs_is_an_error_and_a_damaged_run_is_named(runs, tmp_path, compared):
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UserError, match=f"there is no run in {path}"):
            compare.main([str(path)])
    damaged = shutil.copytree(runs / "a_stock", tmp_path / "damaged")
    (damaged / "config.yaml").write_text("model: [")
    rows, _, warnings = compared(runs / "a_stock", damaged)
    assert len(rows) == 1
    assert f"left out: the files in {damaged} are damaged" in warnings
    with pytest.raises(UserError, match="none of these runs can be read"):
        compare.main([str(damaged)])


def test_names_stay_text_in_every_output(runs, tmp_path, monkeypatch, compared):
    monkeypatch.chdir(tmp_path)
    name = "=HYPERLINK(1)|`[red]<b>$\\frac$\x1b[2J"
    config = yaml.safe_load((shutil.copytree(runs / "a_stock", tmp_path / name) / "config.yaml").read_text())
    config["data"]["root"] = "@root|<i>"
    (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(config))
    rows, table, _ = compared(name, runs / "a_stock", "--csv=a.csv", "--markdown=a.md", "--plot=a.png")
    spelt = name.replace("\x1b", "\\x1b")
    assert (rows[0]["run"], table[1][:2]) == (name, [spelt, "@root|<i>"])
    with open("a.csv", newline="") as file:
        assert list(csv.reader(file))[1][:2] == [f"'{spelt}", "'@root|<i>"]
    escaped = spelt.replace("|", "\\|")
    assert (tmp_path / "a.md").read_text().splitlines()[2].startswith(f"| `` {escaped} `` | `@root\\|<i>` |")
    assert Image.open("a.png").width > 1000

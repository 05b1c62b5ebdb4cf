import csv
import json
import os
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch
import torch.utils.serialization
import yaml
from omegaconf import OmegaConf
from PIL import Image

from halfstep.engine.runtime.errors import UserError
from halfstep.models.resnet import ARCHITECTURES
from halfstep.scripts import compare
from halfstep.scripts.runs import Run
from tests.scripts.studies import BASELINE, CANDIDATE
from tests.support.evaluations import evaluate, rows_of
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
def compared(tmp_path, capsys, monkeypatch):
    """Runs the command, and gives its list, the table's lines split into cells, and its warnings."""
    monkeypatch.setenv("COLUMNS", "1000")

    def run(*arguments):
        capsys.readouterr()
        assert compare.main([*map(str, arguments), "--json", str(tmp_path / "out.json")]) == 0
        out, err = capsys.readouterr()
        cells = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in out.splitlines()]
        return json.loads((tmp_path / "out.json").read_text()), cells, err

    return run


def variant(source, folder, settings=None, **result):
    """A copy of a run, as if it had had these settings and this result."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.pt", "events.*"))
    config = OmegaConf.load(folder / "config.yaml")
    for key, value in (settings or {}).items():
        OmegaConf.update(config, key, value)
    OmegaConf.save(config, folder / "config.yaml")
    (folder / "result.json").write_text(json.dumps(result_of(folder) | result))
    return folder


def speedups(rows):
    return {Path(row["run"]).name: row["speedup"] for row in rows}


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
    assert (stock["ops"], stock["speed-up"], stock["top-1"]) == ("reference", "baseline", f"{results[0]['top1']:.2f}")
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
    assert [line[2] for line in table[:3]] == ["8", "1 of 8, unfinished", "0 of 8, unfinished"]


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
    assert [line[0] for line in table[1:3]] == [str(runs / "b_fused/0"), str(moved)]  # and they are not averaged


def test_a_run_that_switched_ops_is_not_one_more_seed(runs, switched, compared):
    _, table, warnings = compared(runs / "b_fused/0", switched)
    assert [line[0] for line in table[1:3]] == [str(runs / "b_fused/0"), str(switched)]
    assert "switched changed its ops" in warnings


def test_speed_is_measured_against_the_reference_or_the_chosen_run(runs, tmp_path, compared):
    fused = variant(runs / "b_fused/0", tmp_path / "fused", ips=300)
    stock = variant(runs / "a_stock", tmp_path / "stock", ips=100)
    rows, (header, *lines), _ = compared(fused, stock)
    assert speedups(rows) == {"fused": 3, "stock": 1}
    assert [(row["baseline"], row["is_baseline"]) for row in rows] == [(str(stock), False), (str(stock), True)]
    assert [line[header.index("speed-up")] for line in lines] == ["3.00×", "baseline"]
    for paths in ([fused, stock], [stock]):
        assert speedups(compared(*paths, "--baseline", fused)[0]) == {"fused": 1, "stock": 1 / 3}

    with pytest.raises(UserError, match="holds runs that do not share a row"):
        compared(fused, "--baseline", tmp_path)
    with pytest.raises(UserError, match=r"there is no run in nowhere\. --baseline takes"):
        compared(fused, "--baseline=nowhere")


def test_without_a_reference_run_there_is_no_speedup(runs, compared):
    rows, (header, *_, note), _ = compared(runs / "b_fused", runs / "c_larger")
    assert [row["speedup"] for row in rows] == [None] * 3
    assert "speed-up" not in header
    assert "--baseline RUN" in note[0]


def test_each_of_several_reference_runs_stands_for_its_own_settings(runs, tmp_path, compared):
    for name, source, momentum, ips in [
        ("stock_a", "a_stock", 0.9, 100),
        ("stock_b", "a_stock", 0.5, 50),
        ("fused_a", "b_fused/0", 0.9, 200),
        ("fused_b", "b_fused/0", 0.5, 200),
        ("fused_c", "b_fused/0", 0.7, 200),
    ]:
        variant(runs / source, tmp_path / name, {"optim.momentum": momentum}, ips=ips)
    rows, (*_, note), _ = compared(tmp_path)
    assert speedups(rows) == {"stock_a": 1, "stock_b": 1, "fused_a": 2, "fused_b": 4, "fused_c": None}
    assert "whose settings none of the reference runs has" in note[0]


@pytest.mark.parametrize("other", [{"data.image_size": 64}, {"model.name": "resnet50"}])
def test_a_reference_run_stands_only_for_rows_that_do_the_same_work(runs, tmp_path, compared, other):
    variant(runs / "b_fused/0", tmp_path / "fused", {"data.root": "elsewhere", "device": "auto"}, ips=200)
    larger = variant(runs / "a_stock", tmp_path / "larger", other, ips=10)
    assert speedups(compared(tmp_path)[0]) == {"fused": None, "larger": 1}
    assert speedups(compared(tmp_path, "--baseline", larger)[0]) == {"fused": 20, "larger": 1}
    variant(runs / "a_stock", tmp_path / "stock", ips=100)
    variant(runs / "a_stock", tmp_path / "swept", {"optim.momentum": 0.1}, ips=50)
    assert speedups(compared(tmp_path)[0]) == {"fused": 2, "larger": None, "stock": 1, "swept": None}


def test_a_reference_run_on_the_rows_own_copy_of_the_data_comes_first(runs, tmp_path, compared):
    variant(runs / "a_stock", tmp_path / "a_folder", ips=50)
    variant(runs / "a_stock", tmp_path / "b_pack", {"data.root": "pack"}, ips=100)
    variant(runs / "b_fused/0", tmp_path / "fused", {"data.root": "pack"}, ips=200)
    assert speedups(compared(tmp_path)[0])["fused"] == 2


def test_runs_with_other_workers_get_a_column_and_rows_of_their_own(runs, tmp_path, compared):
    other = variant(runs / "b_fused/1", tmp_path / "other", {"data.workers": 7})
    _, (header, *lines), _ = compared(runs / "b_fused/0", other)
    assert [line[header.index("data.workers")] for line in lines[:2]] == ["0", "7"]


def test_an_output_goes_through_a_link_and_replaces_nothing_but_a_file(runs, tmp_path):
    (tmp_path / "link.json").symlink_to("table.json")
    compare.main([str(runs / "a_stock"), f"--json={tmp_path}/link.json"])
    assert len(json.loads((tmp_path / "table.json").read_text())) == 1
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit):
        compare.main([str(runs / "a_stock"), f"--json={tmp_path}/pipe"])
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("elsewhere", "column", "cell"),
    [({"hardware": "1 × H100"}, "hardware", "H100"), ({"hardware": "8 × A100", "ranks": 8}, "ranks", "8")],
)
def test_other_hardware_is_shown_and_gets_no_speedup(runs, tmp_path, compared, elsewhere, column, cell):
    stock = variant(runs / "a_stock", tmp_path / "stock", ips=100, hardware="1 × A100")
    variant(runs / "b_fused/0", tmp_path / "here", ips=200, hardware="1 × A100")
    variant(runs / "b_fused/0", tmp_path / "there", ips=700, **elsewhere)
    for choice in ([], ["--baseline", stock]):
        rows, (header, *lines), _ = compared(
            tmp_path, *choice, f"--csv={tmp_path}/a.csv", f"--markdown={tmp_path}/a.md"
        )
        assert speedups(rows) == {"here": 2, "stock": 1, "there": None}
    assert {"ranks", "hardware"} & set(header) == {column}
    assert [lines[2][header.index(heading)] for heading in (column, "speed-up")] == [cell, "-"]
    assert [row["speedup"] for row in rows_of(tmp_path / "a.csv")] == ["2.0", "1.0", ""]
    assert "| 700.0 | - |" in (tmp_path / "a.md").read_text()


def test_a_narrow_terminal_loses_no_figure(runs, compared, monkeypatch, capsys):
    _, (header, *lines), _ = compared(runs)
    monkeypatch.setenv("COLUMNS", "40")
    compare.main([str(runs)])
    narrow = capsys.readouterr().out
    assert max(map(len, narrow.splitlines())) <= 40
    shown = {}  # each row's cells, from all the blocks
    for number, *cells in (re.split(r"\s\s+", line.strip()) for line in narrow.splitlines()):
        shown.setdefault(number, []).extend(cells)
    for number, line in zip("#123", [header, *lines], strict=False):
        assert shown[number][1:] == line[1:]  # a name may be folded


def test_evaluations_get_a_table_of_their_own(runs, tmp_path, compared, small_resnet):
    results = [evaluate(runs / "a_stock", tmp_path / str(size), f"data.eval_size={size}") for size in (24, 40)]
    rows, lines, warnings = compared(tmp_path, runs / "a_stock", f"--csv={tmp_path}/a.csv", f"--plot={tmp_path}/a.png")
    assert [row["mode"] for row in rows] == ["train", "eval", "eval"]
    for key in ("top1", "top5", "loss", "val_images"):
        assert [row[key] for row in rows[1:]] == [result[key] for result in results]
    assert [row["data.eval_size"] for row in rows_of(tmp_path / "a.csv")] == ["", "24", "40"]
    last = dict(zip(lines[-3], lines[-1], strict=True))
    assert (last["evaluation"], last["data.eval_size"]) == (str(tmp_path / "40"), "40")
    assert "top-5" not in last  # of three classes
    assert (last["loss"], warnings) == (f"{results[1]['loss']:.3f}", "")

    (tmp_path / "40" / "result.json").unlink()
    assert f"left out: the evaluation in {tmp_path / '40'} has not finished" in compared(tmp_path)[2]


def test_evaluations_differ_only_in_what_they_read_and_other_images_are_warned_of(
    runs, root, tmp_path, compared, small_resnet
):
    evaluate(runs / "a_stock", tmp_path / "evals/own", "optim.lr=3")
    (root / "val/red/red0.jpg").rename(root / "val/red/other.jpg")
    evaluate(runs / "a_stock", tmp_path / "evals/renamed", f"data.root='{root}'")
    rows, _, warnings = compared(tmp_path / "evals")
    assert [list(row["settings"]) for row in rows] == [["data.root"]] * 2
    assert "cannot be compared (other names)" in warnings


def test_the_command_imports_nothing_heavy(runs):
    log = finish(start("-X", "importtime", ROOT / "__main__.py", "compare", runs / "a_stock"))
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "baseline" in log.stdout
    assert "hydra" in imported
    assert not imported & {"torch", "tensorboard", "matplotlib", "scipy", "numpy"}


def test_a_checkpoints_metadata_is_read_as_torch_reads_it_and_runs_no_code(runs, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    saved, metadata = checkpoint_of(runs / "a_stock"), Run(runs / "a_stock").metadata
    assert {"config", "classes", "hardware"} <= metadata.keys()
    assert metadata == {key: saved[key] for key in metadata}
    (tmp_path / "checkpoints").mkdir()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(saved | {"trap": Trap()}, tmp_path / "checkpoints" / "last.pt")
    assert Run(tmp_path).metadata == metadata
    assert not (tmp_path / "sprung").exists()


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

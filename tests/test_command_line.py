"""The product as users start it: real processes, torchrun, and an installed wheel."""

import os
import pty
import re
import shutil
import site
import subprocess
import sys
import time
import zipfile

import pytest
import torch

from halfstep.__main__ import __version__
from halfstep.engine.config.cli import load_config
from halfstep.engine.job import start_job
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.training.run import dry_run
from tests.support.runs import (
    ROOT,
    checkpoint_of,
    finish,
    free_port,
    halfstep,
    metrics_of,
    result_of,
    small_resnet_site,
    start,
    train,
)

AS_ON_PYTHON_3_14 = """
import argparse
Parser, add = argparse.ArgumentParser, argparse.ArgumentParser.add_argument
Parser._check_help = lambda _, action: "%" in (action.help or "")
Parser.add_argument = lambda self, *names, **options: self._check_help(add(self, *names, **options))
"""


def test_hydras_parser_is_built_where_argparse_checks_help_texts(tmp_path):
    site = small_resnet_site(tmp_path / "site", AS_ON_PYTHON_3_14)
    assert "seed: 7" in finish(start(ROOT / "train.py", "seed=7", "--cfg=job", env={"PYTHONPATH": site})).stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train.epoch=3", "Did you mean train.epochs"),
        ("seed=1,2", "--multirun"),
        ("--multirun seed=1,x", "seed"),
        ("data=folder data.root=nowhere", "nowhere is not a folder"),
        ("model=null", "there is no model=null"),
        ("--config-dir . --config-name tabs", 'tabs.yaml", line 2, column 1. Indent with spaces'),
        ("--config-dir . --config-name windows", "a config file as YAML: it is not UTF-8"),
        ("--multirun seed=1,2 run.dir=.", "multirun.yaml, which is not halfstep's"),
        ("--multirun seed=1,2 run.dir=tabs.yaml/runs", "cannot create tabs.yaml/runs: Not a directory"),
    ],
)
def test_a_mistake_ends_in_one_line(arguments, expected, tmp_path):
    for name, text in {"tabs": "train:\n\tepochs: 2", "windows": "# für", "multirun": "mine: 1"}.items():
        (tmp_path / f"{name}.yaml").write_text(text, "cp1252")
    (line,) = halfstep(*arguments.split(), code=1, cwd=tmp_path).stderr.splitlines()
    assert expected in line


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
@pytest.mark.sweep
def test_a_sweep_names_its_jobs_outlives_one_that_diverges_and_ends_with_the_table(
    tiny, tmp_path, small_resnet_everywhere, launcher
):
    settings = [*tiny, "precision=fp32", "train.max_steps=3", f"hydra/launcher={launcher}"]
    sweep = ["--multirun", *settings, "optim.lr=1e30,0.01", "ops=fused,reference"]
    ended = finish(start(ROOT / "train.py", *sweep, cwd=tmp_path), code=1)
    run = tmp_path / "run"
    assert [result_of(run / job)["backends"]["loss"] for job in "23"] == ["portable", "reference"]
    names = [f"optim.lr={lr},ops={ops}" for lr in ("1e+30", "0.01") for ops in ("fused", "reference")]
    boards = sorted(str(path.parent.relative_to(run)) for path in run.rglob("events.out*"))
    assert boards == [f"{job}/{name}" for job, name in enumerate(names)]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert not list(run.glob(".sweep*"))
    assert f"job 1 ({names[1]}) failed: training has diverged" in ended.stderr
    table = f"\n{ended.stdout}".rpartition("\n\n")[2]  # under submitit no job's output comes before it
    header, *rows = (line.split() for line in table.splitlines())
    assert header[:3] == ["run", "ops", "optim.lr"]
    assert rows[3][:5] == [str(run / "3"), "reference", "0.01", "0.75", f"{result_of(run / '3')['top1']:.2f}"]
    assert "\x1b" not in ended.stdout


@pytest.mark.sweep
def test_a_sweep_with_no_folder_under_torchrun_outlives_a_divergence_too(tiny, tmp_path):
    sweep = ["--multirun", *tiny[:-1], "precision=fp32", "train.max_steps=3", "optim.lr=1e30,0.01"]
    log = halfstep(*sweep, ranks=2, cwd=tmp_path, code=1).stdout
    (result,) = tmp_path.glob("runs/*_sweep/1/result.json")
    assert log.count("skipped\n") == 1
    *_, row = (line.split() for line in log.splitlines() if line.startswith("runs/"))
    assert row[:2] == [str(result.parent.relative_to(tmp_path)), "0.01"]


@pytest.mark.sweep
def test_a_sweep_of_evaluations_ends_in_their_table(tiny, tmp_path, small_resnet, small_resnet_everywhere):
    trained = tmp_path / "sweep" / "0"  # so that the first job has to take a subfolder
    train(*tiny, f"run.dir='{trained}'", "train.max_steps=1")
    sweep = ["--multirun", "mode=eval", "device=cpu", "data.workers=0", "model.weights=sweep/0", "data.eval_size=24,40"]
    log = finish(start(ROOT / "train.py", *sweep, "run.dir=sweep", cwd=tmp_path)).stdout
    header, *lines = (line.split() for line in log.splitlines()[-3:])
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    assert [(row["evaluation"], row["data.eval_size"]) for row in rows] == [("sweep/0/eval", "24"), ("sweep/1", "40")]
    assert rows[1]["loss"] == f"{result_of(tmp_path / 'sweep' / '1')['loss']:.3f}"


@pytest.mark.sweep
def test_a_saved_config_repeats_its_run_under_torchrun(tiny, tmp_path):
    halfstep(*tiny, "train.max_steps=2", ranks=2)
    log = halfstep(tmp_path / "run" / "config.yaml", "run.dir=again", ranks=2, cwd=tmp_path).stdout
    first, again = (checkpoint_of(tmp_path / name) for name in ("run", "again"))
    torch.testing.assert_close(again["model"], first["model"], rtol=0, atol=0)
    best = result_of(tmp_path / "again")["best_top1"]
    assert log.splitlines()[-1].endswith(f"The best top-1 is {best:.2f}%, in again/checkpoints/best.pt")


def test_a_dry_run_prints_the_header_of_the_real_one_and_writes_nothing(tiny, tmp_path, small_resnet, capsys):
    (tmp_path / "my.yaml").write_text("recipe: nvidia\n")
    environment = {"HALFSTEP_CACHE": str(tmp_path / "cache")}
    settings = [*tiny, "train.max_steps=1"]
    *header, last = halfstep("my.yaml", *settings, "--dry-run", cwd=tmp_path, env=environment).stdout.splitlines()
    assert [path.name for path in tmp_path.iterdir()] == ["my.yaml"]
    assert last == "Nothing was trained or written."
    train("recipe=nvidia", *settings)
    assert capsys.readouterr().out.splitlines()[: len(header)] == header
    dry_run(load_config(["recipe=nvidia", *tiny]))
    assert "resuming from step 1" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds a run with other settings"):
        dry_run(load_config(tiny))


@pytest.mark.sweep
def test_a_terminal_gets_a_bar_with_the_time_left(tiny, small_resnet_everywhere):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *tiny, "train.max_steps=2"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "140"}) as process:
        os.close(theirs)
        screen = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
    os.close(ours)
    assert process.returncode == 0
    assert "━" in screen
    assert "left" in screen


def test_two_jobs_in_one_second_get_two_folders(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    with start_job(load_config()) as first, start_job(load_config()) as second:
        folders = [job.claim_run_folder().name for job in (first, second)]
    assert folders == ["now_resnet50_fp16_fused", "now_resnet50_fp16_fused_2"]


def test_the_interpreter_runs_the_real_kernels(tiny, tmp_path, interpreted, small_resnet):
    result = train(*tiny, "train.max_steps=1")
    assert set(result["backends"].values()) == {"triton-interpreter"}
    assert result["skipped_steps"] == 0
    assert metrics_of(tmp_path / "run")[0]["train/loss"] == pytest.approx(1.1, abs=0.3)


@pytest.mark.sweep
def test_three_ranks_on_two_nodes_train_like_one_that_accumulates(tiny, tmp_path):
    """Accumulating gives BatchNorm the same small batches that the ranks have, so the weights must agree."""
    settings = [*tiny, "precision=fp32", "train.max_steps=3", "train.batch_size=48", "train.epochs=3"]
    cluster = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(
            *(ROOT / "train.py", *settings, "run.dir=null"),
            launcher=[*cluster, f"--node-rank={node}", f"--nproc-per-node={ranks}"],
            cwd=tmp_path,
        )
        for node, ranks in enumerate([2, 1])
    ]
    train(*settings, "train.accumulate=3")
    logs = [finish(node).stdout for node in nodes]
    assert "48 = 3 ranks × 1 accumulated × 16 images" in logs[0]
    (folder,) = (tmp_path / "runs").iterdir()
    assert result_of(folder)["val_images"] == 13  # although two of the ranks have none
    ranks, alone = checkpoint_of(folder)["model"], checkpoint_of(tmp_path / "run")["model"]
    for name in alone:
        if name.endswith(("weight", "bias")):
            torch.testing.assert_close(ranks[name], alone[name], rtol=1e-4, atol=1e-5)


def test_a_bare_import_in_a_checkout_gives_the_same_objects():
    program = "import ops, halfstep.ops; assert all(getattr(ops, n) is getattr(halfstep.ops, n) for n in ops.__all__)"
    finish(start("-c", program, cwd=ROOT))


IMPORT_EVERYTHING = """
import importlib, sys
import data, models
for name in sys.argv[1:]:
    importlib.import_module(name)
import data, models
assert (data.MINE, models.MINE) == (1, 1)
files = [each.__file__ for each in {*sys.modules.values()} if "site/halfstep/" in str(vars(each).get("__file__"))]
print(len(files), len({*files}))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy in `source`, and installed into `site`, both beside it."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    finish(start("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source))
    (wheel,) = tmp_path.glob("*.whl")
    finish(start("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel))
    return wheel


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "reference" / page).read_text(), re.DOTALL)


@pytest.mark.sweep
def test_the_docs_example_runs_from_the_wheel(wheel, photos, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    where = "\nimport halfstep.ops; print(halfstep.ops.__file__)"
    (tmp_path / "example.py").write_text(examples_in("python.md")[0] + where)
    log = finish(start("example.py", cwd=tmp_path, env={"PYTHONPATH": str(wheel.parent / "site")})).stdout.splitlines()
    assert log[-1].startswith(str(wheel.parent / "site"))
    result = result_of(tmp_path / "runs" / "convnext")
    assert (result["stopped_by"], float(log[-2])) == ("callback", result["top1"])
    assert result["top1"] > 90


@pytest.mark.sweep
def test_the_docs_mlflow_callback_fills_a_real_store(wheel, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    (tmp_path / "loggers.py").write_text(examples_in("python.md")[1])
    command = [wheel.parent / "site" / "bin" / "halfstep", *tiny, "callbacks=[loggers:MLflow]"]
    finish(start(*command, cwd=tmp_path, env={"PYTHONPATH": str(wheel.parent / "site")}))
    import mlflow

    store = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = store.search_runs(["0"])
    curve = [(line["step"], line["val/loss"]) for line in metrics_of(tmp_path / "run") if "val/loss" in line]
    assert [(point.step, point.value) for point in store.get_metric_history(run.info.run_id, "val/loss")] == curve
    assert (run.info.status, run.data.params["train.batch_size"]) == ("FINISHED", "12")
    assert [each.name for each in tmp_path.glob("mlruns/**/*.json")] == ["result.json"]


@pytest.mark.sweep
def test_every_wheel_module_imports_once_and_the_demo_trains_beside_same_named_user_modules(wheel):
    tmp_path, source = wheel.parent, wheel.parent / "source"
    packed = set(zipfile.ZipFile(wheel).namelist())
    wanted = [path.relative_to(source) for pattern in ("*.py", "*.yaml") for path in source.rglob(pattern)]
    assert {f"halfstep/{path}" for path in wanted if path.parts[0] not in ("tests", "build")} <= packed
    assert wheel.name.startswith(f"halfstep-{__version__}-")
    assert {name.split("/")[0] for name in packed if ".dist-info" not in name} == {"halfstep"}

    (home := tmp_path / "home" / "models").mkdir(parents=True)
    for own in (home / "__init__.py", home.with_name("data.py"), home.with_name("train.py")):
        own.write_text("MINE = 1")
    installed = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": home.parent}
    modules = [name[:-3].removesuffix("/__init__").replace("/", ".") for name in sorted(packed) if name.endswith(".py")]
    assert finish(start("-c", IMPORT_EVERYTHING, *modules, **installed)).stdout.split() == [str(len(modules))] * 2
    installed["env"]["PYTHONPATH"] += f":{home.parent}"  # as `python -m halfstep` has it
    demo = ["model=resnet18", "train.max_steps=1", "run.dir=demo"]
    finish(start(tmp_path / "site" / "bin" / "halfstep", *demo, **installed))
    assert result_of(home.with_name("demo"))["num_classes"] == 10


@pytest.mark.parametrize("command", ["train.py", ".", "-m halfstep"])
def test_a_checkout_runs_without_being_installed(command):
    # -S leaves out the hook of an editable install.
    libraries = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    answer = finish(start("-S", *command.split(), "--version", cwd=ROOT, env=libraries)).stdout
    assert answer == f"halfstep {__version__}\n"

"""Stopping a sweep, and Hydra's own settings for folders."""

import os
import re
import signal

import psutil
import pytest

from tests.support.runs import ROOT, checkpoint_of, finish, result_of, start, train, wait_for_step

pytestmark = [pytest.mark.usefixtures("small_resnet_everywhere"), pytest.mark.sweep]

JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
LONG = ["train.epochs=500", "log.every_steps=1"]


def both_training(sweep):
    """Each job logs its first step once."""
    wait_for_step(sweep, 1)
    return wait_for_step(sweep, 1).children()


@pytest.mark.parametrize("is_sweep", [False, True])
def test_the_advice_after_a_signal_resumes(tiny, tmp_path, is_sweep):
    command = [ROOT / "train.py", *["--multirun", "seed=0,1"] * is_sweep, *tiny[:-1], *LONG]
    job = start(*command, cwd=tmp_path)
    wait_for_step(job, 2).terminate()
    log = finish(job, code=143).stdout
    step, advice = re.search(r"at step (\d+), and saved.*\nTo resume, repeat the command with (\S+)\n$", log).groups()
    log = finish(start(*command, advice, "run.time_limit_minutes=1e-9", cwd=tmp_path)).stdout
    assert log.count(f"resuming from step {step}") == 1
    assert log.splitlines()[-1] == "To resume, repeat the command" + ("." if is_sweep else f" with {advice}")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_the_end_of_a_parallel_sweep_saves_its_jobs_and_starts_no_more(tiny, folder, stop):
    sweep = start(ROOT / "train.py", "--multirun", *tiny, *LONG, *JOBLIB, "seed=0,1,2")
    jobs = both_training(sweep)
    for process in [sweep, *jobs] if stop == signal.SIGINT else [sweep]:  # as a terminal does
        process.send_signal(stop)
    log = finish(sweep, code=-stop if stop == signal.SIGKILL else 128 + stop).stdout  # once the jobs have closed it
    assert sorted(map(int, re.findall(r"at step (\d+), and saved", log))) == sorted(
        checkpoint_of(folder / job)["step"] for job in "01"
    )
    assert not (folder / "2").exists()
    if stop != signal.SIGKILL:
        assert log.endswith("To resume, repeat the command.\n")
        assert not any(map(psutil.Process.is_running, jobs))


def test_a_killed_job_ends_no_other(tiny, folder):
    sweep = start(ROOT / "train.py", "--multirun", *tiny, "log.every_steps=1", *JOBLIB, "train.epochs=500,3,1")
    both_training(sweep)[0].kill()
    ended = finish(sweep, code=1)
    assert ended.stderr == "job 0 (train.epochs=500) failed: its process was killed, perhaps for memory\n"
    assert [result_of(folder / job)["steps"] for job in "12"] == [12, 4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("hydra.run.dir=out hydra.job.chdir=true", "out"),
        ("--multirun run.dir=out hydra.job.chdir=true", "out/0"),
        ("--multirun hydra.sweep.dir=out hydra.sweep.subdir=seed${seed} hydra.job.chdir=true", "out/seed0"),
    ],
)
def test_hydras_folder_gets_the_run_and_relative_inputs_are_found(tiny, root, tmp_path, options, expected):
    train(*tiny, "train.max_steps=1")
    (tmp_path / "mine.py").write_text("from halfstep.engine import Callback")
    inputs = [f"data.root={os.path.relpath(root, tmp_path)}", "model.weights=run", "callbacks=[mine:Callback]"]
    finish(start(ROOT / "train.py", *options.split(), *tiny[:-1], *inputs, "train.max_steps=2", cwd=tmp_path))
    assert result_of(tmp_path / expected)["steps"] == 2
    assert not (tmp_path / "runs").exists()

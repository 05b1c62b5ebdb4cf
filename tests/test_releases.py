"""What a release stored still opens. Each release is taken from git, and writes its own files."""

import io
import subprocess
import tarfile

import pytest
import torch

from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from tests.support.runs import ROOT, checkpoint_of, finish, result_of, start, tiny_run, train

RELEASES = ["9e5a3db"]


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


def test_a_released_run_evaluates_and_resumes_as_it_would_have(release, photos, tmp_path):
    settings = [*tiny_run(photos, "")[:-1], "deterministic=true", "data.image_size=40"]
    stops = ["train.max_steps=3,8", f"run.dir='{tmp_path}/runs'"]
    finish(start(release / "train.py", "--multirun", *settings, *stops, cwd=release))
    stopped, whole = tmp_path / "runs" / "0", tmp_path / "runs" / "1"

    overrides = ["mode=eval", f"model.weights='{stopped}/checkpoints/last.pt'", f"run.dir='{tmp_path}/eval'"]
    scored = evaluate(load_config(overrides), overrides)
    assert (scored["correct1"], scored["loss"]) == pytest.approx(
        [result_of(stopped)[key] for key in ("correct1", "loss")]
    )

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the release had, for the same order of sums
    try:
        resumed = train(*settings, f"run.dir='{stopped}'")
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(checkpoint_of(stopped)["model"], checkpoint_of(whole)["model"], rtol=0, atol=0)
    assert [setup["backends"] for setup in resumed["setups"]] == [resumed["backends"]]

"""A released run that scored copies and read deep images as their type's range resumes by its own command."""

import io
import subprocess
import tarfile

import pytest

from tests.support.deep import twins
from tests.support.evaluations import evaluate
from tests.support.layouts import write
from tests.support.runs import ROOT, checkpoint_of, finish, result_of, start, tiny_run, train


@pytest.mark.sweep
@pytest.mark.parametrize("release", ["9e5a3db", "1c7894b"])
def test_it_keeps_its_pixels_and_starts_its_best_again_without_the_copies(release, tmp_path):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    deep, run = twins()[1], tmp_path / "run"
    root = write(tmp_path / "data", deep | {"val/dark/copy.tif": deep["train/dark/0.tif"]})
    settings = [*tiny_run(root, run), "precision=fp32", "ops=reference"]
    finish(start(tmp_path / "release" / "train.py", *settings, "train.max_steps=1", cwd=tmp_path / "release"))
    assert result_of(run)["val_images"] == 7

    scored = evaluate(run, tmp_path / "eval", "ops=reference")
    assert (scored["val_images"], scored["preprocessing"]["value_range"]) == (6, None)
    resumed = train(*settings)
    assert (resumed["steps"], resumed["val_images"], resumed["copied_val_images"]) == (2, 6, 1)
    assert checkpoint_of(run)["config"]["data"]["value_range"] is None
    assert [checkpoint_of(run, name)["best"]["images"] for name in ("best-until-step-1", "best")] == [7, 6]

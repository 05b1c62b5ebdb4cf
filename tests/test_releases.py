"""What earlier releases stored still opens, and resumes by the command that began it. Each is taken from git."""

import io
import json
import subprocess
import tarfile
from operator import itemgetter

import pytest
import torch

from halfstep import engine
from halfstep.engine.config.cli import load_config
from halfstep.engine.config.overrides import with_files_read
from halfstep.engine.config.settings import flatten, settings_of
from halfstep.engine.evaluation import evaluate
from halfstep.scripts import compare
from tests.support.runs import ROOT, checkpoint_of, finish, result_of, start, tiny_run, train

FIRST = "9e5a3db"
RELEASES = [FIRST, "1c7894b"]


@pytest.fixture(params=RELEASES, scope="module")
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / request.param
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.mark.sample(FIRST)
def test_a_released_run_evaluates_and_resumes_as_it_would_have(release, photos, tmp_path):
    settings = [*tiny_run(photos, "")[:-1], "deterministic=true", "data.image_size=40"]
    stops = ["train.max_steps=3,8", f"run.dir='{tmp_path}/runs'"]
    emulated = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}  # the release used a CPU's own fp16, which sums otherwise
    finish(start(release / "train.py", "--multirun", *settings, *stops, cwd=release, env=emulated))
    stopped, whole = tmp_path / "runs" / "0", tmp_path / "runs" / "1"

    compare.main([str(tmp_path / "runs"), "--json", str(tmp_path / "rows.json")])
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["top1"], row["ips"]) for row in rows] == [
        itemgetter("top1", "ips")(result_of(f)) for f in (stopped, whole)
    ]
    assert (rows[1]["settings"], rows[1]["time_is_estimated"]) == ({"train.max_steps": 8}, release.name == FIRST)
    repeated = load_config(with_files_read([str(whole / "config.yaml")]))
    convs = "ops.conv=reference" if release.name == FIRST else "ops.conv=auto"
    assert settings_of(repeated) == settings_of(load_config([*settings, "train.max_steps=8", convs]))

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


@pytest.mark.sweep
@pytest.mark.parametrize("release", [FIRST], indirect=True)
def test_a_released_adamw_run_resumes_on_the_fused_optimizer(release, photos, tmp_path, capsys):
    settings = [*tiny_run(photos, "")[:-1], "recipe=finetune", "precision=fp32", "data.image_size=40"]
    stops = ["train.max_steps=3,5", f"run.dir='{tmp_path}/runs'"]
    finish(start(release / "train.py", "--multirun", *settings, *stops, cwd=release))
    stopped, whole = tmp_path / "runs" / "0", tmp_path / "runs" / "1"
    before = result_of(stopped)
    resumed = train(*settings, "train.max_steps=5", f"run.dir='{stopped}'")
    assert [setup["backends"]["optimizer"] for setup in resumed["setups"]] == ["reference", "portable"]
    ours, theirs = ([saved["model"], saved["optimizer"]["state"]] for saved in map(checkpoint_of, (stopped, whole)))
    torch.testing.assert_close(ours, theirs)
    assert resumed["train_seconds"] > 3 * 12 / before["ips"]
    assert "is estimated from its speed" in capsys.readouterr().out


@pytest.mark.sweep
def test_a_released_run_resumes_by_the_command_that_began_it(release, photos, tmp_path):
    """A time limit ends each start after one step. The fine-tuning is from random weights, which the releases took."""
    command = [*tiny_run(photos, tmp_path / "run"), "recipe=finetune", "run.time_limit_minutes=1e-9"]
    command += ["data.holdout=0.25", "ema.decay=0.9"]
    finish(start(release / "train.py", *command, cwd=release))
    began = flatten(checkpoint_of(tmp_path / "run")["config"])
    assert engine.train(command) is None
    resumed = checkpoint_of(tmp_path / "run")
    assert resumed["step"] == 2
    assert began.items() <= flatten(resumed["config"]).items()


OWN_PARTS = """
import sys
from torch import nn
from torchvision import datasets
from halfstep import engine

photos, *settings = sys.argv[1:]
sets = {f"{split}_set": datasets.ImageFolder(f"{photos}/{split}") for split in ("train", "val")}
engine.train(settings, model=nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 3)), **sets)
"""


@pytest.mark.sweep
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_released_run_of_the_users_own_parts_resumes_by_its_program(release, photos, tmp_path):
    settings = [each for each in tiny_run(photos, tmp_path) if not each.startswith(("data=", "data.root"))]
    for step, source in enumerate((release, ROOT), 1):
        finish(start("-c", OWN_PARTS, photos, *settings, "run.time_limit_minutes=1e-9", cwd=source))
        saved = checkpoint_of(tmp_path)
        assert (saved["step"], "inputs" in saved) == (step, source == ROOT)


@pytest.mark.sweep
def test_released_shards_train(release, photos, tmp_path):
    finish(start(release, "pack", photos, tmp_path / "shards", cwd=release))
    result = train(*tiny_run(tmp_path / "shards", tmp_path / "run"), "train.max_steps=1")
    assert (result["train_images"], result["val_images"], result["damaged_val_images"]) == (48, 13, 0)

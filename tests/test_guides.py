"""The commands and the Python of the README and the guides, run in order, on stand-in data and tiny networks."""

import contextlib
import csv
import json
import os
import re
import shlex
import shutil
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import timm
import torch
from torch.distributed.run import get_args_parser

from halfstep.__main__ import main
from halfstep.engine.config.overrides import key_of
from halfstep.models.resnet import ARCHITECTURES, Architecture
from tests.data.test_torchvision_sets import fashion_mnist
from tests.scripts.studies import train_in_this_process
from tests.support import layouts
from tests.support.runs import (
    COLOURS,
    ROOT,
    SMALL_RESNET,
    checkpoint_of,
    finish,
    free_port,
    result_of,
    small_resnet_site,
    start,
    tiny_run,
    train,
)
from tests.support.weights import random_state, timm_folder

GUIDES = ROOT / "docs" / "guides"
# Any other program fails the test. What these are given is still checked, in `Reader.check_arguments`.
NOT_RUN = ("make", "pip", "sbatch", "tensorboard")
RESNET18 = ARCHITECTURES["resnet18"]
ON_A_CPU = "device=cpu data.workers=0 precision.initial_scale=1024"
SMALL_FASHION = f"{ON_A_CPU} data.root=fashion train.batch_size=12"
SMALL_IMAGENET = f"{ON_A_CPU} model=resnet18 data.image_size=32 train.batch_size=4 train.epochs=2"


class Reader:
    """Follows a page in the current folder."""

    def __init__(self, patch, capsys):
        self.patch, self.capsys = patch, capsys
        self.names = {}  # of the page's Python
        self.printed = {}  # by command or block of Python, as the page has it

    def follow(self, page, added, replaced=None):
        """`added` has more arguments for halfstep's commands, and `replaced` has stand-ins for the page's words."""
        self.added = added
        for language, block in re.findall(r"^ *```(\w*)\n(.*?)```", page.read_text(), re.DOTALL | re.MULTILINE):
            assert language in ("sh", "python", "text"), f"{page.name} has a block that would not be run:\n{block}"
            if language == "python":
                exec(block, self.names)
                self.printed[block] = self.capsys.readouterr().out
            for command in block.replace("\\\n", "").splitlines() if language == "sh" else ():
                line = command
                for old, new in ({" /": " ", "=/": "="} | (replaced or {})).items():  # no path leaves the folder
                    line = line.replace(old, new)
                self.printed[command] = self.run(*shlex.split(line, comments=True))

    def output(self, part):
        (found,) = [printed for source, printed in self.printed.items() if part in source]
        return found

    def run(self, program, *arguments):
        if program in NOT_RUN:
            return self.check_arguments(program, arguments)
        return {"halfstep": self.halfstep, "torchrun": self.torchrun}[program](*arguments)

    def made_small(self, command, *arguments):
        added = self.added.get(command, "").split()
        overruled = {key_of(word) for word in added if "=" in word}
        kept = [word for word in arguments if key_of(word) not in overruled]
        # Hydra takes overrides only in one stretch.
        place = next((place for place, word in enumerate(kept) if "=" in word), len(kept))
        return [command, *kept[:place], *added, *kept[place:]]

    def halfstep(self, *arguments):
        self.patch.setattr(sys, "argv", ["halfstep", *self.made_small(*arguments)])
        try:
            main()
        except SystemExit as stop:
            is_inconclusive = arguments[0] == "parity" and stop.code == 4  # as so small a study is
            assert not stop.code or is_inconclusive, arguments  # noqa: PT017
        return self.capsys.readouterr().out

    def torchrun(self, *arguments):
        """One rank runs in this process."""
        options = get_args_parser().parse_args(arguments)
        assert (options.module, options.training_script) == (True, "halfstep")
        nodes = int(options.nnodes.partition(":")[0])
        if (nodes, options.nproc_per_node) == (1, "1"):
            return self.halfstep(*options.training_script_args)
        job = [ROOT / "train.py", *self.made_small(*options.training_script_args)]
        launcher = [*arguments[: arguments.index("-m")], "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        with contextlib.ExitStack() as stack:
            started = [start(*job, launcher=[*launcher, f"--node-rank={node}"]) for node in range(nodes)]
            for process in started:
                stack.callback(process.terminate)
            return "".join(finish(process).stdout for process in started)

    def check_arguments(self, program, arguments):
        if program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", arguments[-1])) <= set(extras)
        elif program == "sbatch":  # tests/scripts/test_slurm.py runs the script
            script, folder, *settings = arguments
            assert os.access(ROOT / script, os.X_OK)
            return self.halfstep("train", f"run.dir={folder}", *settings, "--dry-run")
        else:  # tests/engine/training/test_board.py opens TensorBoard
            assert arguments[0] == "--logdir"
            assert any(Path(arguments[1]).rglob("events.out.tfevents.*"))
        return ""


@pytest.fixture
def reader(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # so that these two are put back
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("resnet18", "resnet50"):
        monkeypatch.setitem(ARCHITECTURES, name, SMALL_RESNET)
    return Reader(monkeypatch, capsys)


@pytest.fixture
def imagenet(tmp_path):
    layouts.write(tmp_path / "data" / "imagenet", layouts.official_tars(layouts.DATA))


@pytest.fixture
def fashion(monkeypatch, tmp_path):
    fashion_mnist(tmp_path / "fashion", monkeypatch)
    monkeypatch.setitem(ARCHITECTURES, "resnet20", Architecture((1, 1, 1, 0), False, stem_width=8, small_stem=True))
    train_in_this_process(monkeypatch)


@pytest.fixture
def own_photos(root, tmp_path):
    shutil.copy(root / "val" / "red" / "red0.jpg", tmp_path / "new_photo.jpg")


def test_every_guide_has_a_test():
    assert [page.name for page in GUIDES.iterdir() if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


@pytest.mark.usefixtures("fashion")
def test_the_readme(reader):
    model, images = torch.nn.Linear(4, 10), torch.randn(8, 4)
    before = model(images).detach()
    reader.names |= {"model": model, "images": images, "labels": before.argmax(1)}
    added = {"train": f"{ON_A_CPU} train.max_steps=1", "parity": f"{SMALL_FASHION} --seeds=1 --skip-audit"}
    reader.follow(ROOT / "README.md", added)
    assert "ops    all reference (stock PyTorch)" in reader.output("ops=reference")
    assert "\nverdict " in reader.output("parity")
    assert (reader.names["top1"], reader.names["top5"]) == (1, 1)
    assert not torch.equal(model(images), before)


def test_getting_started(reader):
    reader.follow(ROOT / "docs" / "getting-started.md", {"train": f"{ON_A_CPU} train.max_steps=2"})
    assert "With no GPU" in reader.output("doctor")
    assert "ops    all fused (portable form), except conv: reference" in reader.printed["halfstep train"]
    assert "over 10 epochs" in reader.output("--dry-run")
    (demo,) = Path("runs").glob("*_resnet*")
    assert (result_of(demo)["train_images"], result_of(demo)["val_images"]) == (1280, 320)


@pytest.mark.usefixtures("imagenet")
def test_imagenet(reader):
    added = {"train": SMALL_IMAGENET, "pack": "--workers 1", "check-data": "--workers 1"}
    reader.follow(GUIDES / "imagenet.md", added, {"per-node=8": "per-node=1"})
    assert "25 images in 3 classes, 0 bad" in reader.output("check-data")
    assert "packed shards shrunk to 160 and 256 px" in reader.output("recipe=sprint")
    for recipe in ("sprint", "paddle"):
        saved = checkpoint_of(Path("runs", recipe), "best")
        assert (saved["config"]["recipe"]["name"], saved["classes"]) == (recipe, layouts.SYNSETS)
        assert f"\nruns/{recipe} " in reader.output("compare")


@pytest.mark.sweep
@pytest.mark.usefixtures("fashion")
def test_parity(reader):
    reader.follow(GUIDES / "parity.md", {"train": SMALL_FASHION, "parity": f"{SMALL_FASHION} --seeds=1"})

    assert re.search(r"\nruns/reference .* baseline .*\nruns/fused .*\d×", reader.output("compare"))
    assert "\nverdict    inconclusive" in reader.output("runs/parity")
    assert Path("runs/parity/report.md").is_file()
    for study, fused in (("parity", {"loss", "accuracy", "optimizer", "norm", "input"}), ("loss", {"loss"})):
        findings = json.loads(Path("runs", study, "parity.json").read_text())
        assert (findings["margin"], findings["audit"]) == (0.5, "passed")
        assert {op for op, backend in findings["candidate"]["backends"].items() if backend != "reference"} == fused
    assert re.search(r"\nruns/sweep/\{0,1\} .*±.*\nruns/sweep/\{2,3\} .*±", reader.output("--multirun"))


@pytest.mark.sweep
@pytest.mark.usefixtures("own_photos")
def test_fine_tune(reader, monkeypatch, tmp_path):
    def from_hub(name):
        owner, name = name.split("/")
        assert (owner, name in timm.list_pretrained()) == ("timm", True)
        arch = "resnet18" if name.startswith("resnet18") else "test_convnext"
        state = random_state(classes=7) if arch == "resnet18" else timm.create_model(arch, num_classes=7).state_dict()
        return Path(timm_folder(tmp_path / arch, state, architecture=arch), "model.safetensors")

    monkeypatch.setattr("halfstep.engine.weights.sources.from_hub", from_hub)
    small = f"{ON_A_CPU} data.image_size=32 recipe.min_steps=4"
    reader.follow(GUIDES / "fine-tune.md", {"train": small, "check-data": "--workers 1"})

    assert "fitted to the features of 48 images" in reader.output("run.dir=runs/photos")
    assert re.search("|".join(COLOURS), reader.output("predict"))[0] == "red"
    assert re.search(r"\nlearns .*runs/convnext", reader.output("distill.teacher"))
    assert all(f"\nruns/{run} " in reader.output("compare") for run in ("photos", "convnext", "student"))
    advice = " ".join(re.findall(r"^\|.*\| `(.*)` \|$", (GUIDES / "fine-tune.md").read_text(), re.MULTILINE))
    assert advice
    reader.halfstep("train", "data=folder", "data.root=photos", "train.batch_size=8", *advice.split(), "--dry-run")


@pytest.mark.sweep
@pytest.mark.usefixtures("own_photos")
def test_evaluate(reader, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "resnet18", RESNET18)  # which timm must be able to build
    trained = train(*tiny_run("photos", "runs/photos"), "precision=fp32", "train.epochs=1")
    shutil.copytree("photos/val", "test_photos")
    shutil.copy("photos/train/red/red9.jpg", "test_photos/red")
    shutil.copytree("photos/val/red", "unsorted")
    reader.follow(GUIDES / "evaluate.md", {"eval": "data.workers=0"}, {"224,256,288": "24,32,40"})

    assert result_of(Path("runs/scores"))["top1"] == trained["best_top1"]
    assert all(Path("runs/scores", name).is_file() for name in ("confused_pairs.csv", "predictions.csv"))
    assert re.search(r"test_photos .*: 13 validation images\ncopies 1 ", reader.output("test_photos"))
    assert all(f"\nruns/sizes/{job} " in reader.output("--multirun") for job in range(3))
    with open("labels.csv") as file:
        rows = {Path(row["file"]).name: row for row in csv.DictReader(file)}
    assert len(rows) == 4
    assert (
        reader.output("import timm") == reader.output("import onnxruntime") == rows["red0.jpg"]["prediction_1"] + "\n"
    )


@pytest.mark.sweep
@pytest.mark.usefixtures("imagenet")
def test_cluster(reader, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", small_resnet_site(tmp_path / "site"))
    replaced = {
        "--node-rank=$NODE --master-addr=$FIRST": "",  # which `Reader.torchrun` sets
        "per-node=8": "per-node=1",
        "per-node=4": "per-node=1",
        "minutes=230": "minutes=0.0001",
    }
    reader.follow(GUIDES / "cluster.md", {"train": SMALL_IMAGENET}, replaced)

    assert "To resume, repeat the command" in reader.output("time_limit")
    assert "resuming from step" in reader.output("train.accumulate=2")
    setups = result_of(Path("runs/resnet50"))["setups"]
    assert [setup["train.accumulate"] for setup in setups] == [1, 2]
    assert result_of(Path("runs/two_nodes"))["ranks"] == 2
    assert "runs/slurm" in reader.output("sbatch")


@pytest.mark.sweep
@pytest.mark.usefixtures("own_photos")
def test_own_loop(reader):
    reader.follow(GUIDES / "own-loop.md", {})
    first, second = (float(reader.output(part).split()[1]) for part in ("FusedSGD", "ops.fuse"))
    assert second < first
    assert reader.names["result"] == result_of(Path("runs/mine"))
    torch.testing.assert_close(reader.names["network"].state_dict(), checkpoint_of(Path("runs/mine"))["model"])

"""`parity` and `compare` on runs whose data is read as their settings say, and would not be read without them."""

import json
import shutil

import pytest

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts import compare, pack, parity
from halfstep.scripts.parity.scoring import Evaluator
from halfstep.scripts.runs import Run
from tests.data.test_torchvision_sets import cifar10
from tests.scripts.studies import BASELINE, CANDIDATE, train_in_this_process
from tests.support.runs import result_of, tiny_run, train


def two_tables(root, _patch):
    """Each has two columns that could be the label, and a test split of 8 images beside a validation split of 5."""
    lines = ["image,colour,warmth,split"]
    for path in sorted(root.glob("*/*/*.jpg")):
        split, colour, _ = path.relative_to(root).parts
        split = "test" if split == "val" and colour != "blue" else split
        flat = path.rename(root / f"{len(lines)}.jpg")
        lines.append(f"{flat.name},{colour},{'warm' if colour == 'red' else 'cold'},{split}")
    for name in ("one.csv", "two.csv"):
        (root / name).write_text("\n".join(lines))
    return {"data": "folder", "data.labels": "two.csv", "data.label_column": "warmth", "data.val_split": "test"}


def torchvision_set(root, patch):
    cifar10(root, patch)
    return {"data": "torchvision", "data.dataset": "CIFAR10"}


@pytest.mark.parametrize(("write_data", "val_images"), [(two_tables, 8), (torchvision_set, 6)])
def test_runs_are_trained_judged_and_compared(
    write_data, val_images, root, tmp_path, monkeypatch, small_resnet, study, capsys
):
    train_in_this_process(monkeypatch)
    monkeypatch.setattr("halfstep.scripts.parity.command.save_plot", lambda *_: None)  # for speed
    settings, folder = write_data(root, monkeypatch), tmp_path / "study"
    overrides = [each for each in tiny_run(root, folder) if each != "data=folder"]
    overrides += [f"{key}={value}" for key, value in settings.items()]
    assert parity.main(["--seeds=1", "--skip-audit", *overrides, "precision=fp32", "train.max_steps=1"]) == 4

    # Here the settings come from the runs alone.
    assert parity.main(["--runs", str(folder), f"--dir={tmp_path / 'verdict'}"]) == 4
    for report in (folder, tmp_path / "verdict"):
        findings = json.loads((report / "parity.json").read_text())
        assert findings["val_images"] == val_images
        assert findings["baseline"]["top1"]["mean"] == result_of(folder / BASELINE / "seed_0")["top1"]

    runs = [study.folder / CANDIDATE / "seed_7", folder / CANDIDATE / "seed_0"]
    compare.main([*map(str, runs), f"--json={tmp_path / 'runs.json'}"])
    shown = json.loads((tmp_path / "runs.json").read_text())[1]["settings"]
    assert ({"data": "folder"} | shown).items() >= settings.items()
    assert "were scored on different data" in capsys.readouterr().err


def test_a_pack_stands_in_for_a_named_split_only_if_it_holds_that_split(root, tiny, folder, tmp_path, small_resnet):
    shutil.copytree(root / "val", root / "test")
    (root / "test/red/red0.jpg").rename(root / "test/blue/red0.jpg")
    result = train(*tiny, f"data.root='{root}'", "data.val_split=test", "precision=fp32", "train.max_steps=1")

    def score_on_pack_of(split):
        pack.main([str(root), str(tmp_path / split), f"--val-split={split}", "--workers=1"])
        placement = [f"data.root='{tmp_path / split}'", "data.workers=0", "device=cpu"]
        return Evaluator(placement, tmp_path / "scores.json").score(Run(folder))

    assert score_on_pack_of("test").top1 == result["top1"]
    with pytest.raises(UserError, match="Pack the dataset with --val-split test"):
        score_on_pack_of("val")


def test_the_arms_of_a_study_read_their_data_alike():
    with pytest.raises(UserError, match=r"both arms need the same data\.label_column"):
        parity.main(["data=folder", "data.root=photos", "--candidate=data.label_column=warmth"])

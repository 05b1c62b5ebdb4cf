"""Runs `mode=eval` in this process, on weights whose answers are known."""

import csv

import pytest
import torch
from PIL import Image

from halfstep.engine import evaluation
from halfstep.engine.config.cli import load_config
from tests.support.weights import random_state


def evaluate(weights, folder, *overrides):
    overrides = ["mode=eval", "device=cpu", f"model.weights='{weights}'", f"run.dir='{folder}'", *overrides]
    return evaluation.evaluate(load_config(overrides), overrides)


def on(root):
    return "data=folder", f"data.root='{root}'", "data.workers=0"


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_precision_and_f1(folder):
    """per_class.csv has what the textbook's formulas give for predictions.csv."""
    pairs = [(row["label"], row["prediction_1"]) for row in rows_of(folder / "predictions.csv")]
    for row in rows_of(folder / "per_class.csv"):
        name = row["class"]
        hits, predicted = pairs.count((name, name)), sum(guess == name for _, guess in pairs)
        recall = hits / sum(label == name for label, _ in pairs)
        precision = hits / predicted if predicted else None
        f1 = 2 * precision * recall / (precision + recall) if hits else 0
        assert int(row["predicted"]) == predicted
        assert row["precision"] == ("" if precision is None else str(round(100 * precision, 2)))
        assert float(row["f1"]) == pytest.approx(100 * f1, abs=0.0051)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_fixed_logits(logits):
    """Weights that give every image these logits."""
    state = random_state(classes=len(logits))
    return state | {"fc.weight": torch.zeros_like(state["fc.weight"]), "fc.bias": torch.as_tensor(logits).float()}


def val_folders(root, counts):
    for name, count in counts.items():
        (root / "val" / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (40, 30), (60 * number, 90, 20)).save(root / "val" / name / f"{number}.png")
    return root

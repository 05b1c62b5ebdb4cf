"""Predictions as tables: by image, by class and by confused pair."""

import csv
import io
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfstep.engine.evaluation.predictions import NO_CLASS, Predictions
from halfstep.engine.evaluation.validation_set import ValidationSet
from halfstep.engine.runtime.files import write_text
from halfstep.engine.runtime.text import printable, spreadsheet_cell
from halfstep.models.imagenet import english_name

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        cells = ([spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows)
        csv.writer(text).writerows([self.header, *cells])
        write_text(path, text.getvalue())

    def without(self, *columns: str) -> "Table":
        kept = [place for place, name in enumerate(self.header) if name not in columns]
        return Table([self.header[place] for place in kept], [[row[place] for place in kept] for row in self.rows])

    def lines(self, limit: int) -> list[str]:
        """The first rows as aligned text columns. An ImageNet synset gets its English name."""
        rows = [self.header, *([_shown(cell) for cell in row] for row in self.rows[:limit])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def by_image(data: ValidationSet, predictions: Predictions) -> Table:
    header = ["file", "label", "top1", "top5", "label_probability"]
    for place in range(1, predictions.best.shape[1] + 1):
        header += [f"prediction_{place}", f"probability_{place}"]
    rows = []
    for sample, (name, top1, top5) in enumerate(zip(data.names, predictions.top1, predictions.top5, strict=True)):
        label, of_label = predictions.labels[sample], math.exp(predictions.label_log_probability[sample])
        row: list[Cell] = [name, data.classes[label], int(top1), int(top5), rounded_probability(of_label)]
        for guess, probability in zip(predictions.best[sample], predictions.probabilities[sample], strict=True):
            row += [None if guess == NO_CLASS else data.classes[guess], rounded_probability(probability)]
        rows.append([*row, predictions.damaged.get(sample)])
    return Table([*header, "damage"], rows)


def by_class(data: ValidationSet, predictions: Predictions) -> Table:
    """The classes that have images, from the lowest top-1 up. A class's top-1 is its recall."""

    def per_class(classes: np.ndarray) -> list[int]:
        return np.bincount(classes, minlength=len(data.classes)).tolist()

    labels, guesses = predictions.labels, predictions.best[:, 0]
    images = per_class(labels)
    correct1 = per_class(labels[predictions.top1])
    correct5 = per_class(labels[predictions.top5])
    predicted = per_class(guesses[guesses != NO_CLASS])
    present = [index for index, count in enumerate(images) if count]
    rows: list[list[Cell]] = []
    for index in sorted(present, key=lambda index: correct1[index] / images[index]):
        output = data.outputs[index] if data.outputs else index
        counts = [images[index], correct1[index], correct5[index]]
        top1 = _percent(correct1[index], images[index])
        top5 = _percent(correct5[index], images[index])
        precision = _percent(correct1[index], predicted[index])
        # The harmonic mean of precision and recall, in a form that is 0 for a class that is never predicted.
        f1 = _percent(2 * correct1[index], images[index] + predicted[index])
        rows.append([data.classes[index], output, *counts, top1, top5, predicted[index], precision, f1])
    header = ["class", "index", "images", "correct1", "correct5", "top1", "top5", "predicted", "precision", "f1"]
    return Table(header, rows)


def confused_pairs(data: ValidationSet, predictions: Predictions) -> Table:
    """Every mistake that was made, the commonest first."""
    wrong, images = predictions.mistakes, np.bincount(predictions.labels).tolist()
    pairs = Counter(sorted(zip(predictions.labels[wrong].tolist(), predictions.best[wrong, 0].tolist(), strict=True)))
    rows: list[list[Cell]] = [
        [data.classes[label], data.classes[guess], count, _percent(count, images[label])]
        for (label, guess), count in pairs.most_common()
    ]
    return Table(["label", "prediction", "images", "percent_of_label"], rows)


def _percent(part: int, whole: int) -> float | None:
    return round(100 * part / whole, 2) if whole else None


def rounded_probability(probability: float) -> float | None:
    return float(f"{probability:.6g}") if math.isfinite(probability) else None


def _shown(cell: Cell) -> str:
    if isinstance(cell, str):
        return f"{english} ({cell})" if (english := english_name(cell)) else printable(cell)
    return "" if cell is None else str(cell)

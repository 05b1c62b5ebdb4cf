"""An evaluation's files, and what it prints."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from halfstep.data.sampler import Request
from halfstep.engine.evaluation.predictions import Predictions
from halfstep.engine.evaluation.tables import Table, by_class, by_image, confused_pairs
from halfstep.engine.evaluation.validation_set import ValidationSet
from halfstep.engine.reporting.pictures import LINE, caption, file_caption
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.files import atomic_write, to_json, write_text
from halfstep.engine.runtime.text import markdown_block, printable, shows_top5
from halfstep.models.imagenet import english_name

_ROWS_PRINTED, _ROWS_ON_BOARD = 5, 50
MAX_MISTAKES = 24
_COLUMNS, _SIDE, _GAP = 6, 192, 10
# How to tell each file that an evaluation replaces from another of its name. The picture is known by its width.
_IS_OURS: dict[str, Callable[[bytes], bool]] = {
    "config.yaml": lambda content: b"\nmode: eval\n" in content and b"\ndeterministic: " in content,
    "result.json": lambda content: b'"damaged_val_images"' in content and b'"preprocessing"' in content,
    "predictions.csv": lambda content: content.startswith(b"file,label,top1,top5,label_probability,"),
    "per_class.csv": lambda content: content.startswith(b"class,index,images,correct1,"),
    "confused_pairs.csv": lambda content: content.startswith(b"label,prediction,images,percent_of_label"),
    "mistakes.png": lambda content: int.from_bytes(content[16:20]) % (_SIDE + _GAP) == _GAP,
}


def refuse_foreign_files(folder: Path) -> None:
    """A folder that an evaluation has claimed once, even one that failed, may since have been given other files."""
    with file_errors("read", folder):
        present = [folder / name for name in _IS_OURS if os.path.lexists(folder / name)]
        foreign = [path.name for path in present if not (path.is_file() and _IS_OURS[path.name](path.read_bytes()))]
    if foreign:
        raise UserError(
            f"{folder} holds {', '.join(foreign)}, which this evaluation would replace but no evaluation wrote. "
            "Choose another run.dir, or move them away."
        )


def report(folder: Path, data: ValidationSet, predictions: Predictions, result: dict[str, Any]) -> None:
    """Replaces any earlier evaluation in `folder`. result.json comes last, to show that the rest is complete."""
    (folder / "mistakes.png").unlink(missing_ok=True)
    for events in folder.glob("events.out.tfevents.*.eval"):
        if events.is_file() and b"val/per_class/text_summary" in events.read_bytes():  # not another program's
            events.unlink()
    classes, pairs, score = by_class(data, predictions), confused_pairs(data, predictions), predictions.score
    by_image(data, predictions).write_csv(folder / "predictions.csv")
    classes.write_csv(folder / "per_class.csv")
    pairs.write_csv(folder / "confused_pairs.csv")
    with SummaryWriter(str(folder), filename_suffix=".eval") as board:
        for tag, value in score.scalars("val").items():
            board.add_scalar(tag, value, 0)
        tables = {"per_class": classes, "confused_pairs": pairs}
        if mistakes := worst_mistakes(data, predictions):
            picture, tables["worst_mistakes"] = mistakes
            board.add_image("val/worst_mistakes", np.asarray(picture), 0, dataformats="HWC")
            with atomic_write(folder / "mistakes.png") as file:
                picture.save(file, "PNG")
        for name, table in tables.items():
            board.add_text(f"val/{name}", markdown_block(table.lines(_ROWS_ON_BOARD)), 0)
    write_text(folder / "result.json", to_json(result, indent=2))

    for fault in predictions.damaged.values():
        print(f"warning: damaged and counted as wrong: {printable(fault)}")
    if predictions.non_finite:
        print(f"warning: the outputs for {predictions.non_finite:,} images hold an inf or a NaN. Try precision=fp32.")
    scores = f"top-1 {score.top1:.2f}%"
    if shows_top5(len(data.classes)):
        scores += f", top-5 {score.top5:.2f}%"
    else:
        classes = classes.without("correct5", "top5")
    for title, table in (("Weakest classes", classes), ("Most confused", pairs)):
        if table.rows:
            print(f"\n{title}:", *table.lines(_ROWS_PRINTED), sep="\n  ")
    print()
    subset = subset_remark(data, result["num_classes"])
    print(
        f"done: {scores}, loss {score.loss:.3f} "
        f"on {score.images:,} images{f', {subset}' if subset else ''}. Results are in {folder}"
    )


def subset_remark(data: ValidationSet, num_classes: int) -> str | None:
    """Which way the data is scored, if it has only some of the weights' classes."""
    if (present := len(data.present)) == num_classes:
        return None
    if data.outputs:
        return (
            f"choosing among the {present:,} classes that have images, not all {num_classes:,} (eval.classes=present)"
        )
    return f"choosing among all {num_classes:,} classes, with images of {present:,} (eval.classes=all)"


def worst_mistakes(data: ValidationSet, predictions: Predictions) -> tuple[Image.Image, Table] | None:
    """One picture of the images as the model saw them, and a table of their names. None if nothing was mistaken."""
    samples = predictions.mistakes[:MAX_MISTAKES].tolist()
    if not samples:
        return None
    columns, width, height = min(_COLUMNS, len(samples)), _SIDE + _GAP, _SIDE + 4 * LINE + _GAP
    picture = Image.new("RGB", (columns * width + _GAP, math.ceil(len(samples) / columns) * height + _GAP), "white")
    table = Table(["number", "file", "label", "prediction", "probability"], [])
    for place, sample in enumerate(samples):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        for pixels in data.images.load(Request([sample], [])).batch.images:  # empty if the file has since been removed
            picture.paste(Image.fromarray(pixels.numpy()).resize((_SIDE, _SIDE)), (left, top))
        label, guess = data.classes[predictions.labels[sample]], data.classes[predictions.best[sample, 0]]
        probability = f"{predictions.probabilities[sample, 0]:.0%}"
        caption(picture, (left, top + _SIDE + 3), f"{place + 1}. {english_name(label) or label}", "black", _SIDE)
        caption(
            picture, (left, top + _SIDE + 3 + LINE), f"{probability} {english_name(guess) or guess}", "firebrick", _SIDE
        )
        file_caption(picture, (left, top + _SIDE + 3 + 2 * LINE), data.names[sample], _SIDE)
        table.rows.append([place + 1, data.names[sample], label, guess, probability])
    return picture, table

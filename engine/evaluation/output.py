"""An evaluation's files, and what it prints."""

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from halfstep.engine.evaluation.gallery import worst_mistakes
from halfstep.engine.evaluation.predictions import Predictions
from halfstep.engine.evaluation.tables import by_class, by_image, confused_pairs
from halfstep.engine.evaluation.validation_set import ValidationSet
from halfstep.engine.runtime.files import atomic_write, to_json, write_text
from halfstep.engine.runtime.text import markdown_block, printable

_ROWS_PRINTED, _ROWS_ON_BOARD = 5, 50


def report(folder: Path, data: ValidationSet, predictions: Predictions, result: dict[str, Any]) -> None:
    """Replaces any earlier evaluation in `folder`. result.json comes last, to show that the rest is complete."""
    for earlier in (folder / "mistakes.png", *folder.glob("events.out.tfevents.*.eval")):
        earlier.unlink(missing_ok=True)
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
    for title, table in (("Weakest classes", classes), ("Most confused", pairs)):
        if table.rows:
            print(f"\n{title}:", *table.lines(_ROWS_PRINTED), sep="\n  ")
    print(
        f"\ndone: top-1 {score.top1:.2f}%, top-5 {score.top5:.2f}%, loss {score.loss:.3f} "
        f"on {score.images:,} images. Results are in {folder}"
    )

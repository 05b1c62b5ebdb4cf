"""The worst mistakes as one picture, each image as the model saw it."""

import math
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from halfstep.data.sampler import Request
from halfstep.engine.evaluation.predictions import Predictions
from halfstep.engine.evaluation.tables import Table
from halfstep.engine.evaluation.validation_set import ValidationSet
from halfstep.engine.runtime.text import printable
from halfstep.models.imagenet import english_name

MAX_MISTAKES = 24
_COLUMNS, _SIDE, _LINE, _GAP = 6, 192, 18, 10
_FONT = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"  # Pillow's own has few letters beyond ASCII


def worst_mistakes(data: ValidationSet, predictions: Predictions) -> tuple[Image.Image, Table] | None:
    """The picture, and a table with its full names. None if nothing was mistaken."""
    samples = predictions.mistakes[:MAX_MISTAKES].tolist()
    if not samples:
        return None
    columns, width, height = min(_COLUMNS, len(samples)), _SIDE + _GAP, _SIDE + 2 * _LINE + 2 * _GAP
    picture = Image.new("RGB", (columns * width + _GAP, math.ceil(len(samples) / columns) * height + _GAP), "white")
    table = Table(["number", "file", "label", "prediction", "probability"], [])
    for place, sample in enumerate(samples):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        for pixels in data.images.load(Request([sample], [])).batch.pixels:  # none, if the file has gone since
            picture.paste(Image.fromarray(pixels.numpy()).resize((_SIDE, _SIDE)), (left, top))
        label, guess = data.classes[predictions.labels[sample]], data.classes[predictions.best[sample, 0]]
        probability = f"{predictions.probabilities[sample, 0]:.0%}"
        _caption(picture, (left, top + _SIDE + 3), f"{place + 1}. {english_name(label) or label}", "black")
        _caption(picture, (left, top + _SIDE + 3 + _LINE), f"{probability} {english_name(guess) or guess}", "firebrick")
        table.rows.append([place + 1, data.names[sample], label, guess, probability])
    return picture, table


def _caption(picture: Image.Image, corner: tuple[int, int], text: str, colour: str) -> None:
    font, text = ImageFont.truetype(_FONT, 14), printable(text)[:_SIDE]
    while font.getlength(text) > _SIDE:
        text = text[:-2] + "…"
    ImageDraw.Draw(picture).text(corner, text, colour, font)

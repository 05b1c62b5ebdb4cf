"""Captioned pictures for TensorBoard: a batch as the model sees it, and a confusion matrix."""

import functools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropBuffer
from halfstep.engine.runtime.text import printable
from halfstep.engine.train_step.normalizer import resized_by_stock
from halfstep.models.imagenet import english_name
from halfstep.ops.reference import normalize_images

LINE = 18  # a caption's height
_SHOWN, _SIDE, _CELL = 32, 128, 40
_FONT_SIZE, _SMALL_FONT_SIZE = 14, 11
_FONT = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"  # Pillow's own has few letters beyond ASCII


def caption(picture: Image.Image, corner: tuple[int, int], text: str, colour: str, width: int) -> None:
    text = printable(text)[:width]
    while _font().getlength(text) > width:
        text = text[:-2] + "…"
    ImageDraw.Draw(picture).text(corner, text, colour, _font())


def file_caption(picture: Image.Image, corner: tuple[int, int], path: str, width: int) -> None:
    """The folder above the file's name, in small type. A long one loses its middle: names often differ at the end."""
    font = _font(_SMALL_FONT_SIZE)
    folder, slash, name = printable(path).rpartition("/")
    lines = [_without_middle(text, font, width) for text in (folder + slash, name) if text]
    ImageDraw.Draw(picture).multiline_text(corner, "\n".join(lines), "dimgrey", font)


def _without_middle(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    shown, kept = text, min(len(text), width) // 2
    while font.getlength(shown) > width:
        kept -= 1
        shown = f"{text[:kept]}…{text[len(text) - kept :]}"
    return shown


@functools.cache
def _font(size: int = _FONT_SIZE) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONT, size)


def as_seen(batch: Batch, mix: Tensor | None, classes: Sequence[str]) -> Tensor:
    """The first images after any mixing, each above its labels, as uint8 (N, H, W, 3). `mix` is a row of Mixer's."""
    shown = torch.arange(-1, min(_SHOWN, len(batch.labels)))  # each image is mixed with the one before it
    pixels, labels = batch.pixels[shown].to(torch.device("cpu")), batch.labels[shown].tolist()
    if isinstance(pixels, CropBuffer):
        pixels = resized_by_stock(pixels)
    elif pixels.is_floating_point():  # normalised by the user's dataset, in a way that is not known
        pixels = pixels if pixels.shape[3] == 3 else pixels[..., :1].expand(-1, -1, -1, 3)
        pixels = (pixels - pixels.min()) * (255 / (pixels.max() - pixels.min()).clamp(min=1e-12))
    share = 1.0 if mix is None else mix[0].item()
    mixed = normalize_images(pixels, torch.zeros(3), torch.ones(3), None if mix is None else mix[1:].cpu())
    tiles = []
    for image, own, other in zip(mixed[1:].permute(0, 2, 3, 1).round().byte(), labels[1:], labels, strict=False):
        tile = Image.new("RGB", (_SIDE + 4, _SIDE + 2 * LINE + 4), "white")
        tile.paste(Image.fromarray(image.numpy()).resize((_SIDE, _SIDE)), (2, 2))
        shares = [(own, 1.0)] if share == 1 or own == other else [(own, share), (other, 1 - share)]
        for line, (label, part) in enumerate(shares):
            name = english_name(classes[label]) or classes[label]
            text = f"{part:.0%} {name}" if part < 1 else name
            caption(tile, (2, _SIDE + 3 + line * LINE), text, "black", _SIDE)
        tiles.append(np.asarray(tile))
    return torch.from_numpy(np.stack(tiles))


def confusion_picture(counts: Tensor, classes: Sequence[str]) -> np.ndarray:
    """A row for each label and a column for each prediction, shaded by the share of the row."""
    left, top = 2 * _SIDE - _CELL, LINE + 6
    picture = Image.new("RGB", (left + _CELL * len(classes), top + _CELL * len(classes)), "white")
    caption(picture, (4, 2), "label ↓    prediction →", "grey", left)
    for label, (name, row) in enumerate(zip(classes, counts.tolist(), strict=True)):
        y = top + label * _CELL
        caption(picture, (left + label * _CELL + 4, 2), str(label), "grey", _CELL)
        caption(picture, (4, y + 12), f"{label}  {english_name(name) or name}", "black", left - 8)
        for guess, count in enumerate(row):
            x, share = left + guess * _CELL, count / max(1, sum(row))
            shade = tuple(round(255 + share * (level - 255)) for level in (0, 90, 160))
            picture.paste(shade, (x, y, x + _CELL, y + _CELL))
            caption(picture, (x + 2, y + 12), str(count or ""), "white" if share > 0.6 else "black", _CELL)
    return np.asarray(picture)

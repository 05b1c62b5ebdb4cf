"""A small, learnable set of generated pictures: stripes or dots in one of five colours."""

import itertools
import math
from pathlib import Path

import numpy as np
from PIL import Image

from halfstep.data.errors import DataError
from halfstep.data.files import create_folder

_COLOURS = {
    "blue": (50, 80, 220),
    "green": (40, 180, 70),
    "purple": (160, 60, 200),
    "red": (220, 50, 40),
    "yellow": (230, 210, 50),
}
_PATTERNS = ("dots", "stripes")
_IMAGES_PER_CLASS = {"train": 128, "val": 32}
_SIZE = 96


def demo_folder(cache: Path) -> Path:
    """The demo's folder inside `cache`, drawn on first use."""
    folder = cache / "demo-1"
    try:
        create_folder(folder, _draw_all)
    except OSError as error:
        if not folder.is_dir():  # otherwise another process drew the same pictures first
            raise DataError(
                f"cannot write the demo to {cache}: {error.strerror}. Set HALFSTEP_CACHE to a writable folder."
            ) from error
    return folder


def _draw_all(root: Path) -> None:
    rng = np.random.default_rng(0)
    for (split, count), colour, pattern in itertools.product(_IMAGES_PER_CLASS.items(), _COLOURS, _PATTERNS):
        folder = root / split / f"{colour}_{pattern}"
        folder.mkdir(parents=True)
        for number in range(count):
            _draw(colour, pattern, rng).save(folder / f"{number:03}.jpg", quality=90)


def _draw(colour: str, pattern: str, rng: np.random.Generator) -> Image.Image:
    y, x = np.mgrid[:_SIZE, :_SIZE] * (2 * math.pi / rng.uniform(18, 30))
    angle = rng.uniform(0, math.pi)
    along = np.sin(x * math.cos(angle) + y * math.sin(angle) + rng.uniform(0, 2 * math.pi))
    across = np.sin(y * math.cos(angle) - x * math.sin(angle) + rng.uniform(0, 2 * math.pi))
    inked = along > 0 if pattern == "stripes" else along + across > 0.8
    ink, paper = np.array(_COLOURS[colour]) + rng.normal(0, 15, 3), rng.uniform(20, 110) + rng.normal(0, 8, 3)
    pixels = np.where(inked[..., None], ink, paper) + rng.normal(0, 10, (_SIZE, _SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

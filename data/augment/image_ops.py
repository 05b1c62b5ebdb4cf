"""The ops of the augmentation policies, from and to (H, W, 3) uint8. None changes its input.

Each gives Pillow's pixels, as the published recipes had them. Where Pillow is slow, the same sums are done in NumPy,
and only an interpolated level that falls on a whole number can round the other way.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import Image, ImageEnhance, ImageOps

from halfstep.data.images.jpeg import Box

Colour = tuple[int, ...]


def apply_op(pixels: np.ndarray, op: str, value: float, interpolation: str, fill: Colour) -> np.ndarray:
    """The geometric ops use `interpolation`, and `fill` what they uncover."""
    if op == "rotate":
        resample = Image.Resampling[interpolation.upper()]
        return np.array(Image.fromarray(pixels).rotate(value, resample, fillcolor=fill))
    if op in ("translate_x", "translate_y") and value == int(value):
        return _move(pixels, int(value), 0, fill) if op == "translate_x" else _move(pixels, 0, int(value), fill)
    if op in ("shear_x", "translate_x"):
        rows = len(pixels)
        shifts = value * (np.arange(rows) + 0.5) if op == "shear_x" else np.full(rows, float(value))
        return _shift_rows(pixels, shifts, interpolation, fill)
    if op in ("shear_y", "translate_y"):
        return _transpose(apply_op(_transpose(pixels), op.replace("_y", "_x"), value, interpolation, fill))
    return _COLOUR_OPS[op](pixels, value)


def _transpose(pixels: np.ndarray) -> np.ndarray:
    turned = np.empty((*pixels.shape[1::-1], 3), np.uint8)
    for channel in range(3):  # far faster than all three at once
        turned[..., channel] = pixels[..., channel].T
    return turned


def _shift_rows(pixels: np.ndarray, shifts: np.ndarray, interpolation: str, fill: Colour) -> np.ndarray:
    """Moves each row left by its shift. Pillow's affine transform would also interpolate between rows, for nothing."""
    height, width, _ = pixels.shape
    shifts = shifts.clip(-width, width)
    whole = np.floor(shifts)
    # The filters reach two pixels past an edge, where it repeats. What lies further out is filled in below.
    padded = np.empty((height + 2, width + 4, 3), np.uint8)
    padded[1:-1, :2], padded[1:-1, 2:-2], padded[1:-1, -2:] = pixels[:, :1], pixels, pixels[:, -1:]
    windows = as_strided(padded, (padded.size // 3 - width - 2, 3 * (width + 3)), (3, 1))
    rows = windows[np.arange(1, height + 1) * (width + 4) + whole.astype(int) + 1].astype(np.int16)
    before, left, right, after = (rows[:, 3 * tap : 3 * (tap + width)] for tap in range(4))

    if interpolation == "bilinear":
        terms = [right - left, left]
    else:
        cubic = after - right + left - before
        terms = [cubic, before - left - cubic, right - before, left]
    levels, fraction = terms[0].astype(np.float64), (shifts - whole)[:, None]
    for term in terms[1:]:  # a polynomial in the fraction, by Horner's rule
        levels *= fraction
        levels += term
    shifted = levels.astype(np.int16).clip(np.int16(0), np.int16(255)).astype(np.uint8).reshape(pixels.shape)

    blank = _blank_row(width, fill)
    for row, step in zip(shifted, np.floor(shifts + 0.5).astype(int).tolist(), strict=True):
        uncovered = slice(width - step, None) if step > 0 else slice(-step)
        row[uncovered] = blank[uncovered]
    return shifted


def _move(pixels: np.ndarray, left: int, up: int, fill: Colour) -> np.ndarray:
    height, width, _ = pixels.shape
    moved = np.tile(_blank_row(width, fill), (height, 1, 1))
    kept = pixels[max(up, 0) : max(height + up, 0), max(left, 0) : max(width + left, 0)]
    moved[max(-up, 0) :, max(-left, 0) :][: kept.shape[0], : kept.shape[1]] = kept
    return moved


def erase(pixels: np.ndarray, box: Box, fill: Colour) -> np.ndarray:
    left, top, right, bottom = box
    erased = pixels.copy()
    erased[top:bottom, left:right] = _blank_row(right - left, fill)
    return erased


def pad(pixels: np.ndarray, size: int, left: int, top: int, fill: Colour) -> np.ndarray:
    square = np.tile(_blank_row(size, fill), (size, 1, 1))
    square[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return square


def _blank_row(width: int, fill: Colour) -> np.ndarray:
    """NumPy copies a row far faster than it broadcasts a pixel."""
    return np.frombuffer(bytes(fill) * width, np.uint8).reshape(width, 3)


def _sharpness(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Blends with a 3×3 blur whose centre weighs 5 of 13. The border is not blurred."""
    wide, blurred = pixels.astype(np.uint16), pixels.copy()
    columns = wide[:-2] + wide[1:-1] + wide[2:]
    blurred[1:-1, 1:-1] = (columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:] + 4 * wide[1:-1, 1:-1] + 6) // 13
    return np.array(Image.blend(Image.fromarray(blurred), Image.fromarray(pixels), factor))


def _hue(pixels: np.ndarray, turn: float) -> np.ndarray:
    hsv = np.array(Image.fromarray(pixels).convert("HSV"))
    hsv[..., 0] += np.uint8(int(255 * turn) % 256)  # it wraps round
    return np.array(Image.frombytes("HSV", pixels.shape[1::-1], hsv.tobytes()).convert("RGB"))


def _enhance(kind: Any) -> Callable[[np.ndarray, float], np.ndarray]:
    return lambda pixels, factor: np.array(kind(Image.fromarray(pixels)).enhance(factor))


_COLOUR_OPS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "identity": lambda pixels, _: pixels,
    "invert": lambda pixels, _: ~pixels,
    "autocontrast": lambda pixels, _: np.array(ImageOps.autocontrast(Image.fromarray(pixels))),
    "equalize": lambda pixels, _: np.array(ImageOps.equalize(Image.fromarray(pixels))),
    "posterize": lambda pixels, bits: pixels & np.uint8(0xFF00 >> min(max(int(bits), 0), 8) & 0xFF),
    "solarize": lambda pixels, threshold: pixels ^ (pixels >= int(np.ceil(threshold))) * np.uint8(255),
    "solarize_add": lambda pixels, amount: pixels + (pixels < 128) * np.uint8(amount),
    "brightness": _enhance(ImageEnhance.Brightness),
    "colour": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "sharpness": _sharpness,
    "hue": _hue,
}

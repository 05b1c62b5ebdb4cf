"""Uncompressed pixels, as binary PPM. The format has no EXIF data, so a comment holds the orientation."""

import re

import numpy as np

_HEADER = re.compile(rb"P6\n(?:# EXIF orientation ([2-8])\n)?(\d+) (\d+)\n255\n")


def encode(pixels: np.ndarray, orientation: int | None) -> bytes:
    height, width, _ = pixels.shape
    comment = b"# EXIF orientation %d\n" % orientation if orientation else b""
    return b"P6\n%b%d %d\n255\n" % (comment, width, height) + pixels.tobytes()


def describe(encoded: bytes) -> tuple[int, int, int]:
    """The width, height and orientation of what `encode` wrote. Upright is 0. Any other file gives three zeros."""
    match = _HEADER.match(encoded)
    return (int(match[2]), int(match[3]), int(match[1] or 0)) if match else (0, 0, 0)

"""Images with several channels of 16 bits. Pillow keeps the high byte of each, so a second pass reads the low one."""

import re
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile

NETPBM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*)+(\d+)){3}\s")  # its group is the last number, maxval

_PNG_BITS_AT = 24
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_colour(image: Image.Image, encoded: bytes) -> bool:
    if len(image.getbands()) == 1:
        return False
    if image.format == "TIFF":
        return image.tag_v2[ExifTags.Base.BitsPerSample][0] == 16  # type: ignore[attr-defined]
    if image.format == "PNG":
        return encoded[_PNG_BITS_AT] == 16
    header = NETPBM_HEADER.match(encoded)
    return header is not None and int(header[1]) > 255


def has_low_bytes(image: Image.Image) -> bool:
    """False for a compressed TIFF with a plane for each channel, whose bytes Pillow picks by itself."""
    is_planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    return not is_planar or image.info["compression"] == "raw"


def mend_planes(image: ImageFile.ImageFile, encoded: bytes) -> None:
    """Call before loading a TIFF. Pillow would read an uncompressed plane of 16-bit samples as bytes."""
    order = "L" if encoded.startswith(b"II") else "B"
    image.tile = [
        _with_mode(tile, f"{_mode_of(tile)};16{order}") if len(_mode_of(tile)) == 1 else tile for tile in image.tile
    ]


def choose_low_bytes(image: ImageFile.ImageFile) -> None:
    """Call before loading. Unpacked in the other byte order, each sample gives its low byte."""

    def other(mode: str) -> str:
        # Grey with alpha has no such form, but is four bytes a pixel: high and low of the grey, then of the alpha.
        return "RGBA" if mode == "LA;16B" else mode[:-1].upper() + _OTHER_ORDER[mode[-1]]

    image.tile = [_with_mode(tile, other(_mode_of(tile))) for tile in image.tile]


def join_bytes(high: Image.Image, low: Image.Image, encoded: bytes) -> np.ndarray:
    """(H, W, channels) uint16."""
    low_bytes = np.asarray(low)
    if high.format == "PNG" and encoded[_PNG_BITS_AT + 1] == 4:  # the colour type of grey with alpha
        low_bytes = low_bytes[..., [1, 1, 1, 3]]
    return np.asarray(high).astype(np.uint16) << 8 | low_bytes


def ppm_values(image: Image.Image, encoded: bytes) -> tuple[np.ndarray, int]:
    """The samples as the file stores them, and its maxval."""
    header = NETPBM_HEADER.match(encoded)
    assert header
    body, count = encoded[header.end() :], image.height * image.width * 3
    values = np.frombuffer(body, ">u2", count) if encoded.startswith(b"P6") else np.array(body.split()[:count], int)
    return values.astype(np.uint16).reshape(image.height, image.width, 3), int(header[1])


def _mode_of(tile: ImageFile._Tile) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _with_mode(tile: ImageFile._Tile, mode: str) -> ImageFile._Tile:
    codec, box, offset, arguments = tile
    return ImageFile._Tile(codec, box, offset, (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode)

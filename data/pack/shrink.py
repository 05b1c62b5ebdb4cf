"""Images that are quicker to load: smaller, of 8 bits, or uncompressed."""

import io
from functools import partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from halfstep.data.images import ppm
from halfstep.data.images.decode import Picture, decode, open_deep, orientation
from halfstep.data.images.deep import ValueRange

QUALITY = 90
LONGEST_SIDE = 65_500  # that a JPEG can have
WORTHWHILE = 0.9  # an image that is not resized is replaced only if it shrinks to this share of its bytes


def shrink(encoded: bytes, max_short_side: int, *, tiled: bool = True) -> bytes:
    """A JPEG of at most that short side. Raises BadImage.

    Decoding time depends on bytes as much as on pixels, so a small image is re-encoded too, if that saves bytes.
    If `tiled`, it has the restart markers that let a crop be decoded alone. They change no pixel.
    """
    picture = Picture(encoded)
    image = _resized(picture, max_short_side)
    if max(image.size) > LONGEST_SIDE:
        return encoded
    save = partial(_saved, image, encoded, "JPEG", quality=QUALITY, subsampling="4:2:0")
    resized = min(picture.width, picture.height) > max_short_side
    if not resized and len(save()) > WORTHWHILE * len(encoded):  # without the markers, so that they decide no pixel
        return encoded
    return save(restart_marker_blocks=int(tiled))


def to_8_bits(encoded: bytes, value_range: ValueRange) -> bytes:
    """A deep image as a PNG of the pixels that a run would see, and any other as it is. Raises BadImage."""
    if not (deep := open_deep(encoded)):
        return encoded
    pixels = decode(encoded, value_range=value_range)
    return _saved(Image.fromarray(pixels[..., 0] if deep.values.ndim == 2 else pixels), encoded, "PNG")


def uncompress(encoded: bytes, max_short_side: int | None) -> bytes:
    """A PPM of at most that short side, with the orientation copied and not applied. Raises BadImage."""
    return ppm.encode(np.asarray(_resized(Picture(encoded), max_short_side)), orientation(encoded))


def shrunk_size(picture: Picture, max_short_side: int | None) -> tuple[int, int]:
    scale = min(1, max_short_side / min(picture.width, picture.height)) if max_short_side else 1
    return round(picture.width * scale), round(picture.height * scale)


def _saved(image: Image.Image, original: bytes, kind: str, **options: Any) -> bytes:
    file, exif = io.BytesIO(), Image.Exif()
    if turn := orientation(original):  # copied and not applied, because each run chooses whether to apply it
        exif[ExifTags.Base.Orientation] = turn
    image.save(file, kind, exif=exif if turn else b"", **options)
    return file.getvalue()


def _resized(picture: Picture, max_short_side: int | None) -> Image.Image:
    image = Image.fromarray(picture.crop((0, 0, picture.width, picture.height)))
    return image.resize(shrunk_size(picture, max_short_side), Image.Resampling.LANCZOS)

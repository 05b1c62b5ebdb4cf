"""The fast decoder, for the JPEGs that make up nearly all of a dataset: whole files in 8-bit colour or grey."""

import struct
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import simplejpeg

from halfstep.data.images.jpeg_tiles import cut

Box = tuple[int, int, int, int]  # left, top, right, bottom

_BASELINE, _PROGRESSIVE, _EXIF, _START_OF_SCAN = 0xC0, 0xC2, 0xE1, 0xDA
_OVERSAMPLING = 2  # a crop is decoded at no less than this many times the size that it is resized to


@dataclass(frozen=True)
class Jpeg:
    encoded: bytes
    width: int
    height: int
    height_at: int | None  # where the header states the height, in a file that is stored top to bottom
    has_exif: bool

    @classmethod
    def recognise(cls, encoded: bytes) -> "Jpeg | None":
        """None for any other file. One with no end marker may be cut short, which this decoder would not report."""
        if not (encoded.startswith(b"\xff\xd8") and encoded.endswith(b"\xff\xd9")):
            return None
        at, has_exif = 2, False
        while at + 10 < len(encoded) and encoded[at] == 0xFF and encoded[at + 1] != _START_OF_SCAN:
            marker, length, bits, height, width, components = struct.unpack_from(">xBHBHHB", encoded, at)
            if marker in (_BASELINE, _PROGRESSIVE):
                usual = bits == 8 and components in (1, 3) and height > 0 and width > 0
                return cls(encoded, width, height, at + 5 if marker == _BASELINE else None, has_exif) if usual else None
            has_exif |= marker == _EXIF
            at += 2 + length
        return None

    def crop(self, box: Box, target: int | None = None, decoded: dict[int, np.ndarray] | None = None) -> np.ndarray:
        """RGB pixels of `box`: fewer of them if it is far larger than `target`. Raises ValueError if it cannot.

        `decoded` keeps the whole picture for other crops, at each scale that one has used. The pixels are the same.
        """
        left, top, right, bottom = box
        spare = min(right - left, bottom - top) // (_OVERSAMPLING * target) if target else 1
        shrink = max(factor for factor in (1, 2, 4, 8) if factor <= max(spare, 1))
        if decoded is not None and shrink not in decoded:
            with suppress(ValueError):  # the damage may lie outside this crop
                decoded[shrink] = _decode(self.encoded, self.width, self.height, shrink)
        pixels, x, y = (decoded[shrink], 0, 0) if decoded and shrink in decoded else self._around(box, shrink)
        return pixels[(top - y) // shrink : (bottom - y) // shrink, (left - x) // shrink : (right - x) // shrink]

    def _around(self, box: Box, shrink: int) -> tuple[np.ndarray, int, int]:
        """Decodes as little as gives the box's exact pixels. Returns that, and its left and top in the picture."""
        if self.height_at is None:
            return _decode(self.encoded, self.width, self.height, shrink), 0, 0
        part = cut(self.encoded, self.height_at, box, margin=shrink)
        if part:
            return _decode(part.encoded, part.width, part.height, shrink), part.left, part.top
        # Told that the picture ends just below the crop, the decoder stops there. Colour is interpolated between
        # rows, so one block more keeps the crop's pixels exact.
        encoded, height = self.encoded, self.height
        if (needed := (box[3] + 31) // 16 * 16) < height:
            whole, height = memoryview(encoded), needed
            encoded = b"".join((whole[: self.height_at], struct.pack(">H", height), whole[self.height_at + 2 :]))
        return _decode(encoded, self.width, height, shrink), 0, 0


def _decode(encoded: bytes, width: int, height: int, shrink: int) -> np.ndarray:
    least = {"min_width": -(-width // shrink), "min_height": -(-height // shrink)} if shrink > 1 else {}
    return simplejpeg.decode_jpeg(encoded, strict=False, **least)

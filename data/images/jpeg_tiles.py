"""Cuts a part out of a JPEG without decoding it, so that a crop costs only its own area.

That takes a restart marker after every tile (a 16×16 MCU of a 4:2:0 image), as `pack` writes them. Each tile is then
coded alone, in whole bytes, and any rectangle of tiles is a JPEG again once its markers are numbered afresh.
"""

import re
import struct
from typing import NamedTuple

TILE = 16

_SAMPLING_420 = b"\x22\x11\x11"
_RESTARTS_THEN_SCAN = b"\xff\xdd\x00\x04\x00\x01\xff\xda\x00\x0c\x03"  # an interval of 1, and all three components
_TO_FIRST_TILE = 20  # bytes from the start of that
_MOST_TABLES = 1024  # bytes between the frame's header and that
_RESTARTS = [bytes((0xFF, 0xD0 + number)) for number in range(8)]  # they take turns
_ANY_RESTART = re.compile(rb"\xff[\xd0-\xd7]")  # within a tile, a 0xFF is always followed by a zero
_END_OF_IMAGE = b"\xff\xd9"


class Part(NamedTuple):
    encoded: bytes
    left: int
    top: int
    width: int
    height: int


def cut(encoded: bytes, height_at: int, box: tuple[int, int, int, int], margin: int) -> Part | None:
    """The tiles within `margin` of `box`. None if that is all of them, or if not every tile has its marker.

    `encoded` is a baseline JPEG, whose height and width are stated at `height_at`. A margin of one decoded pixel gives
    the box the colours that it has in the whole image, which are interpolated between neighbours.
    """
    restarts_at = encoded.find(_RESTARTS_THEN_SCAN, height_at, height_at + _MOST_TABLES)
    if restarts_at < 0 or encoded[height_at + 6 : height_at + 13 : 3] != _SAMPLING_420:
        return None
    height, width = struct.unpack_from(">HH", encoded, height_at)
    down, across, first_tile = -(-height // TILE), -(-width // TILE), restarts_at + _TO_FIRST_TILE
    left, right = _covering(box[0] - margin, box[2] + margin, width)
    top, bottom = _covering(box[1] - margin, box[3] + margin, height)
    count = (bottom - top) * (right - left)
    if count == down * across:
        return None
    tiles = _ANY_RESTART.split(encoded[first_tile:-2])
    if len(tiles) != down * across:  # it is damaged
        return None

    kept = []
    for row in range(top * across, bottom * across, across):
        kept += tiles[row + left : row + right]
    scan = [_END_OF_IMAGE] * (2 * count)
    scan[::2] = kept
    scan[1:-1:2] = (_RESTARTS * (count // 8 + 1))[: count - 1]

    width, height = min(width, right * TILE) - left * TILE, min(height, bottom * TILE) - top * TILE
    header = [encoded[:height_at], struct.pack(">HH", height, width), encoded[height_at + 4 : first_tile]]
    return Part(b"".join(header + scan), left * TILE, top * TILE, width, height)


def _covering(start: int, end: int, side: int) -> tuple[int, int]:
    """Along one axis, the first tile under these pixels and the one after the last."""
    start = min(start, side - TILE)  # the decoder does not interpolate in an image of a few pixels
    return max(start, 0) // TILE, -(-min(end, side) // TILE)

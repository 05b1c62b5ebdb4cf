"""Strips an image's metadata, for when a fault in it makes Pillow refuse good pixels."""

import re

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}  # Adobe's segment stays, since it names the colour space
_AVIF_EXIF_ITEM = re.compile(rb"(?<=infe.{8})Exif", re.DOTALL)


def without_metadata(encoded: bytes) -> bytes:
    """Other formats than PNG, JPEG and AVIF come back as they are."""
    if encoded.startswith(_PNG):
        kept, at = [_PNG], len(_PNG)
        while at + 8 <= len(encoded):
            end = at + 12 + int.from_bytes(encoded[at : at + 4])
            if encoded[at + 4 : at + 8] in _PNG_PIXEL_CHUNKS:
                kept.append(encoded[at:end])
            at = end
        return b"".join(kept)
    if encoded.startswith(b"\xff\xd8"):
        kept, at = [encoded[:2]], 2
        while at + 4 <= len(encoded) and encoded[at] == 0xFF and encoded[at + 1] != 0xDA:  # up to the first scan
            end = at + 2 + int.from_bytes(encoded[at + 2 : at + 4])
            if encoded[at + 1] not in _JPEG_METADATA:
                kept.append(encoded[at:end])
            at = end
        return b"".join([*kept, encoded[at:]])
    if encoded[4:8] == b"ftyp":  # an item of an unknown type is skipped, and no offset moves
        return _AVIF_EXIF_ITEM.sub(b"skip", encoded, count=1)
    return encoded

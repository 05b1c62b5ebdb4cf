"""Smaller training images, which are quicker to decode."""

import io

from PIL import ExifTags, Image

from halfstep.data.decode import Picture, orientation

QUALITY = 90
LONGEST_SIDE = 65_500  # that a JPEG can have
WORTHWHILE = 0.9  # an image that is not resized is replaced only if it shrinks to this share of its bytes


def shrink(encoded: bytes, max_short_side: int) -> bytes:
    """A JPEG of at most that short side. Raises BadImage.

    Decoding time depends on bytes as much as on pixels, so a small image is re-encoded too, if that saves bytes.
    """
    picture = Picture(encoded)
    width, height = picture.width, picture.height
    scale = min(1, max_short_side / min(width, height))
    image = Image.fromarray(picture.crop((0, 0, width, height)))
    image = image.resize((round(width * scale), round(height * scale)), Image.Resampling.LANCZOS)
    if max(image.size) > LONGEST_SIDE:
        return encoded
    shrunk, exif = io.BytesIO(), Image.Exif()
    if turn := orientation(encoded):  # copied and not applied, because each run chooses whether to apply it
        exif[ExifTags.Base.Orientation] = turn
    image.save(shrunk, "JPEG", quality=QUALITY, subsampling="4:2:0", exif=exif if turn else b"")
    return shrunk.getvalue() if scale < 1 or shrunk.tell() <= WORTHWHILE * len(encoded) else encoded

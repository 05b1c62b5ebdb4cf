"""Smaller training images, which are quicker to decode."""

import contextlib
import io
import warnings

from PIL import ExifTags, Image

from ..decode import Picture

QUALITY = 90


def shrink(encoded: bytes, max_short_side: int) -> bytes:
    """A JPEG with that short side, or the same bytes if the image is no larger. Raises BadImage."""
    picture = Picture(encoded)
    width, height = picture.width, picture.height
    scale = max_short_side / min(width, height)
    if scale >= 1:
        return encoded
    image = Image.fromarray(picture.crop((0, 0, width, height)))
    image = image.resize((round(width * scale), round(height * scale)), Image.Resampling.LANCZOS)
    shrunk = io.BytesIO()
    image.save(shrunk, "JPEG", quality=QUALITY, subsampling="4:2:0", exif=_orientation_tag(encoded))
    return shrunk.getvalue()


def _orientation_tag(encoded: bytes) -> bytes:
    """Carried over and not applied, because each run chooses whether to apply it."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # broken metadata is none
        image = Image.open(io.BytesIO(encoded), formats=("JPEG", "PNG", "WEBP"))  # Pillow turns a TIFF as it decodes
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in range(2, 9):
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            return exif.tobytes()
    return b""

"""Any ordinary image file to 8-bit RGB."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from halfstep.data.images import ppm
from halfstep.data.images.deep import DeepImage, ValueRange, is_deep_grey, mend_byte_order
from halfstep.data.images.deep_colour import choose_low_bytes, is_deep_colour, mend_planes
from halfstep.data.images.jpeg import Box, Jpeg
from halfstep.data.images.metadata import without_metadata

MAX_PIXELS = 2**27  # 134 million: room for any camera's photos, and 400 MB once decoded

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # some others run external programs
_ODD_TIFF = "its TIFF header is damaged, or Pillow lacks its sample type, such as 16-bit floats"
_UNIDENTIFIED = {b"\xff\xd8": "its JPEG header is damaged, or it has 12 bits", b"II": _ODD_TIFF, b"MM": _ODD_TIFF}


class BadImage(Exception):
    """The bytes are not a usable image. The message says why."""


class Picture:
    """An image whose size is known. A plain JPEG is not decoded until a crop is asked for."""

    def __init__(
        self, encoded: bytes, *, orient: bool = False, shared: bool = False, value_range: ValueRange | None = None
    ) -> None:
        """With `orient`, the picture is turned as its EXIF data says. If `shared`, its crops share one decode.

        `value_range` is for a deep image, in place of the range that it states.
        """
        self._decoded: dict[int, np.ndarray] | None = {} if shared else None
        jpeg = Jpeg.recognise(encoded)
        if jpeg is not None:
            _check_size(jpeg.width, jpeg.height)
        self._source: Jpeg | np.ndarray
        if jpeg is None or (orient and jpeg.has_exif and orientation(encoded)):
            self._source = _decode_with_pillow(encoded, orient, value_range)
            self.height, self.width = self._source.shape[:2]
        else:
            self._source, self.height, self.width = jpeg, jpeg.height, jpeg.width

    def crop(self, box: Box, target: int | None = None) -> np.ndarray:
        """(H, W, 3) uint8. If it is to be resized to `target` pixels a side, a much larger crop may be downscaled."""
        if isinstance(self._source, Jpeg):
            try:
                return self._source.crop(box, target, self._decoded)
            except ValueError:  # Pillow reads a few rare kinds that the fast decoder does not
                self._source = _decode_with_pillow(self._source.encoded, orient=False)
        left, top, right, bottom = box
        return self._source[top:bottom, left:right]


def decode(encoded: bytes, *, orient: bool = False, value_range: ValueRange | None = None) -> np.ndarray:
    picture = Picture(encoded, orient=orient, value_range=value_range)
    return picture.crop((0, 0, picture.width, picture.height))


def open_deep(encoded: bytes) -> DeepImage | None:
    """None for any other image, of which only the header is read. Raises BadImage."""
    with _explained(encoded):
        header = _open(without_metadata(encoded))
        return _as_deep(_load(encoded), encoded) if is_deep_grey(header) or is_deep_colour(header, encoded) else None


def orientation(encoded: bytes) -> int | None:
    """The EXIF orientation that `orient` follows, or None if that changes nothing."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        image = _open(encoded)
        return None if image.format == "TIFF" else _orientation_of(image, encoded)  # Pillow turns a TIFF itself
    return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def _open(encoded: bytes) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(io.BytesIO(encoded), formats=[name for name in _FORMATS if name in Image.OPEN])


def _decode_with_pillow(encoded: bytes, orient: bool, value_range: ValueRange | None = None) -> np.ndarray:
    with _explained(encoded):
        image = _load(encoded)
        turn = _orientation_of(image, encoded) if orient else None
        # Pillow's own conversion clips deep grey at 255. Of deep colour it takes the top 8 bits.
        if is_deep_grey(image) or (value_range and is_deep_colour(image, encoded)):
            image = _as_deep(image, encoded).to_image(value_range)
        if image.has_transparency_data:  # on white, as a viewer shows it: the colours under the alpha are arbitrary
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        if turn:
            image.info.clear()  # Pillow would rewrite the other tags, and fail on a broken one
            image.getexif()[ExifTags.Base.Orientation] = turn
            ImageOps.exif_transpose(image, in_place=True)
        return np.array(image)


@contextlib.contextmanager
def _explained(encoded: bytes) -> Iterator[None]:
    """Turns whatever Pillow raises into BadImage."""
    if not encoded:
        raise BadImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # odd metadata and large images are harmless here
            yield
    except Image.DecompressionBombError as error:
        raise BadImage(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise BadImage(_UNIDENTIFIED.get(encoded[:2], "it is no image")) from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        raise BadImage(str(error) or type(error).__name__) from error


def _as_deep(image: Image.Image, encoded: bytes) -> DeepImage:
    if is_deep_grey(image):
        return DeepImage.of_grey(image, encoded)
    return DeepImage.of_colour(image, encoded, lambda: _load(encoded, low_bytes=True))


def _load(encoded: bytes, *, low_bytes: bool = False) -> Image.Image:
    try:
        image = _open(encoded)
        _check_size(*image.size)
        if image.format == "TIFF":
            mend_byte_order(image)
            if is_deep_colour(image, encoded):
                mend_planes(image, encoded)
        if low_bytes:
            choose_low_bytes(image)
        image.load()
    except (OSError, SyntaxError, ValueError, RuntimeError):
        if (bare := without_metadata(encoded)) == encoded:
            raise
        return _load(bare, low_bytes=low_bytes)
    return image


def _orientation_of(image: Image.Image, encoded: bytes) -> int | None:
    if image.format == "PPM":
        return ppm.describe(encoded)[2] or None
    with contextlib.suppress(Exception):  # broken metadata must not reject a readable image
        if (value := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):  # 1 is upright
            return int(value)
    return None

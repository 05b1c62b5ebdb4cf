"""Deep images, which are not unsigned bytes: which values are black and white, and the 8 bits between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from halfstep.data.images.deep_colour import NETPBM_HEADER, has_low_bytes, join_bytes, ppm_values

ValueRange = tuple[float, float]  # black, white

_TAG = ExifTags.Base
_SIGNED, _WHITE_IS_ZERO = 2, 0  # values of TIFF's SampleFormat and PhotometricInterpretation
_16_BITS = (0, 65535)
_OPAQUE = (255, 1023, 4095, 16383)  # an alpha of 8 to 14 bits in 16
_NATIVE = {"I;16BS": "I;16NS", "I;32B": "I;32N", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;64BF": "F;64NF"}

# Pillow can unpack these, and only lacks them in its table of TIFFs. 64-bit floats are NumPy's default.
for _order, _format, _bits, _modes in (
    (b"II", 3, 64, ("F", "F;64F")),
    (b"MM", 3, 64, ("F", "F;64BF")),
    (b"MM", 1, 32, ("I", "I;32B")),
):
    TiffImagePlugin.OPEN_INFO.setdefault((_order, 1, (_format,), 1, (_bits,), ()), _modes)


def as_range(ends: Sequence[float] | None) -> ValueRange | None:
    if ends is None:
        return None
    if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError("a value range is two finite numbers, black and then a greater white")
    return float(ends[0]), float(ends[1])


def is_deep_grey(image: Image.Image) -> bool:
    is_signed = getattr(image, "tag_v2", {}).get(_TAG.SampleFormat) == (_SIGNED,)  # Pillow takes 8 bits for unsigned
    return image.mode.startswith("I") or image.mode == "F" or (image.mode == "L" and is_signed)


def mend_byte_order(image: ImageFile.ImageFile) -> None:
    """Call before loading. libtiff swaps a compressed big-endian TIFF's bytes, and Pillow would swap these again."""
    for codec, box, offset, arguments in image.tile[:1]:
        if codec == "libtiff" and isinstance(arguments, tuple) and arguments[0] in _NATIVE:
            image.tile = [ImageFile._Tile(codec, box, offset, (_NATIVE[arguments[0]], *arguments[1:]))]


@dataclass(frozen=True)
class DeepImage:
    values: np.ndarray  # (H, W) or (H, W, channels), as the file stores them
    usual: ValueRange  # for their type
    stated: ValueRange | None = None  # by the file
    is_negative: bool = False
    transparent: int | None = None
    alpha: np.ndarray | None = None
    lacks_low_bytes: bool = False

    @classmethod
    def of_grey(cls, image: Image.Image, encoded: bytes) -> Self:
        values = np.asarray(image)
        usual = (0, 1) if image.mode == "F" else _16_BITS  # 32-bit integers hardly ever fill their type
        if image.format == "TIFF":
            return cls(*_from_tiff(values, usual, image.tag_v2))  # type: ignore[attr-defined]
        if image.format == "PNG":
            return cls(values, usual, _png_range(values, encoded), transparent=image.info.get("transparency"))
        if (header := NETPBM_HEADER.match(encoded)) and (maxval := int(header[1])) < 65535:
            return cls(np.rint(values * (maxval / 65535)).astype(np.uint16), usual, (0, maxval))  # Pillow scales them
        return cls(values, usual)

    @classmethod
    def of_colour(cls, image: Image.Image, encoded: bytes, load_low_bytes: Callable[[], Image.Image]) -> Self:
        if image.format == "PPM":
            values, maxval = ppm_values(image, encoded)
            return cls(values, _16_BITS, (0, maxval) if maxval < 65535 else None)
        is_whole = has_low_bytes(image)
        values = join_bytes(image, load_low_bytes() if is_whole else image, encoded)
        if image.mode == "RGBA":
            return cls(values[..., :3], _16_BITS, alpha=values[..., 3], lacks_low_bytes=not is_whole)
        return cls(values, _16_BITS, lacks_low_bytes=not is_whole)

    def to_image(self, value_range: ValueRange | None = None) -> Image.Image:
        pixels = self._to_8_bits(value_range)
        mode = "L" if pixels.ndim == 2 else {3: "RGB", 4: "CMYK"}[pixels.shape[2]]
        image = Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
        if self.alpha is not None:
            opaque = int(self.alpha.max()) if self.alpha.max() in _OPAQUE else 65535
            image.putalpha(Image.fromarray((self.alpha.astype(np.uint32) * 256 // (opaque + 1)).astype(np.uint8)))
        return image

    def _to_8_bits(self, value_range: ValueRange | None) -> np.ndarray:
        """Values outside the range are clipped, and NaN is black."""
        black, white = value_range or self.stated or self.usual
        if self.lacks_low_bytes and (black, white) != _16_BITS:
            raise ValueError("Pillow reads only the top 8 bits of a compressed planar TIFF. Save it interleaved")
        if self.values.dtype.kind == "f":
            grey = np.nan_to_num((self.values - black) * (255 / (white - black)) + 0.5)
        elif (black, white) == _16_BITS:
            grey = self.values >> 8
        else:  # by way of 16 bits, so that any range of whole bits gives its top 8
            grey = np.rint((self.values - float(black)) / (white - black) * 65535) / 256
        grey = grey.clip(0, 255).astype(np.uint8)
        if self.transparent is not None:
            grey[self.values == self.transparent] = 255
        return 255 - grey if self.is_negative else grey


def _from_tiff(
    values: np.ndarray, usual: ValueRange, tags: Mapping[int, Any]
) -> tuple[np.ndarray, ValueRange, ValueRange | None, bool]:
    def tag(number: int, default: float) -> float:
        value = np.ravel(tags.get(number, ()))
        return float(value[0]) if value.size and value.dtype.kind in "iuf" else default

    bits, is_signed, is_float = tag(_TAG.BitsPerSample, 16), tag(_TAG.SampleFormat, 1) == _SIGNED, usual == (0, 1)
    if bits == 8:
        values, usual = values.view(np.int8), (-128, 127)
    elif bits == 16 and is_signed:
        usual = (-32768, 32767)
    elif bits == 32 and not (is_signed or is_float):
        values = values.view(np.uint32)  # Pillow has only the signed type
    low, high = (0, 4095) if bits == 12 else usual
    if not is_float:  # these two are 16-bit integers
        low, high = tag(_TAG.MinSampleValue, low), tag(_TAG.MaxSampleValue, high)
    low, high = tag(_TAG.SMinSampleValue, low), tag(_TAG.SMaxSampleValue, high)
    # Some writers leave a maximum of 1 or 255 there, whatever the image holds.
    is_stated = (low, high) != usual and 0 < high - low < np.inf and np.mean(values > high) <= 0.5
    return values, usual, (low, high) if is_stated else None, tag(_TAG.PhotometricInterpretation, 1) == _WHITE_IS_ZERO


def _png_range(values: np.ndarray, encoded: bytes) -> ValueRange | None:
    """PNG scales samples up to 16 bits, so sBIT usually changes nothing. Some writers leave them in the low bits."""
    at = encoded.find(b"\0\0\0\1sBIT", 0, encoded.find(b"IDAT"))
    if at < 0 or not 0 < (bits := encoded[at + 8]) < 16:
        return None
    # In a scaled image that is this dark, the bits that were added hold 0 or, from rounding, 1.
    is_unscaled = values.max() < 2**bits and (values % 2 ** (16 - bits) > 1).any()
    return (0, 2**bits - 1) if is_unscaled else None

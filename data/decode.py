"""Image files to RGB."""

from pathlib import Path

from PIL import Image

from .errors import DataError


def decode(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read {path} ({error}). Replace or remove it.") from error

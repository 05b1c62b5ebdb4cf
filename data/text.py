"""Decodes the text that users bring: UTF-8, UTF-16 with a byte order mark, and class names in Windows-1252."""

import codecs
import re
from pathlib import Path


def decode_utf8(encoded: bytes) -> str:
    """Other bytes are kept as they are in file names, so that a listed path still names the same file."""
    return encoded.decode(errors="surrogateescape")


def decode_lines(encoded: bytes) -> list[str]:
    is_utf16 = encoded.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = encoded.decode("utf-16", errors="replace") if is_utf16 else decode_utf8(encoded)
    return re.split(r"\r\n|\r|\n", text.replace("\ufeff", "").rstrip("\x1a"))


def read_lines(path: Path, most_bytes: int = -1) -> list[str]:
    with path.open("rb") as file:
        return decode_lines(file.read(most_bytes))


def decode_name(name: str) -> str:
    """Reads a name that is not UTF-8 as Windows-1252, which old Windows programs write."""
    encoded = name.encode(errors="surrogateescape")
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("cp1252", errors="backslashreplace")

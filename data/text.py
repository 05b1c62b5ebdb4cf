"""Turns the bytes of a user's text into a string."""

import re

import webencodings

from halfstep.data.errors import DataError

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def decode(content: bytes, encoding: str | None, where: object) -> str:
    """A byte order mark wins over `encoding`, which is UTF-8 by default."""
    try:
        text, _ = webencodings.decode(content, encoding or "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        raise DataError(
            f"{where} is not {encoding or 'UTF-8'} text: it has the bytes {around!r}.\nName its encoding, as in "
            "data.encoding=cp1252 (Western Europe) or data.encoding=cp1251 (Cyrillic), or save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DataError(f"{where} has NUL characters in it. Save it as UTF-8 text, or set data.encoding=utf-16le.")
    return str(text)


def is_utf8(file_name: str) -> bool:
    return not _ESCAPED_BYTE.search(file_name)

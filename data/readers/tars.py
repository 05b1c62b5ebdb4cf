"""Finds where each file lies in a tar, without reading the files."""

import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import is_image, is_junk

TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)

_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MOST_PADDING = 2**20


class Member(NamedTuple):
    name: str
    offset: int  # from the start of the file, even in a tar within a tar
    length: int


def members(file: BinaryIO, within: Member | None = None) -> Iterator[Member]:
    """The files of a tar, or of the tar that is its member `within`, without junk."""
    path = Path(file.name)
    start, end = (within.offset, within.offset + within.length) if within else (0, os.fstat(file.fileno()).st_size)
    magic = os.pread(file.fileno(), 6, start)
    if program := next((program for prefix, program in _COMPRESSORS.items() if magic.startswith(prefix)), None):
        raise DataError(
            f"{path} is compressed, so its images cannot be read in place. Make it a plain .tar with `{program} -d`."
        )
    damaged = DataError(f"{path} is cut short or damaged{f' in {within.name}' if within else ''}. Get it again.")
    try:
        file.seek(start)
        tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
        for info in tar:
            if info.isdir() or is_junk(info.name):
                continue
            if info.isreg() and not info.issparse():
                if info.offset_data + info.size > end:
                    raise damaged
                yield Member(info.name.removeprefix("./"), info.offset_data, info.size)
            elif is_image(info.name):
                raise DataError(f"{info.name} in {path} is a link. Make the tar with --dereference --hard-dereference.")
    except tarfile.TarError as error:
        raise damaged from error
    # tarfile stops silently at a bad header, or at the zeros of a download that was allocated and not finished.
    file.seek(tar.offset)
    if not tarfile.BLOCKSIZE <= end - tar.offset <= _MOST_PADDING or any(file.read(end - tar.offset)):
        raise damaged

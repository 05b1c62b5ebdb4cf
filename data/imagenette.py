"""Imagenette: ten of ImageNet's classes, published by fast.ai (https://github.com/fastai/imagenette)."""

import hashlib
import http.client
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from halfstep.data.errors import DataError

URL = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz"
MD5 = "3df6f0d01a2c9592104656642f5e78a3"  # as torchvision's Imagenette lists it


def imagenette_folder(cache: Path) -> Path:
    """The set's folder inside `cache`, downloaded and checked on first use. It appears whole or not at all."""
    folder = cache / "imagenette2-320"
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "imagenette.lock"):
            if not folder.is_dir():  # another rank may have held the lock
                with tempfile.TemporaryDirectory(dir=cache) as scratch, tempfile.TemporaryFile(dir=cache) as archive:
                    _download(archive)
                    _unpack(archive, Path(scratch, "set"))
                    Path(scratch, "set").rename(folder)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f"cannot download {URL} into {cache}: {getattr(error, 'reason', error)}.\n"
            "Try again, or unpack that archive yourself and use data=folder data.root=PATH."
        ) from error
    return folder


def _download(archive: BinaryIO) -> None:
    print(f"Downloading {URL}", file=sys.stderr)
    console, digest = Console(stderr=True), hashlib.md5(usedforsecurity=False)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urllib.request.urlopen(URL, timeout=60) as response,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("imagenette", total=response.length)
        while chunk := response.read(2**20):
            digest.update(chunk)
            progress.advance(task, archive.write(chunk))
    if digest.hexdigest() != MD5:
        raise DataError(f"the download of {URL} is damaged or cut short: its MD5 is not {MD5}. Try again.")
    archive.seek(0)


def _unpack(archive: BinaryIO, folder: Path) -> None:
    """Only the images, as ROOT/SPLIT/CLASS/NAME: the list of noisy labels beside them is for another purpose."""
    with tarfile.open(fileobj=archive, mode="r|gz") as members:
        for member in members:
            parts = PurePosixPath(member.name).parts[1:]
            if len(parts) == 3 and ".." not in parts and member.isfile() and (content := members.extractfile(member)):
                path = folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)

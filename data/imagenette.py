"""Imagenette: ten of ImageNet's classes, published by fast.ai (https://github.com/fastai/imagenette)."""

import hashlib
import http.client
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath

from filelock import FileLock

from halfstep.data.errors import DataError
from halfstep.data.files import create_folder
from halfstep.data.progress import progress_bar

URL = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz"
MD5 = "3df6f0d01a2c9592104656642f5e78a3"  # as torchvision's Imagenette lists it


def imagenette_folder(cache: Path) -> Path:
    """The dataset's folder inside `cache`, downloaded and checked on first use. It appears whole or not at all."""
    folder = cache / "imagenette2-320"
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "imagenette.lock"):  # so that only one rank downloads
                create_folder(folder, _download)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f"cannot download {URL} into {cache}: {getattr(error, 'reason', error)}.\n"
            "Try again, or unpack that archive yourself and use data=folder data.root=PATH."
        ) from error
    return folder


def _download(folder: Path) -> None:
    """Not with torchvision's downloader, which has no timeout and unpacks whatever an archive holds."""
    print(f"Downloading {URL}", file=sys.stderr)
    with tempfile.TemporaryFile(dir=folder.parent) as archive, urllib.request.urlopen(URL, timeout=60) as response:
        with progress_bar() as progress:
            shutil.copyfileobj(progress.wrap_file(response, response.length or 0, description=folder.name), archive)
        archive.seek(0)
        if hashlib.file_digest(archive, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() != MD5:
            raise DataError(f"the download of {URL} is damaged or cut short: its MD5 is not {MD5}. Try again.")
        archive.seek(0)
        with tarfile.open(fileobj=archive, mode="r|gz") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
            for member in tar:
                parts = PurePosixPath(member.name).parts  # only ROOT/SPLIT/CLASS/NAME, not the list of noisy labels
                if member.isfile() and len(parts) == 4 and parts[0] == folder.name and ".." not in parts:
                    tar.extract(member, folder.parent, set_attrs=False)

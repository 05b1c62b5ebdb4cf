"""Imagenette: ten of ImageNet's classes, published by fast.ai (https://github.com/fastai/imagenette)."""

import http.client
import sys
from pathlib import Path

from filelock import FileLock

from halfstep.data.errors import DataError
from halfstep.data.files import create_folder
from halfstep.data.waiting import note_reading, watched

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
    except (OSError, RuntimeError, http.client.HTTPException) as error:  # RuntimeError is for a wrong MD5
        raise DataError(
            f"cannot download {URL} into {cache}: {str(getattr(error, 'reason', error)).rstrip('.')}.\n"
            "Try again, or unpack that archive yourself and use data=folder data.root=PATH."
        ) from error
    return folder


@watched
def _download(folder: Path) -> None:
    from torchvision.datasets.utils import download_and_extract_archive  # which takes seconds to import

    print(f"Downloading {URL}", file=sys.stderr)
    note_reading(URL)
    download_and_extract_archive(URL, folder.parent, md5=MD5)
    (folder / "noisy_imagenette.csv").unlink(missing_ok=True)  # a second set of labels, with errors on purpose

"""Reads a checkpoint's plain values, such as its config and classes, without torch, which takes seconds to import."""

import io
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class _Skipped(dict[Any, Any]):
    """Stands in for any object that the pickle would build: a tensor, or the OrderedDict of a state dict."""

    def __init__(self, *_: Any) -> None:
        super().__init__()


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing, so no code that a file names can run."""

    def find_class(self, module: str, name: str) -> type:
        return _Skipped

    def persistent_load(self, storage: Any) -> None:
        """The tensors' bytes are in other records of the archive, which are never read."""


def read_metadata(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Those of `keys` that the checkpoint has. torch.save writes a zip archive, with one pickle in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            (record,) = [each for each in archive.infolist() if each.filename.endswith("/data.pkl")]
            if not record.CRC:  # torch can be told to leave checksums out, and zipfile checks any that a record has
                del record.CRC
            pickled = archive.read(record)
        content = _PlainUnpickler(io.BytesIO(pickled)).load()
        return {key: content[key] for key in keys if key in content}
    except Exception as error:  # zipfile and pickle each raise many kinds
        raise ValueError(f"{path} is not a readable checkpoint") from error

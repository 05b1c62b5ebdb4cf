"""The folder that an evaluation writes to. It never holds another's files of the same names."""

import errno
import fcntl
import itertools
import os
import time
from contextlib import ExitStack
from pathlib import Path

from halfstep.engine.config import Config
from halfstep.engine.runtime.errors import UserError

_LOCK = ".eval.lock"  # it also marks the folder as an evaluation's
_FILES_OF_A_RUN = ("checkpoints", "config.yaml", "metrics.jsonl", "result.json")
_OWN_FILES = ("predictions.csv", "per_class.csv", "confused_pairs.csv", "mistakes.png")


def claim_folder(config: Config, held: ExitStack) -> Path:
    """No other evaluation can have the folder until `held` closes."""
    try:
        folder = _own_folder(Path(os.path.expanduser(config.run.dir))) if config.run.dir else _new_folder(config)
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"cannot create {error.filename}: {error.strerror}. Choose another run.dir.") from error
    held.callback(os.close, lock)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
            raise UserError(f"another evaluation is running in {folder}. Choose another run.dir.") from error
    return folder


def _own_folder(folder: Path) -> Path:
    is_an_evaluation = (folder / _LOCK).exists() and not (folder / "metrics.jsonl").exists()
    if is_an_evaluation or not any((folder / name).exists() for name in (*_FILES_OF_A_RUN, *_OWN_FILES)):
        return folder
    return _own_folder(folder / "eval")


def _new_folder(config: Config) -> Path:
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{config.model.name}_{config.precision.name}_eval"
    for attempt in itertools.count(1):
        folder = Path("runs") / (name if attempt == 1 else f"{name}_{attempt}")
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError

"""The folder that a run writes to. One job at a time holds it."""

import errno
import fcntl
import hashlib
import itertools
import os
import sys
import time
from pathlib import Path

from omegaconf import OmegaConf

from halfstep.engine.config import Config
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import write_text

_RUNS = Path("runs")
_LOCK = ".lock"


class RunDir:
    """Rank 0's hold on the folder."""

    def __init__(self) -> None:
        self._lock: int | None = None

    def claim(self, config: Config) -> Path:
        launch = _launch_id(config)
        try:
            folder = Path(config.run.dir).expanduser() if config.run.dir else _restarted(launch) or _new_folder(config)
            (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"cannot create {error.filename}: {error.strerror}. Choose another run.dir.") from error
        try:
            # The kernel drops this lock when its process dies. Unlike flock's, the loader's workers do not inherit it.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"another job is running in {folder}. Stop it, or choose another run.dir.") from error
            print(f"warning: {folder} cannot be locked ({error.strerror}): start no other job in it.", file=sys.stderr)
        os.ftruncate(self._lock, 0)
        os.write(self._lock, launch)
        return folder

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)


def begin_run(folder: Path, config: Config) -> None:
    (folder / "result.json").unlink(missing_ok=True)  # a run that goes on is no longer finished
    write_text(folder / "config.yaml", OmegaConf.to_yaml(OmegaConf.structured(config)))


def _launch_id(config: Config) -> bytes:
    """The same for each attempt of one `torchrun --max-restarts`, which has a log folder of its own. Else empty."""
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents  # LOGS/attempt_N/RANK/error.json
    return hashlib.sha256(f"{logs[2]} {config}".encode()).hexdigest().encode() if len(logs) > 2 else b""


def _restarted(launch: bytes) -> Path | None:
    locks = [lock for lock in _RUNS.glob(f"*/{_LOCK}") if os.access(lock, os.R_OK)] if launch else []
    return next((lock.parent for lock in locks if lock.read_bytes() == launch), None)


def _new_folder(config: Config) -> Path:
    choices = {"fused" if choice == "auto" else choice for choice in vars(config.ops).values()}
    path = "apex" if "apex" in choices else choices.pop() if len(choices) == 1 else "mixed"
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{config.model.name}_{config.precision.name}_{path}"
    _RUNS.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = _RUNS / (name if attempt == 1 else f"{name}_{attempt}")
        try:
            folder.mkdir()  # atomic, so of two jobs that start in one second only one gets each name
        except FileExistsError:
            continue
        return folder
    raise AssertionError

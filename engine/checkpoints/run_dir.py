"""The folder that a job writes to. It is locked by one job at a time, until that job's ExitStack `held` closes."""

import errno
import fcntl
import itertools
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from halfstep.engine.runtime.errors import UserError, file_errors

_RUNS = Path("runs")
_LOCK = ".lock"
_EVAL_LOCK = ".eval.lock"  # it also marks the folder as an evaluation's
_FILES_OF_A_RUN = ("checkpoints", "config.yaml", "metrics.jsonl", "result.json")
_FILES_OF_AN_EVALUATION = ("predictions.csv", "per_class.csv", "confused_pairs.csv", "mistakes.png")


def claim_for_training(run_dir: str | None, label: str, launch: bytes, held: ExitStack) -> Path:
    """With no `run_dir`, a restart of the same `launch` gets its folder back, and any other job a new one."""
    with file_errors("create", run_dir, "Choose another run.dir."):
        folder = Path(os.path.expanduser(run_dir)) if run_dir else _restarted(launch) or _new_folder(label)
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        lock = _lock(folder / _LOCK, "job", held)
    os.ftruncate(lock, 0)
    os.write(lock, launch)
    return folder


def claim_for_evaluation(run_dir: str | None, label: str, held: ExitStack) -> Path:
    """Uses a subfolder if the folder has files that an evaluation would overwrite but did not write."""
    with file_errors("create", run_dir, "Choose another run.dir."):
        folder = _free_for_evaluation(Path(os.path.expanduser(run_dir))) if run_dir else _new_folder(label)
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder / _EVAL_LOCK, "evaluation", held)
    return folder


def _lock(path: Path, holder: str, held: ExitStack) -> int:
    lock, folder = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), path.parent
    held.callback(os.close, lock)
    try:
        # The kernel drops this lock when its process dies. Unlike flock's, the loader's workers do not inherit it.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UserError(f"another {holder} is running in {folder}. Stop it, or choose another run.dir.") from error
        print(f"warning: {folder} cannot be locked ({error.strerror}): start no other job in it.", file=sys.stderr)
    return lock


def _restarted(launch: bytes) -> Path | None:
    locks = [lock for lock in _RUNS.glob(f"*/{_LOCK}") if os.access(lock, os.R_OK)] if launch else []
    return next((lock.parent for lock in locks if lock.read_bytes() == launch), None)


def _free_for_evaluation(folder: Path) -> Path:
    is_an_evaluation = (folder / _EVAL_LOCK).exists() and not (folder / "metrics.jsonl").exists()
    if is_an_evaluation or not any((folder / name).exists() for name in (*_FILES_OF_A_RUN, *_FILES_OF_AN_EVALUATION)):
        return folder
    return _free_for_evaluation(folder / "eval")


def _new_folder(label: str) -> Path:
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    _RUNS.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = _RUNS / (name if attempt == 1 else f"{name}_{attempt}")
        try:
            folder.mkdir()  # atomic, so of two jobs that start in one second only one gets each name
        except FileExistsError:
            continue
        return folder
    raise AssertionError

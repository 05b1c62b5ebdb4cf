"""The folder that a job writes to. It is locked by one job at a time, until that job's ExitStack `held` closes."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import yaml
from filelock import FileLock, SoftFileLock, Timeout

from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.checkpoints.new_folder import OWNER, new_folder
from halfstep.engine.config.keys import is_saved_config
from halfstep.engine.runtime.errors import UserError, file_errors

_KERNEL_LOCK, _SOFT_LOCK = ".flock", ".running"
_EVAL_MARK = ".eval.lock"  # marks the folder as an evaluation's
_FILES_OF_A_RUN = ("checkpoints", "config.yaml", "metrics.jsonl", "result.json")
_REPLACED_BY_A_RUN = ("config.yaml", "metrics.jsonl", "result.json", "trace-rank*.json")
_FILES_OF_AN_EVALUATION = ("predictions.csv", "per_class.csv", "confused_pairs.csv", "mistakes.png")


def claim_for_training(
    run_dir: str | None, label: str, launch: bytes, held: ExitStack, name: str | None = None
) -> Path:
    """With no `run_dir`, a restart of the same `launch` gets its folder back, and any other job a new one."""
    with file_errors("create", run_dir, "Choose another run.dir."):
        folder = Path(os.path.expanduser(run_dir)) if run_dir else new_folder(label, launch)
        if foreign := _foreign_files(folder, name):
            raise UserError(
                f"{folder} holds {', '.join(foreign)}, which this run would replace but did not write. "
                "Choose another run.dir, or move them away."
            )
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        _lock(folder, held)
        # A new file, held open so that no other gets its inode. Where locks reach only one node, an earlier job
        # sees by that inode that the folder is no longer its own.
        (folder / OWNER).unlink(missing_ok=True)
        held.enter_context((folder / OWNER).open("xb", buffering=0)).write(launch)
    return folder


def claim_for_evaluation(run_dir: str | None, label: str, held: ExitStack) -> Path:
    """Uses a subfolder if the folder has files that an evaluation would overwrite but did not write."""
    with file_errors("create", run_dir, "Choose another run.dir."):
        folder = free_for_evaluation(Path(os.path.expanduser(run_dir))) if run_dir else new_folder(label)
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder, held)
        (folder / _EVAL_MARK).touch()
    return folder


def _foreign_files(folder: Path, name: str | None) -> list[str]:
    """What a run would overwrite. A run writes config.yaml first, so that tells whose the other files are."""
    config, lock = folder / "config.yaml", folder / OWNER
    checkpoints = [path for each in checkpoint.NAMES if (path := folder / "checkpoints" / each).exists()]
    if config.exists():  # alone, it is a copy that the user has put there to start from
        is_a_run = _holds_saved_config(config) and (lock.exists() or bool(checkpoints))
    else:
        is_a_run = any(map(_is_checkpoint, checkpoints))
    found = [] if is_a_run else [*(path for each in _REPLACED_BY_A_RUN for path in folder.glob(each)), *checkpoints]
    if lock.exists() and not re.fullmatch(rb"[0-9a-f]{64}|", lock.read_bytes()):
        found.append(lock)
    if name and (folder / name / "config.yaml").exists():  # another run, whose curves this one would take for stale
        found += (folder / name).glob("events.out.tfevents.*")
    return [str(path.relative_to(folder)) for path in found]


def _holds_saved_config(path: Path) -> bool:
    try:
        return is_saved_config(yaml.load(path.read_bytes(), yaml.BaseLoader))
    except yaml.YAMLError:
        return False


def _is_checkpoint(path: Path) -> bool:
    try:
        return bool(checkpoint.read(path))
    except UserError:
        return False


def _lock(folder: Path, held: ExitStack) -> None:
    advice = "Stop it, or choose another run.dir."
    try:
        # The kernel drops this one when its process dies.
        held.enter_context(FileLock(folder / _KERNEL_LOCK, timeout=0, fallback_to_soft=False))
    except Timeout as error:
        raise UserError(f"another job is running in {folder}. {advice}") from error
    except (OSError, NotImplementedError):  # a file system without locks
        try:
            held.enter_context(SoftFileLock(folder / _SOFT_LOCK, timeout=0))
        except Timeout as error:
            raise UserError(
                f"another job is running in {folder}. {advice}\n"
                f"If it was killed on another machine, delete {folder / _SOFT_LOCK}: this file system cannot tell."
            ) from error


def free_for_evaluation(folder: Path) -> Path:
    """Where an evaluation that is given `folder` writes, or has written."""
    is_an_evaluation = (folder / _EVAL_MARK).exists() and not (folder / "metrics.jsonl").exists()
    if is_an_evaluation or not any((folder / name).exists() for name in (*_FILES_OF_A_RUN, *_FILES_OF_AN_EVALUATION)):
        return folder
    return free_for_evaluation(folder / "eval")

"""Trains one run in a process of its own, so that no arm inherits the other's caches, tuning or memory."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity.arms import as_override
from halfstep.scripts.parity.runs import is_finished

_TRAINER = Path(__file__).parents[2] / "train.py"
_PR_SET_PDEATHSIG = 1
# The trainer's message ends where another rank repeats it, or where torchrun starts its own account.
_COMPLAINT = re.compile(r"^error: (.+?)(?=error: |^\[?[IWE]\d{4} |^\[rank|^Traceback|\Z)", re.MULTILINE | re.DOTALL)


def train(folder: Path, overrides: Sequence[str], ranks: int, lock: int) -> None:
    """The run holds the file descriptor `lock` too, so the study stays locked for as long as anything writes to it."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher = [sys.executable, *(torchrun if ranks > 1 else [])]
    command = [*launcher, str(_TRAINER), *overrides, as_override("run.dir", str(folder))]
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "stderr.log"
    with (
        log.open("wb") as stderr,
        subprocess.Popen(
            command, stderr=stderr, pass_fds=[lock], preexec_fn=partial(_end_with, os.getpid())
        ) as process,
    ):
        try:
            code = process.wait()
        finally:
            process.terminate()  # not kill: torchrun needs the chance to stop its ranks
    said = log.read_text(errors="replace")
    if code or not is_finished(folder):
        if code:
            ending = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
        else:
            ending = "reached run.time_limit_minutes"
        complaint = _COMPLAINT.search(said)
        cause = complaint[1].strip() if complaint else f"the run {ending}."
        raise UserError(f"{cause}\nThe study stops here, and the same command goes on with it. See {log}")
    sys.stderr.write(said)  # warnings, such as a kernel that fell back


def _end_with(parent: int) -> None:
    """A study that is killed outright must not leave a run holding the GPUs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:  # it died just before that
        os._exit(1)

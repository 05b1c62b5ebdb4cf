"""Trains one run in a process of its own, so that no arm inherits the other's caches, tuning or memory."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.parity.arms import as_override
from halfstep.scripts.parity.runs import is_finished
from halfstep.scripts.processes import ROOT, Process, python

# The trainer's message ends where another rank repeats it, or where torchrun starts its own report.
_ERROR = re.compile(r"^error: (.+?)(?=error: |^\[?[IWE]\d{4} |^\[rank|^Traceback|\Z)", re.MULTILINE | re.DOTALL)


def train(folder: Path, overrides: Sequence[str], ranks: int, lock: int) -> None:
    """The run holds the file descriptor `lock` too, so the study stays locked for as long as anything writes to it."""
    command = python(str(ROOT / "train.py"), *overrides, as_override("run.dir", str(folder)), ranks=ranks)
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "stderr.log"
    with log.open("wb") as stderr, Process(command, stderr=stderr, pass_fds=[lock], start_new_session=False) as process:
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
        error = _ERROR.search(said)
        cause = error[1].strip() if error else f"the run {ending}."
        raise UserError(f"{cause}\nThe study stops here, and the same command resumes it. See {log}")
    sys.stderr.write(said)  # warnings, such as a kernel that fell back

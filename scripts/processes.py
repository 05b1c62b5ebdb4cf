"""The one way in which the commands start, watch and end other processes."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

import psutil

from halfstep.engine.runtime.errors import UserError

ROOT = Path(__file__).parents[1]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SKIPPED_EXIT_CODE = 77
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def python(*arguments: str, ranks: int = 1, always_torchrun: bool = False) -> list[str]:
    """The command that runs a script, or `-m MODULE`, with `ranks` processes on this machine."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 or always_torchrun else []), *arguments]


class Process(subprocess.Popen):
    """By default it has a session of its own. It gets SIGTERM if its parent dies."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] = {}, **options: Any) -> None:
        # Or gloo looks up the host's name. Under torchrun there may be other nodes to reach.
        local = {} if "TORCHELASTIC_RUN_ID" in os.environ else {"GLOO_SOCKET_IFNAME": LOOPBACK}
        is_main_thread = threading.current_thread() is threading.main_thread()  # the signal follows the thread's end
        super().__init__(
            command,
            env={**local, **os.environ, **env},
            stdin=subprocess.DEVNULL,
            preexec_fn=partial(end_with, os.getpid()) if is_main_thread else None,
            **{"start_new_session": True, **options},
        )

    def kill(self) -> None:
        """Kills it and all that it started, since ranks and workers would keep the GPU's memory, and waits for it."""
        if self.poll() is None:
            kill_family(self.pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # descendants that have outlived it
        self.wait()


def end_with(parent: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:  # the parent died before prctl took effect
        os._exit(1)


def family_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        first = psutil.Process(pid)
        return [first, *first.children(recursive=True)]
    return []


def kill_family(pid: int) -> None:
    """Kills `pid` and its descendants. It must not have been reaped, or the id could belong to another process."""
    stopped: set[psutil.Process] = set()
    while running := set(family_of(pid)) - stopped:  # suspend first, or one could fork before it is killed
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped |= running
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class TrainingJob:
    """A training job, watched through its log."""

    def __init__(self, overrides: Sequence[str], ranks: int = 1) -> None:
        self.log: list[str] = []
        command = python(str(ROOT / "train.py"), *overrides, ranks=ranks)
        self.process = Process(command, stdout=PIPE, stderr=STDOUT, text=True)

    def steps(self) -> Iterator[int]:
        """Each step as the job logs it. Raises if the job fails."""
        assert self.process.stdout
        for line in self.process.stdout:
            self.log.append(line)
            if logged := re.match(r"step (\d+)/", line):
                yield int(logged[1])
        if self.process.wait():
            raise UserError(f"the job failed:\n{''.join(self.log[-20:])}")

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()  # the log closes when the last of its processes has ended

    def __enter__(self) -> "TrainingJob":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

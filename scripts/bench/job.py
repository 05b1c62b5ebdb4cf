"""A training job in processes of its own, watched through its log."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.processes import LOOPBACK, kill_family

_TRAIN = Path(__file__).parents[2] / "train.py"


class Job:
    def __init__(self, overrides: Sequence[str], ranks: int = 1) -> None:
        command = [sys.executable]
        if ranks > 1:
            rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
        self.log: list[str] = []
        self.process = subprocess.Popen(
            [*command, str(_TRAIN), *overrides],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"GLOO_SOCKET_IFNAME": LOOPBACK, **os.environ},
        )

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
        """SIGKILL for every process, as when the machine goes."""
        if self.process.poll() is None:
            kill_family(self.process.pid)
        self.process.communicate()  # the log closes when the last of them has gone

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

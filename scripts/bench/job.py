"""A training job in processes of its own, watched through its log."""

import re
from collections.abc import Iterator, Sequence
from subprocess import PIPE, STDOUT

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.processes import ROOT, Process, python


class Job:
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

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

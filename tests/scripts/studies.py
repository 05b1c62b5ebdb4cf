"""A parity study whose runs train in the test's own process."""

import dataclasses
import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from tests.support.runs import train

BASELINE, CANDIDATE = "baseline_ops_reference", "candidate_ops_fused"


@dataclasses.dataclass
class Study:
    folder: Path
    overrides: list[str]
    code: int = -1

    @property
    def arguments(self):
        return ["--seeds=2", *self.overrides, "--margin", "5", "seed=7", "--skip-audit"]

    @property
    def findings(self):
        return json.loads((self.folder / "parity.json").read_text())


def train_in_this_process(patch):
    """A new process would spend longer importing torch than training."""

    def finished_process(command, **_):
        _python, _script, *overrides = command
        train(*overrides)
        return nullcontext(SimpleNamespace(wait=lambda: 0, terminate=lambda: None))

    patch.setattr("halfstep.scripts.parity.study.Process", finished_process)

"""Whole programs on `device=cuda`, each in a process of its own on the simulated card."""

import os
import textwrap

import pytest

from halfstep.models.resnet import Architecture
from tests.support import simulated_gpu
from tests.support.bottlenecks import SMALL_RESNEXT
from tests.support.runs import finish, start

PRELUDE = """
import gc, atexit, torch
from halfstep.models.resnet import ARCHITECTURES, Architecture
from tests.support.simulated_gpu import shortcuts

atexit.register(gc.freeze)  # collecting all of torch at exit takes a second
shortcuts.time_once(setattr)
"""
COMMAND = """
if __name__ == "__main__":
    from halfstep.__main__ import main
    main()
"""
# Most have only the blocks that it takes to launch every kernel of their kind.
NETWORKS = {
    "resnet": Architecture((1, 1, 0, 0), stem_width=16),
    "resnext": Architecture((1, 0, 0, 0), groups=4, group_width=4, stem_width=16),
    "basic": Architecture((1, 0, 0, 0), bottleneck=False, stem_width=8),
    "four stages": SMALL_RESNEXT,
}


class Card:
    def __init__(self, stub, folder):
        self.stub, self.folder = stub, folder

    def environment(self, card=simulated_gpu.H100, **options):
        return simulated_gpu.environment(self.stub, card, **options) | {"HALFSTEP_CACHE": str(self.folder / "cache")}

    def start(self, *arguments, code="", network=None, card=simulated_gpu.H100, ranks=1, env=None, **options):
        """Runs `code`, and then `halfstep ARGUMENTS` if there are any. `network` takes the place of resnet18."""
        lines = [PRELUDE]
        if options.get("dry"):
            lines.append("shortcuts.pass_audits(setattr)")
        elif not options.get("compiled"):
            lines.append("shortcuts.use_coarse_tiles(setattr)")
        if network:
            lines.append(f"ARCHITECTURES['resnet18'] = {NETWORKS[network]}")
        lines.append(textwrap.dedent(code))
        if arguments:
            lines.append(COMMAND)
        program = self.folder / "program.py"
        program.write_text("\n".join(lines))
        variables = self.environment(card, count=ranks, **options) | (env or {})
        return start(program, *arguments, cwd=self.folder, env=variables, ranks=ranks)

    def run(self, *arguments, exit_code=0, **options):
        return finish(self.start(*arguments, **options), exit_code)


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated_gpu")
    try:
        simulated_gpu.build(folder)
    except simulated_gpu.BuildError as error:
        if os.environ.get("HALFSTEP_REQUIRE_SIMULATED_GPU"):
            raise
        pytest.skip(str(error))
    return folder


@pytest.fixture
def card(stub, tmp_path):
    return Card(stub, tmp_path)


@pytest.fixture
def on_cuda(tiny):
    """Overrides for a run of 2 steps. Its validation has a whole batch and a short one."""
    return [*tiny, "device=cuda", "data.image_size=32", "data.eval_size=32", "train.batch_size=8", "train.max_steps=2"]

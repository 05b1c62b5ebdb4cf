import os
import subprocess
import sys

import pytest
import torch

from tests.support.runs import ROOT


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on this machine's own GPU")
def test_the_gpu_tests_pass_on_the_simulated_card(card, tmp_path):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--numprocesses=2", "--dist=worksteal", f"--basetemp={tmp_path / 'tests'}"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    tests = subprocess.run(command, cwd=ROOT, env=inherited | card.environment(), capture_output=True, text=True)
    summary = tests.stdout.splitlines()[-1]
    assert tests.returncode == 0, tests.stdout + tests.stderr
    assert " passed" in summary
    print(summary)

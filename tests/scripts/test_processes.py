import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from halfstep.scripts.processes import LOOPBACK, Process
from tests.support.runs import ROOT


def child(code, **options):
    return Process([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE, text=True, **options)


def test_a_child_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as thread:
        process = thread.submit(child, "import time; time.sleep(0.3); print('alive')").result()
    assert process.communicate()[0] == "alive\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_child_ends_when_its_parent_is_killed():
    code = (
        "import os, sys; from halfstep.scripts.processes import Process\n"
        "Process([sys.executable, '-S', '-c', 'import time; time.sleep(20); print(1)']); os.kill(os.getpid(), 9)"
    )
    parent = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (parent.returncode, parent.stdout) == (-9, b"")


@pytest.mark.parametrize(("launcher", "expected"), [({}, LOOPBACK), ({"TORCHELASTIC_RUN_ID": "1"}, "None")])
def test_gloo_is_kept_on_loopback_unless_torchrun_may_have_other_nodes(monkeypatch, launcher, expected):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    assert child("import os; print(os.getenv('GLOO_SOCKET_IFNAME'))").communicate()[0].strip() == expected

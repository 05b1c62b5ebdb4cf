"""Two jobs never share a folder, whatever the file system's locks do."""

import errno
import fcntl
import shutil
import subprocess
import sys

import pytest

from halfstep import engine
from tests.support.runs import ROOT, At, checkpoint_of

pytestmark = pytest.mark.usefixtures("small_resnet")

HOLDER = """
import fcntl, sys
from halfstep import engine

def fail(*_):
    raise OSError(int(sys.argv[1]), "no locks")

class Wait(engine.Callback):
    def on_start(self, run):
        print("holding", flush=True)
        input()

fcntl.flock = fcntl.lockf = fail
engine.train(sys.argv[2:], callbacks=[Wait()])
"""


def replace_locks(monkeypatch, code):
    def lock(*_):
        if code:
            raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(fcntl, "lockf", lock)


@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.ENOSYS])
def test_a_second_job_is_refused_until_the_first_has_ended(tiny, folder, tmp_path, monkeypatch, code):
    def second_job(_):
        shutil.copytree(folder, tmp_path / "backup")  # closing a file would release a POSIX lock on it
        with pytest.raises(engine.UserError, match="another job is running"):
            engine.train(tiny)

    if code:
        replace_locks(monkeypatch, code)
    engine.train([*tiny, "train.max_steps=1"], callbacks=[At(1, second_job)])
    assert engine.train([*tiny, "train.max_steps=2"])["steps"] == 2


@pytest.mark.sweep
def test_without_locks_a_killed_job_frees_its_folder(tiny, monkeypatch):
    replace_locks(monkeypatch, errno.ENOLCK)
    command = [sys.executable, "-c", HOLDER, str(errno.ENOLCK), *tiny]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert b"holding\n" in holder.stdout
        with pytest.raises(engine.UserError, match="another job is running"):
            engine.train(tiny)
        holder.kill()
    assert engine.train([*tiny, "train.max_steps=1"])["steps"] == 1


def test_where_locks_reach_only_one_node_the_earlier_job_gives_way(tiny, folder, monkeypatch):
    replace_locks(monkeypatch, None)
    second_job = At(3, lambda _: engine.train([*tiny, "seed=5", "train.max_steps=1"]))
    with pytest.raises(engine.UserError, match="another job has started there"):
        engine.train(tiny, callbacks=[second_job])
    assert checkpoint_of(folder)["config"]["seed"] == 5

"""Whatever happens to a loader worker, the caller gets its batches or the cause."""

import multiprocessing
import os
import signal
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil
import pytest
import torch

from halfstep.data.batches import Batch, Loaded
from halfstep.data.errors import DataError, WorkerDied
from halfstep.data.loader import load_batches
from halfstep.data.sampler import TrainSampler
from halfstep.data.waiting import Timeout
from tests.support.runs import ROOT, finish, start


@dataclass
class Numbers:
    """Each image is filled with its sample's number."""

    channels: int = 3
    size: int = 4

    def load(self, request, memory=None):
        samples = torch.tensor(request.samples)
        pixels = samples.float().view(-1, 1, 1, 1).expand(-1, self.size, self.size, self.channels)
        return Loaded(Batch(pixels, samples), {})


def batches_of(source, batch_size, steps, **options):
    requests = TrainSampler(4 * batch_size, batch_size, 0).requests(range(steps))
    return load_batches(source, requests, batch_size, **options)


@pytest.mark.parametrize(("channels", "batch_size"), [(3, 8), (5, 8), (1, 50_000)])
def test_floats_and_messages_larger_than_a_pipe_arrive_whole_and_in_order(channels, batch_size):
    alone, shared = (list(batches_of(Numbers(channels), batch_size, 7, workers=count)) for count in (0, 2))
    torch.testing.assert_close([each.batch for each in shared], [each.batch for each in alone], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fate", "error", "message"),
    [(signal.SIGKILL, WorkerDied, "died of signal 9"), (signal.SIGSTOP, DataError, "has given nothing for 1 seconds")],
)
def test_a_worker_that_ends_in_the_middle_of_a_message_is_named(monkeypatch, fate, error, message):
    parent, send, others = os.getpid(), Connection.send, set(multiprocessing.active_children())

    def send_half(pipe, content):
        if os.getpid() == parent:
            return send(pipe, content)
        os.write(pipe.fileno(), (10**6).to_bytes(4) + bytes(1000))
        return signal.raise_signal(fate)

    monkeypatch.setattr(Connection, "send", send_half)
    with pytest.raises(error, match=message):
        list(batches_of(Numbers(), 1024, 20, workers=5, timeout=Timeout(1)))
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("victim", [0, 4])
def test_a_worker_that_is_killed_with_every_slot_in_use_is_named(victim):
    others = set(multiprocessing.active_children())
    batches = batches_of(Numbers(channels=32), 1024, 100, workers=5)  # 2 MB in each message
    next(batches)
    sorted(set(multiprocessing.active_children()) - others, key=lambda worker: worker.pid)[victim].kill()
    with pytest.raises(WorkerDied, match="died of signal 9"):
        list(batches)
    assert set(multiprocessing.active_children()) <= others


STUCK_WORKERS = """
import sys, time
from tests.data.test_workers import Numbers, batches_of

class Stuck(Numbers):
    calls = 0

    def load(self, *arguments):
        self.calls += 1
        time.sleep(1000 * (self.calls > 1))
        return super().load(*arguments)

next(batches := batches_of(Stuck(), 4, 100, workers=3))
print(flush=True)
open(sys.argv[1])
"""


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.sweep
def test_stuck_workers_end_with_a_program_that_never_closed_them(is_killed, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    program = start("-c", STUCK_WORKERS, gate, cwd=ROOT)
    program.stdout.readline()
    assert len(psutil.Process(program.pid).children()) == 3
    if is_killed:
        program.kill()
    else:
        gate.write_text("")
    finish(program, code=-signal.SIGKILL if is_killed else 0)  # which returns once the workers have closed the log too

"""Runs one row of `halfstep bench step` in its own process, which takes steps on request."""

import contextlib
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil
import torch
import torch.distributed as dist

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.pace import peak_memory
from halfstep.ops.runtime.capture import seconds_for
from halfstep.scripts.bench.step_loops import ROWS, TrainingLoop
from halfstep.scripts.bench.timing import WARMUP_CALLS, Stopped, Untimed
from halfstep.scripts.bench.workload import Workload
from halfstep.scripts.processes import Process, python

OUT_OF_TIME = Untimed("out of time", failed=False)
TIMEOUT_SECONDS = 1200.0  # longer than any compilation
# How often the ranks exchange replies, since one that fails leaves the rest waiting in a collective.
POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Trial:
    """One row of the table, on one workload and a number of ranks."""

    row: str
    workload: Workload
    ranks: int = 1


@dataclass(frozen=True)
class Measurement:
    """Memory is in GiB. On a GPU its peaks are those since the warm-up, whose autotuning tries huge workspaces."""

    seconds_per_step: float
    held: float  # reserved on a GPU, which includes a graph's pool; resident on a CPU
    allocated: float | None  # on a GPU. It misses the activations of a replayed graph
    free: float  # on the whole device
    ran: str  # the loop's own description


class Worker:
    """Every rank has one per trial, and all call it in lockstep. Ranks that the trial does not use start no process."""

    def __init__(self, trial: Trial, device: torch.device, peers: DistributedContext) -> None:
        self._peers, self._ranks = peers, trial.ranks
        self._process = None
        if peers.rank < trial.ranks:
            self._pipe, theirs = multiprocessing.Pipe()
            with theirs:  # close our copy, or the worker's death would not show as EOF on the pipe
                code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
                self._process = Process(python("-c", code), pass_fds=[theirs.fileno()])
            self._pipe.send((trial, DistributedContext(device, peers.rank, trial.ranks)))

    def run(self, steps: int, within: float | None = None) -> Measurement:
        """Times `steps` steps, after building and warming up the first time. Raises Stopped on all ranks or none."""
        began, reply = time.monotonic(), None
        if self._process:
            with contextlib.suppress(ConnectionError):  # _reply detects a dead worker
                self._pipe.send(steps)
        while True:
            reply = reply or self._reply(time.monotonic() - began, within)
            replies = self._peers.gather(reply)
            if stops := [each for each in replies if isinstance(each, Untimed)]:
                self.close()
                raise Stopped(stops[0])
            measurements = [each for each in replies if isinstance(each, Measurement)]
            if len(measurements) == self._ranks:
                return max(measurements, key=lambda measurement: measurement.seconds_per_step)

    def close(self) -> None:
        if self._process:
            # It has nothing to save, and may be hung. Compilers that it left running would slow the other rows.
            self._process.kill()
            self._pipe.close()
            self._process = None

    def _reply(self, waited: float, within: float | None) -> Measurement | Untimed | None:
        """None if there is none yet, or no process."""
        if self._process is None:
            return None
        if within is not None and waited >= within:
            return OUT_OF_TIME
        if waited >= TIMEOUT_SECONDS:
            return Untimed(f"failed: no answer in {TIMEOUT_SECONDS:.0f} s", failed=True)
        try:
            return self._pipe.recv() if self._pipe.poll(POLL_SECONDS) else None
        except (EOFError, ConnectionError):
            return Untimed(f"failed: its process ended with code {self._process.wait()}", failed=True)


def serve(descriptor: int) -> None:
    pipe, loop = Connection(descriptor), None
    with contextlib.suppress(EOFError, ConnectionError):
        trial, world = pipe.recv()
        while True:
            steps = pipe.recv()
            reply: Measurement | Untimed
            try:
                loop = loop or _warmed_up(trial, world)
                reply = _take_turn(loop, steps, world.device)
            except Exception as error:
                reply = Untimed.because_of(error)
            pipe.send(reply)


def _warmed_up(trial: Trial, world: DistributedContext) -> TrainingLoop:
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(world.device)
    if world.size > 1:  # each trial is a process group of its own, which meets in the store that torchrun set up
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore(repr(trial), shared),
            rank=world.rank,
            world_size=world.size,
            device_id=world.device if on_gpu else None,
        )
    loop = ROWS[trial.row].build(trial.workload, world)
    for _ in range(WARMUP_CALLS):
        loop.step()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return loop


def _take_turn(loop: TrainingLoop, steps: int, device: torch.device) -> Measurement:
    if device.type == "cuda":
        loop.step()  # untimed, since the device was idle or used by another process
    seconds = seconds_for(loop.step, steps, device) / steps
    if not next(loop.model.parameters()).isfinite().all():
        raise FloatingPointError("the weights are no longer finite")
    if device.type == "cuda":
        allocated, free_bytes = torch.cuda.max_memory_allocated(device) / 2**30, torch.cuda.mem_get_info(device)[0]
    else:
        allocated, free_bytes = None, psutil.virtual_memory().available
    return Measurement(seconds, peak_memory(device), allocated, free_bytes / 2**30, loop.describe())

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
from halfstep.engine.runtime.pace import peak_memory, seconds_for
from halfstep.scripts.bench.step_loops import ROWS, TrainingLoop
from halfstep.scripts.bench.timing import WARMUP_CALLS, Stopped, Untimed
from halfstep.scripts.bench.workload import Workload
from halfstep.scripts.processes import Process, python

OUT_OF_TIME = Untimed("out of time", failed=False)
PATIENCE_SECONDS = 1200.0  # longer than any compilation
CONFER_SECONDS = (
    1.0  # how often the ranks exchange replies, since one that fails leaves the rest waiting in a collective
)


@dataclass(frozen=True)
class Job:
    row: str
    workload: Workload
    ranks: int = 1


@dataclass(frozen=True)
class Reading:
    """Memory is in GiB. On a GPU its peaks are those since the warm-up, whose autotuning tries huge workspaces."""

    seconds_per_step: float
    held: float  # reserved on a GPU, which includes a graph's pool; resident on a CPU
    allocated: float | None  # on a GPU. It misses the activations of a replayed graph
    free: float  # on the whole device
    ran: str


class Worker:
    """Every rank has one per job, and all call it in lockstep. Ranks that the job does not use start no process."""

    def __init__(self, job: Job, device: torch.device, peers: DistributedContext) -> None:
        self._peers, self._ranks = peers, job.ranks
        self._process = None
        if peers.rank < job.ranks:
            self._pipe, theirs = multiprocessing.Pipe()
            with theirs:  # close our copy, or the worker's death would not show as EOF on the pipe
                code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
                self._process = Process(python("-c", code), pass_fds=[theirs.fileno()])
            self._pipe.send((job, DistributedContext(device, peers.rank, job.ranks)))

    def run(self, steps: int, within: float | None = None) -> Reading:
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
            readings = [each for each in replies if isinstance(each, Reading)]
            if len(readings) == self._ranks:
                return max(readings, key=lambda reading: reading.seconds_per_step)

    def close(self) -> None:
        if self._process:
            # It has nothing to save, and may be hung. Compilers that it left running would slow the other rows.
            self._process.kill()
            self._pipe.close()
            self._process = None

    def _reply(self, waited: float, within: float | None) -> Reading | Untimed | None:
        """None if there is none yet, or no process."""
        if self._process is None:
            return None
        if within is not None and waited >= within:
            return OUT_OF_TIME
        if waited >= PATIENCE_SECONDS:
            return Untimed(f"failed: no answer in {PATIENCE_SECONDS:.0f} s", failed=True)
        try:
            return self._pipe.recv() if self._pipe.poll(CONFER_SECONDS) else None
        except (EOFError, ConnectionError):
            return Untimed(f"failed: its process ended with code {self._process.wait()}", failed=True)


def serve(descriptor: int) -> None:
    pipe, loop = Connection(descriptor), None
    with contextlib.suppress(EOFError, ConnectionError):
        job, world = pipe.recv()
        while True:
            steps = pipe.recv()
            reply: Reading | Untimed
            try:
                loop = loop or _warmed_up(job, world)
                reply = _take_turn(loop, steps, world.device)
            except Exception as error:
                reply = Untimed.because_of(error)
            pipe.send(reply)


def _warmed_up(job: Job, world: DistributedContext) -> TrainingLoop:
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(world.device)
    if world.size > 1:  # each job is a process group of its own, which meets in the store that torchrun set up
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore(repr(job), shared),
            rank=world.rank,
            world_size=world.size,
            device_id=world.device if on_gpu else None,
        )
    loop = ROWS[job.row].build(job.workload, world)
    for _ in range(WARMUP_CALLS):
        loop.step()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return loop


def _take_turn(loop: TrainingLoop, steps: int, device: torch.device) -> Reading:
    if device.type == "cuda":
        loop.step()  # untimed, since the device was idle or used by another process
    seconds = seconds_for(loop.step, steps, device) / steps
    if not next(loop.model.parameters()).isfinite().all():
        raise FloatingPointError("the weights are no longer finite")
    if device.type != "cuda":
        return Reading(seconds, peak_memory(device), None, psutil.virtual_memory().available / 2**30, loop.describe())
    in_tensors, free = torch.cuda.max_memory_allocated(device), torch.cuda.mem_get_info(device)[0]
    return Reading(seconds, peak_memory(device), in_tensors / 2**30, free / 2**30, loop.describe())

"""The ranks of a job and the device that each one uses."""

import atexit
import functools
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from joblib import cpu_count

from halfstep.data.errors import DataError
from halfstep.engine.runtime.errors import Interrupted, UserError

T = TypeVar("T")

_DEVICE_FILES = Path("/dev")
_SHARED_ERRORS = (UserError, DataError, torch.OutOfMemoryError)  # that one rank may have, and all must act on
_FIRST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this node
    hosts: Any = None  # a gloo group, for CPU-side communication that does not wait for the GPUs

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's share of the cores that the job may use."""
        return max(1, cpu_count() // self.local_size)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def highest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        agreed = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, self.hosts)
        return agreed.tolist()

    @contextmanager
    def left_cleanly(self) -> Iterator[None]:
        """Skips destroying the process group after a failure, since NCCL would wait for ranks that may be dead."""
        try:
            yield
        except Interrupted:  # all ranks stop together
            raise
        except (Exception, KeyboardInterrupt):
            atexit.unregister(dist.destroy_process_group)
            raise

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = action()
            except _SHARED_ERRORS as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self.hosts)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def on_all(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. Each gets its own result, or all get the error of the first that has one."""
        try:
            result = action()
        except _SHARED_ERRORS as error:
            self.raise_any(error)
            raise
        self.raise_any(None)
        return result

    def raise_any(self, error: Exception | None) -> None:
        if self.highest(error is not None)[0]:
            errors = self.gather(error)
            rank, first = next((rank, each) for rank, each in enumerate(errors) if each)
            raise first if all(errors) else type(first)(f"on rank {rank}, {first}")

    def check_same(self, what: str, values: dict[str, Any], advice: str) -> None:
        """Ranks that disagree would take different numbers of steps and hang, or count some images twice."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, 1):
            if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                each = (f"{key} is {first.get(key)} on rank 0 and {theirs.get(key)} on rank {rank}" for key in keys[:3])
                raise UserError(f"the ranks have different {what}: {'; '.join(each)}.\n{advice}")


def join_world(device_setting: str, *, to_use_cpu: str = "set device=cpu") -> DistributedContext:
    """Picks this process's device and, under torchrun, joins the other ranks. `to_use_cpu` is advice for errors."""
    device = _pick_device(device_setting, int(os.environ.get("LOCAL_RANK", 0)), to_use_cpu)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return DistributedContext(device)
    try:
        hosts = connect(device)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise UserError(
            f"the ranks cannot reach each other over gloo: {str(error).splitlines()[0]}\n"
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from error
    return DistributedContext(device, dist.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), hosts)


@functools.cache  # the jobs of a sweep share their groups
def connect(device: torch.device) -> Any:
    if not dist.is_initialized():
        on_gpu = device.type == "cuda"
        store, rank, size = fresh_store()
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size, device_id=device if on_gpu else None
        )
        atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo")


def fresh_store() -> tuple[dist.Store, int, int]:
    """A prefix of torchrun's store that no earlier attempt has used, this rank, and the number of ranks.

    The store outlives a restart, so ranks would otherwise read the dead ranks' stale addresses. Restart counts differ
    between nodes and cannot serve as the prefix, so rank 0 picks a random one and sends it to each rank that asks.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    name = uuid.uuid4().hex
    if rank == 0:
        deadline = time.monotonic() + store.timeout.total_seconds()
        while store.add(f"halfstep/told/{name}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise UserError("some ranks never started. Their own logs say why.")
            for asker in store.multi_get([f"halfstep/asks/{other}" for other in range(1, size)]):
                store.set(f"halfstep/answer/{asker.decode()}", name)  # a dead rank's answer is never read
            time.sleep(0.01)
    else:
        store.set(f"halfstep/asks/{rank}", name)
        name = store.get(f"halfstep/answer/{name}").decode()
        store.add(f"halfstep/told/{name}", 1)
    return dist.PrefixStore(name, store), rank, size


def _pick_device(setting: str, local_rank: int, to_use_cpu: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if setting == "auto" and not _machine_has_gpu():
            return torch.device("cpu")
        raise UserError(f"torch {torch.__version__} cannot use a GPU here. {_what_torch_needs()}, or {to_use_cpu}.")
    if local_rank >= (count := torch.cuda.device_count()):
        raise UserError(f"this node has more ranks than its {count} GPUs. Set --nproc-per-node={count}.")
    if torch.version.hip:  # or MIOpen transposes around every channels-last convolution. Set it before the first
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    else:
        _check_architecture(local_rank)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _what_torch_needs() -> str:
    if torch.version.hip:
        return "Check the driver with rocm-smi"
    if not torch.version.cuda:
        return "Install a CUDA or ROCm build of torch"
    driver = _FIRST_DRIVERS.get(torch.version.cuda.partition(".")[0], "of its time")
    return (
        f"It is built for CUDA {torch.version.cuda}, which needs NVIDIA's driver {driver} or later, however healthy "
        "an older one looks in nvidia-smi. Update the driver, install a torch that is built for an older CUDA"
    )


def _check_architecture(index: int) -> None:
    """On a card that is too old, torch finds a GPU and then fails in its first kernel."""
    major, minor = torch.cuda.get_device_capability(index)
    oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)
    if 10 * major + minor < oldest:
        raise UserError(
            f"{torch.cuda.get_device_name(index)} is an sm_{major}{minor} card, and torch {torch.__version__} is built "
            f"for sm_{oldest} and later. Install a torch that is built for an older CUDA."
        )


def _machine_has_gpu() -> bool:
    if any(os.environ.get(f"{vendor}_VISIBLE_DEVICES") in ("", "-1") for vendor in ("CUDA", "HIP", "ROCR")):
        return False  # hidden on purpose
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or (_DEVICE_FILES / "kfd").exists()

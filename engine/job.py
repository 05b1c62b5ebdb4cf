"""The set-up that training and evaluation share: ranks, folder, kernels and audit."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import torch.utils.deterministic
from omegaconf import OmegaConf

from halfstep.data.errors import WorkerDied
from halfstep.data.waiting import Timeout
from halfstep.engine.audit import audit
from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.autotune.choose import choose
from halfstep.engine.checkpoints.new_folder import launch_of
from halfstep.engine.checkpoints.run_dir import claim_for_evaluation, claim_for_training
from halfstep.engine.config import Config
from halfstep.engine.config.keys import SETTINGS, flatten, path_of, updated
from halfstep.engine.loading.datasets import Dataset, open_dataset
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.loading.resizing import with_resizing
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import write_text
from halfstep.engine.runtime.pace import keep_freed_memory
from halfstep.engine.train_step.convs import ConvPlan, conv_mode
from halfstep.ops.conv.autotune.trials import can_be_timed
from halfstep.ops.runtime.backend import EVERY_OP, fall_back, uses_kernels

SAME_COPY = "Give every node the same copy of the data."


@dataclass
class Job:
    config: Config  # as far as it is settled
    world: DistributedContext
    _held: ExitStack = field(default_factory=ExitStack)  # keeps the job's folder locked until it ends

    def claim_run_folder(self) -> Path:
        config = self.config
        label = f"{config.model.arch or config.model.name}_{config.precision.name}_{path_of(flatten(config))}"
        launch = launch_of(str(config))
        return self._claim(lambda: claim_for_training(config.run.dir, label, launch, self._held, config.run.name))

    def claim_eval_folder(self) -> Path:
        label = f"{self.config.model.arch or self.config.model.name}_{self.config.precision.name}_eval"
        return self._claim(lambda: claim_for_evaluation(self.config.run.dir, label, self._held))

    def _claim(self, claim: Callable[[], Path]) -> Path:
        folder = self.world.on_main(claim)
        self.config = updated(self.config, {"run.dir": str(folder)})
        return folder


@contextmanager
def start_job(config: Config) -> Iterator[Job]:
    """Joins the other ranks, and checks that they have the same settings."""
    job = Job(config, join_world(config.device))
    timeout = Timeout(config.data.timeout_seconds)
    with job.world.left_cleanly(), explained_failures(job), timeout.applied(), job._held:
        shared = {key: value for key, value in flatten(config).items() if not SETTINGS[key].may_differ_by_node}
        for key in ("model.weights", "distill.teacher"):  # rank 0 alone reads them
            shared[key] = "set" if shared[key] else "unset"
        job.world.check_same("settings", shared, "Start every node with the same command.")
        yield job


def open_loaders(config: Config, world: DistributedContext, dataset: Dataset | None = None) -> DataLoaders:
    dataset = dataset or open_dataset(config.data, config.augment, pinned=world.device.type == "cuda")
    dataset = replace(dataset, train=with_resizing(dataset.train, config, world.device))
    return DataLoaders(config.data, config.augment, config.train, config.seed, world, dataset)


def begin_run(folder: Path, config: Config) -> None:
    """result.json is removed first and written last, so a folder that has one is complete."""
    (folder / "result.json").unlink(missing_ok=True)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(asdict(config)))


def tune_process(config: Config, device: torch.device) -> None:
    """Process-wide settings, for the fused and the stock path alike."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports torch's compiler
        torch.use_deterministic_algorithms(config.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not config.deterministic
    torch.backends.cudnn.allow_tf32 = config.precision.name != "fp32"
    if device.type == "cpu":
        keep_freed_memory()


def choose_convs(config: Config, world: DistributedContext, images: int, sizes: Sequence[int]) -> ConvPlan | None:
    """Times the convolutions for batches of `images` at these sizes. None where there is nothing to time.

    Rank 0 chooses for all: ranks with different kernels would round differently, and wait for the slowest anyway.
    """
    device, precision = world.device, config.precision.name
    mode = conv_mode(config.ops, precision, device)
    if mode == "reference" or config.deterministic or precision == "fp32" or not can_be_timed(device):
        return None
    if config.model.name == "timm":  # ops.fuse times them at their first call
        return None
    # With frozen statistics only a forward pass is folded.
    training = config.mode == "train" and not config.model.has_frozen_statistics
    architecture, always = config.model.architecture, mode == "fused"
    return world.on_main(lambda: choose(architecture, precision, device, images, sizes, training, always))


def set_up_ops(
    config: Config, world: DistributedContext, num_classes: int, images: int, sizes: Sequence[int]
) -> tuple[ConvPlan | None, Auditor]:
    """Tunes the process, chooses the convolutions, and prepares their audit with that of the other fused ops."""
    tune_process(config, world.device)
    is_fused = "fused" in vars(config.ops).values()
    if is_fused and len(set(world.gather(uses_kernels(EVERY_OP, world.device)))) > 1:  # one node lacks a compiler
        fall_back(EVERY_OP)
    convs = choose_convs(config, world, images, sizes)
    check = partial(audit, config, num_classes, world.device, plan=convs)
    return convs, Auditor(config.audit, world, check if is_fused else None)


@contextmanager
def explained_failures(job: Job) -> Iterator[None]:
    resume = "The same command and run.dir resume from the last checkpoint."
    try:
        yield
    except WorkerDied as error:
        raise UserError(f"{error}\n{resume}") from error
    except RuntimeError as error:
        message = str(error)
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in message:
            raise UserError(out_of_memory(job.config, job.world)) from error
        if re.search(r"Connection (closed|reset) by peer|Broken pipe", message):
            raise UserError(
                f"rank {job.world.rank} lost contact with another rank, whose own log says why.\n{resume}"
            ) from error
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(f"cannot write to {job.config.run.dir}: {error.strerror}.\n{resume}") from error
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise UserError(f"too many files are open. Raise ulimit -n, or lower data.workers.\n{resume}") from error
        if _is_in_run_dir(error.filename, job.config.run.dir):
            cause = "it has been deleted or moved" if error.errno == errno.ENOENT else error.strerror
            raise UserError(f"cannot write to {os.fsdecode(error.filename)}: {cause}.") from error
        raise


def _is_in_run_dir(path: object, run_dir: str | None) -> bool:
    return bool(run_dir) and isinstance(path, str | bytes) and os.fsdecode(path).startswith(str(run_dir))


def out_of_memory(config: Config, world: DistributedContext) -> str:
    share, now = config.train.batch_size // world.size, config.train.accumulate
    more = next((parts for parts in range(now + 1, share // 2 + 1) if share % parts == 0), None)
    fix = f"train.accumulate={more} keeps the global batch of {config.train.batch_size} in less memory."
    return f"out of memory with {share // now} images at a time. {fix if more else 'Lower data.image_size.'}"

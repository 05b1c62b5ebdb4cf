"""The batches that a config asks for, on this rank's device."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from halfstep.data.batches import Batch, BatchSource, Loaded
from halfstep.data.loader import check_shared_memory, load_batches
from halfstep.data.sampler import Request, TrainSampler, eval_requests
from halfstep.engine.config import Config, DataConfig, TrainConfig
from halfstep.engine.loading.damage import Damage
from halfstep.engine.loading.datasets import open_dataset
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.pace import paced
from halfstep.engine.runtime.transfer import Transfer
from halfstep.engine.train_step.meter import Score

MAX_WORKERS = 32


class DataLoaders:
    def __init__(self, config: Config, world: DistributedContext) -> None:
        train = config.train
        _check_shares(train, world.size)
        self.world = world
        self._pinned, self._transfer = world.device.type == "cuda", Transfer(world.device)
        self.data = open_dataset(config, pinned=self._pinned)
        self.train_damage, self.val_damage = Damage(), Damage()
        self._val_stream: Generator[Loaded] | None = None
        self.workers = worker_count(config.data, world)
        self.sampler = TrainSampler(
            len(self.data.train),
            train.batch_size,
            config.seed,
            world.rank,
            world.size,
            train.accumulate,
            config.augment.repeats,
        )
        if self.sampler.steps_per_epoch == 0:
            raise UserError(
                f"train.batch_size={train.batch_size} is more than the {len(self.data.train)} training images. "
                "Lower it."
            )
        sizes = (self.data.train.size, self.data.val.size)  # the training loader stays up during an evaluation
        check_shared_memory(self.sampler.micro_batch_size, sizes, self.workers, world.local_size)

    def train(self, steps: range) -> Generator[list[Batch]]:
        """For each step, the batches to accumulate over. One stream serves all epochs, so none starts with a wait."""
        with closing(self._load(self.data.train, self.sampler.requests(steps), self.workers)) as loader:
            batches = self._on_device(loader, self.train_damage)
            for _ in steps:
                yield [next(batches) for _ in range(self.sampler.accumulate)]

    def batch_at(self, step: int) -> Batch:
        """Loaded in this process, which is quicker than starting workers for one batch."""
        return self._transfer(self.data.train.load(next(self.sampler.requests(range(step, step + 1)))).batch)

    def validate(self, evaluate: Callable[[Iterable[Batch]], Score]) -> tuple[Score, list[str]]:
        """The score over the validation set, where a damaged image counts as wrong, and the newly damaged files."""
        requests = eval_requests(len(self.data.val), self.sampler.micro_batch_size, self.world.rank, self.world.size)
        # The workers stay between evaluations, and so have the next one's first batches ready.
        workers = min(self.workers, len(requests))
        self._val_stream = self._val_stream or self._load(self.data.val, itertools.cycle(requests), workers)
        one_pass = self._on_device(itertools.islice(self._val_stream, len(requests)), self.val_damage)
        try:
            score = evaluate(paced(one_pass, self.world.device))
        finally:
            if inspect.getgeneratorstate(one_pass) != inspect.GEN_CLOSED:  # the next pass must not begin in the middle
                self.close()
        damaged = self.val_damage.gather(self.world)
        return dataclasses.replace(score, images=score.images + len(damaged)), self.val_damage.record(damaged)

    def close(self) -> None:
        """Ends the validation workers."""
        if self._val_stream:
            self._val_stream.close()
        self._val_stream = None

    def advice(self) -> str:
        """What to change when the loader cannot keep up."""
        if self.workers < self.world.cores - 1:
            return f"Raise data.workers from {self.workers}: this rank has {self.world.cores} cores."
        return (
            f"This rank's {self.world.cores} cores are all in use: give it more, "
            "or shrink the images with halfstep pack --max-short-side 384."
        )

    def _load(self, source: BatchSource, requests: Iterable[Request], workers: int) -> Generator[Loaded]:
        return load_batches(source, requests, self.sampler.micro_batch_size, workers=workers, pinned=self._pinned)

    def _on_device(self, loader: Iterable[Loaded], damage: Damage) -> Generator[Batch]:
        for batch, damaged in loader:
            damage.add(damaged)
            if len(batch.labels):
                yield self._transfer(batch)


def worker_count(config: DataConfig, world: DistributedContext) -> int:
    if config.name == "synthetic":
        return 0
    if config.workers is not None:
        return config.workers
    # Behind a GPU the cores are the loader's, less one for the step. On a CPU the model needs nearly all of them.
    return min(max(1, world.cores - 1), MAX_WORKERS) if world.device.type == "cuda" else world.cores // 8


def _check_shares(train: TrainConfig, ranks: int) -> None:
    shares = ranks * train.accumulate
    # BatchNorm has no statistics for one image once it is down to one pixel.
    if train.batch_size % shares or train.batch_size < 2 * shares:
        nearest = max(2, round(train.batch_size / shares)) * shares
        raise UserError(
            f"train.batch_size={train.batch_size} cannot be split into equal batches of 2 or more over {ranks} "
            f"rank{'s' * (ranks > 1)} with train.accumulate={train.accumulate}. Try train.batch_size={nearest}."
        )

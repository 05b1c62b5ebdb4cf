"""The batches that a config asks for, on this rank's device."""

import dataclasses
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

from data.batches import Batch, BatchSource
from data.loader import check_shared_memory, load_batches
from data.sampler import Request, TrainSampler, eval_requests
from engine.config import Config, DataConfig, TrainConfig
from engine.damage import Damage
from engine.datasets import open_data_set
from engine.errors import UserError
from engine.meter import Score
from engine.pace import paced
from engine.transfer import Transfer
from engine.world import World

MAX_WORKERS = 32


class Feed:
    def __init__(self, config: Config, world: World) -> None:
        train = config.train
        _check_shares(train, world.size)
        self.world = world
        self._pinned, self._transfer = world.device.type == "cuda", Transfer(world.device)
        self.data = open_data_set(config, pinned=self._pinned)
        self.train_damage, self.val_damage = Damage(), Damage()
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
        with closing(self._load(self.data.train, self.sampler.requests(steps), self.train_damage)) as batches:
            for _ in steps:
                yield [next(batches) for _ in range(self.sampler.accumulate)]

    def batch_at(self, step: int) -> Batch:
        """Loaded in this process, which is quicker than starting workers for one batch."""
        return self._transfer(self.data.train.load(next(self.sampler.requests(range(step, step + 1)))).batch)

    def validate(self, evaluate: Callable[[Iterable[Batch]], Score]) -> tuple[Score, list[str]]:
        """The score over the validation set, where a damaged image counts as wrong, and the newly damaged files."""
        requests = eval_requests(len(self.data.val), self.sampler.micro_batch_size, self.world.rank, self.world.size)
        with closing(self._load(self.data.val, requests, self.val_damage)) as batches:
            score = evaluate(paced(batches, self.world.device))
        damaged = self.val_damage.gather(self.world)
        return dataclasses.replace(score, images=score.images + len(damaged)), self.val_damage.record(damaged)

    def advice(self) -> str:
        """What to change when the loader cannot keep up."""
        if self.workers < self.world.cores - 1:
            return f"Raise data.workers from {self.workers}: this rank has {self.world.cores} cores."
        return (
            f"This rank's {self.world.cores} cores are all in use: give it more, "
            "or shrink the images with halfstep pack --max-short-side 384."
        )

    def _load(self, source: BatchSource, requests: Iterable[Request], damage: Damage) -> Generator[Batch]:
        loader = load_batches(
            source, requests, self.sampler.micro_batch_size, workers=self.workers, pinned=self._pinned
        )
        with closing(loader):
            for batch, damaged in loader:
                damage.add(damaged)
                if len(batch.labels):
                    yield self._transfer(batch)


def worker_count(config: DataConfig, world: World) -> int:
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

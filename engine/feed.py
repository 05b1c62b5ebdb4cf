"""The batches that a config asks for, on this rank's device."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path

import torch

from data.batches import Batch, BatchSource, EvalImages, SyntheticImages, TrainImages
from data.demo import demo_folder
from data.index import index_folders
from data.loader import load_batches
from data.sampler import Request, TrainSampler, eval_requests
from engine.config import Config, DataConfig, TrainConfig
from engine.errors import UserError
from engine.transfer import Transfer
from engine.world import World


class Feed:
    def __init__(self, config: Config, world: World) -> None:
        _check_shares(config.train, world.size)
        self.world = world
        self._transfer = Transfer(world.device)
        self.classes, self.train_images, self.val_images = _open(config.data, world.device)
        self.workers = _worker_count(config.data, world)
        self.sampler = TrainSampler(
            len(self.train_images),
            config.train.batch_size,
            config.seed,
            world.rank,
            world.size,
            config.train.accumulate,
        )
        if self.sampler.steps_per_epoch == 0:
            raise UserError(
                f"train.batch_size={config.train.batch_size} is more than the {len(self.train_images)} "
                "training images. Lower it."
            )

    def train(self, steps: range) -> Generator[list[Batch]]:
        """For each step, the batches to accumulate over. One stream serves all epochs, so none starts with a wait."""
        with closing(self._load(self.train_images, self.sampler.requests(steps))) as batches:
            for _ in steps:
                yield [next(batches) for _ in range(self.sampler.accumulate)]

    def first_batch(self) -> Batch:
        """Loaded in this process, which is quicker than starting workers for one batch."""
        return self._transfer(self.train_images.load(next(self.sampler.requests(range(1)))))

    def val(self) -> Generator[Batch]:
        requests = eval_requests(len(self.val_images), self.sampler.micro_batch_size, self.world.rank, self.world.size)
        return self._load(self.val_images, requests)

    def advice(self) -> str:
        """What to change when the loader cannot keep up."""
        if self.workers < self.world.cores - 1:
            return f"Raise data.workers from {self.workers}: this rank has {self.world.cores} cores."
        return f"This rank's {self.world.cores} cores are all in use: give it more, or put the data on a faster disk."

    def _load(self, source: BatchSource, requests: Iterable[Request]) -> Generator[Batch]:
        pinned = self.world.device.type == "cuda"
        with closing(load_batches(source, requests, workers=self.workers, pinned=pinned)) as batches:
            yield from map(self._transfer, batches)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "halfstep"
    return Path(os.environ.get("HALFSTEP_CACHE") or default).expanduser()


def _open(config: DataConfig, device: torch.device) -> tuple[list[str], BatchSource, BatchSource]:
    assert config.eval_size
    assert config.eval_resize
    if config.name == "synthetic":
        sizes, pinned = config.synthetic, device.type == "cuda"
        return (
            [f"class_{label}" for label in range(sizes.num_classes)],
            SyntheticImages(sizes.train_images, sizes.num_classes, config.image_size, pinned),
            SyntheticImages(sizes.val_images, sizes.num_classes, config.eval_size, pinned),
        )
    index = index_folders(Path(config.root).expanduser() if config.root else demo_folder(cache_folder()))
    return (
        index.classes,
        TrainImages(index.train, config.image_size),
        EvalImages(index.val, config.eval_resize, config.eval_size),
    )


def _worker_count(config: DataConfig, world: World) -> int:
    if config.name == "synthetic":
        return 0
    if config.workers is not None:
        return config.workers
    # Behind a GPU the cores are the loader's, less one for the step. On a CPU the model needs nearly all of them.
    return min(max(1, world.cores - 1), 24) if world.device.type == "cuda" else world.cores // 8


def _check_shares(train: TrainConfig, ranks: int) -> None:
    shares = ranks * train.accumulate
    # BatchNorm has no statistics for one image once it is down to one pixel.
    if train.batch_size % shares or train.batch_size < 2 * shares:
        nearest = max(2, round(train.batch_size / shares)) * shares
        raise UserError(
            f"train.batch_size={train.batch_size} cannot be split into equal batches of 2 or more over {ranks} "
            f"rank{'s' * (ranks > 1)} with train.accumulate={train.accumulate}. Try train.batch_size={nearest}."
        )

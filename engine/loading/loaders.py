"""A run's training and validation batches, on this rank's device."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch

from halfstep.data.batches import Batch, BatchSource, Loaded, TrainImages
from halfstep.data.errors import DataError
from halfstep.data.index import MIN_OVERSIZE
from halfstep.data.loader import load_batches
from halfstep.data.readers.packed import conversion_of
from halfstep.data.sampler import Request, TrainSampler, eval_requests
from halfstep.data.waiting import Timeout
from halfstep.engine.config import AugmentConfig, DataConfig, TrainConfig
from halfstep.engine.loading.balance import class_weights
from halfstep.engine.loading.datasets import Dataset
from halfstep.engine.loading.validation_cache import ValidationCache
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.meter import Score
from halfstep.engine.runtime.pace import paced
from halfstep.engine.runtime.text import counted

MAX_WORKERS = 32


@dataclass
class Damage:
    """One split's damaged files, each with its name and error."""

    known: dict[int, str] = field(default_factory=dict)  # the same on every rank
    _found_here: dict[int, str] = field(default_factory=dict)

    def add(self, damaged: dict[int, str]) -> None:
        self._found_here |= damaged

    def gather(self, world: DistributedContext) -> dict[int, str]:
        """The damaged files that any rank has found since the last call."""
        met = {sample: fault for theirs in world.gather(self._found_here) for sample, fault in theirs.items()}
        self._found_here = {}
        return met

    def record(self, met: dict[int, str]) -> list[str]:
        """Records the damaged files, and returns the error messages of those not seen before."""
        new = [fault for sample, fault in sorted(met.items()) if sample not in self.known]
        self.known |= met
        return new


def are_too_many(bad: int, images: int, max_share: float) -> bool:
    """The share is rounded up, so that a small set may have one bad image, but never so far that all may be."""
    return bad > min(math.ceil(max_share * images), images - 1)


def _excess(damaged: int, images: int, max_share: float, split: str) -> str | None:
    if not are_too_many(damaged, images, max_share):
        return None
    return (
        f"{damaged:,} of the {images:,} {split} images are damaged or missing, which is too many for "
        f"data.max_damaged={max_share:g}.\nhalfstep check-data lists them all. Repair them, or raise the limit."
    )


def _unreadable(name: str, example: str) -> str:
    return (
        f"no training image of the class {name} can be read, such as {example}.\n"
        "halfstep check-data says what is wrong with each. Repair them, or remove the class."
    )


class Transfer:
    """On a GPU, copies from pinned memory on a side stream. The host is a step ahead, so the copy overlaps compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch) -> Batch:
        if self.stream is None:
            return batch
        with torch.cuda.stream(self.stream):
            moved = Batch(
                batch.pixels.to(self._device, non_blocking=True), batch.labels.to(self._device, non_blocking=True)
            )
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_stream(self.stream)
        for tensor in moved:
            tensor.record_stream(consumer)  # or the next copy could reuse its memory before the step has read it
        return moved


@dataclass(eq=False)
class Loader:
    source: BatchSource
    batch_size: int
    workers: int
    world: DistributedContext
    timeout: Timeout | None = None

    def __post_init__(self) -> None:
        self.damage, self.transfer = Damage(), Transfer(self.world.device)

    def load(self, requests: Iterable[Request]) -> Generator[Loaded]:
        """On a GPU, give each batch to `transfer` before asking for the next."""
        pinned = self.world.device.type == "cuda"
        return load_batches(
            self.source,
            requests,
            self.batch_size,
            workers=self.workers,
            pinned=pinned,
            copy_stream=self.transfer.stream,
            timeout=self.timeout,
        )

    def on_device(self, loaded: Iterable[Loaded]) -> Generator[Batch]:
        for batch, damaged in loaded:
            self.damage.add(damaged)
            if len(batch.labels):
                yield self.transfer(batch)


@dataclass(eq=False)
class ValidationLoader(Loader):
    """This rank's share of a validation set. Without a cache, the workers persist between passes and prefetch."""

    max_damaged: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.requests = eval_requests(len(self.source), self.batch_size, self.world.rank, self.world.size)
        self.workers = min(self.workers, len(self.requests))
        self.cache: ValidationCache | None = None
        self._stream: Generator[Loaded] | None = None

    def cache_on(self, device: torch.device | None) -> None:
        """Where to keep the crops from the next pass on, if anywhere. If one rank runs out of memory, all raise."""
        self.close()
        self.cache = None
        if device:
            self.cache = self.world.on_all(lambda: ValidationCache(self.source, self.requests, device, self.timeout))

    def validate(self, evaluate: Callable[[Iterable[Batch]], Score]) -> tuple[Score, list[str]]:
        """The score over the validation set, where a damaged image counts as wrong, and the newly damaged files.

        A DataError is raised on every rank.
        """
        loaded = self._next_pass()
        fault, is_whole = None, False

        def one_pass() -> Generator[Batch]:
            nonlocal fault, is_whole
            try:
                yield from self.on_device(loaded)
                is_whole = True
            except DataError as error:  # kept for later, since the other ranks wait for this one's counts
                fault = error

        try:
            score = evaluate(paced(one_pass(), self.world.device))
        finally:
            if not is_whole:  # the next pass must not begin in the middle
                self.close()
        self.world.raise_any(fault)
        damaged = self.damage.gather(self.world)
        limit = self.max_damaged
        if limit is not None and (excess := _excess(len(damaged), len(self.source), limit, "validation")):
            raise DataError(f"{excess} The first is {damaged[min(damaged)]}")
        new = self.damage.record(damaged)
        self.damage.known = damaged  # each pass tries them again, so one that is back no longer counts
        return dataclasses.replace(score, images=score.images + len(damaged)), new

    def _next_pass(self) -> Iterable[Loaded]:
        if self.cache:
            self._stream = self.cache.one_pass(self.load)
            return self._stream
        self._stream = self._stream or self.load(itertools.cycle(self.requests))
        return itertools.islice(self._stream, len(self.requests))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None


class DataLoaders:
    def __init__(
        self,
        data: DataConfig,
        augment: AugmentConfig,
        train: TrainConfig,
        seed: int,
        world: DistributedContext,
        dataset: Dataset,
    ) -> None:
        self.world, self.workers = world, worker_count(data, world)
        self.data = dataset
        self.sampler = train_sampler(len(self.data.train), augment, train, seed, world)
        labels, self.class_weights = self.data.labels, None
        if labels is not None and train.balance != "none":
            weights = class_weights(labels, len(self.data.classes))
            if train.balance == "sampling":
                self.sampler = dataclasses.replace(self.sampler, chances=weights[labels] / weights[labels].sum())
            else:
                self.class_weights = torch.tensor(weights, dtype=torch.float32, device=world.device)
        self.timeout = Timeout(data.timeout_seconds)
        shared = self.sampler.micro_batch_size, self.workers, world, self.timeout
        self._train = Loader(self.data.train, *shared)
        self.val = ValidationLoader(self.data.val, *shared, data.max_damaged)
        self._max_damaged, self._checked_damage = data.max_damaged, 0
        self.train_damage, self.val_damage = self._train.damage, self.val.damage

    def train(self, steps: range) -> Generator[list[Batch]]:
        """Yields each step's micro-batches. One iterator spans all epochs, so that no epoch starts with a stall."""
        with closing(self._train.load(self.sampler.requests(steps))) as loaded:
            batches = self._train.on_device(loaded)
            for _ in steps:
                self._check_damage()
                yield [next(batches) for _ in range(self.sampler.accumulate)]

    def batch_at(self, step: int) -> Batch:
        """Loaded in this process, which is quicker than starting workers for one batch."""
        requests = self.sampler.requests(range(step, step + 1))
        loaded = load_batches(self.data.train, requests, self.sampler.micro_batch_size, timeout=self.timeout)
        return self._train.transfer(self.world.on_all(lambda: next(loaded)).batch)

    def blank_validation_batches(self) -> list[Batch]:
        """Zeros, shaped like this rank's first and last batches."""
        loaded = load_batches(self.data.val, [Request([0], [])], 1, timeout=self.timeout)
        batch = next(loaded).batch
        pixels, labels = batch.images.to(self.world.device), batch.labels.to(self.world.device)
        sizes = [len(request.samples) for request in self.val.requests[:1] + self.val.requests[1:][-1:]]
        return [Batch(pixels.new_zeros(size, *pixels.shape[1:]), labels.new_zeros(size)) for size in sizes]

    def validate(self, evaluate: Callable[[Iterable[Batch]], Score]) -> tuple[Score, list[str]]:
        self._check_damage()
        return self.val.validate(evaluate)

    def check_classes(self) -> None:
        """Decodes an image of each class: one whose images are all replaced would never be learnt."""
        if isinstance(images := self.data.train, TrainImages):
            labels = images.split.labels
            by_class = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
            for label, samples in enumerate(by_class):
                if len(samples) and images.first_readable(samples.tolist()) is None:
                    raise DataError(_unreadable(self.data.classes[label], images.split.name(samples[0])))

    def restore_damage(self, damaged: dict[str, dict[int, str]]) -> None:
        """From a checkpoint. Training images that have been repaired since no longer count."""
        if isinstance(images := self.data.train, TrainImages):
            faults = damaged["train"]
            unreadable = self.world.on_main(lambda: [each for each in faults if images.first_readable([each]) is None])
            self.train_damage.record({sample: faults[sample] for sample in unreadable})
        self.val_damage.record(damaged["val"])

    def _check_damage(self) -> None:
        """Before a step or an evaluation, where the run can save. All ranks know the same damage, and raise alike."""
        known, labels = self.train_damage.known, self.data.labels
        if labels is None or len(known) == self._checked_damage:
            return
        if excess := _excess(len(known), len(labels), self._max_damaged, "training"):
            raise DataError(excess)
        counts, lost = np.bincount(labels), np.bincount(labels[list(known)])
        for sample, fault in known.items():
            if lost[labels[sample]] == counts[labels[sample]]:
                raise DataError(_unreadable(self.data.classes[labels[sample]], fault))
        self._checked_damage = len(known)

    def close(self) -> None:
        self.val.close()

    def advice(self) -> str:
        """What to change when the loader cannot keep up."""
        if self.workers < self.world.cores - 1:
            return f"Raise data.workers from {self.workers}: this rank has {self.world.cores} cores."
        busy = f"This rank's {self.world.cores} cores are all in use: give it more"
        return busy + _packing_advice(self.data.train)


def _packing_advice(images: BatchSource) -> str:
    if not isinstance(images, TrainImages):
        return "."
    # In multiples of 32. The first must suit the first crops, and the last is read whether it suits or not.
    last = 32 * round(MIN_OVERSIZE * images.size / 32)
    first = min(32 * math.ceil(MIN_OVERSIZE * min(images.sizes, default=images.size) / 32), last)
    largest = (conversion_of(images.split) or {}).get("max_short_side") or math.inf
    if images.split.raw or min([largest, *images.split.smaller]) <= first:
        return ". If they are waiting for the disk, move the shards to a faster one."
    sides = f"{first},{last}" if first < last else last
    return f", or shrink the images with halfstep pack --max-short-side {sides}."


def worker_count(config: DataConfig, world: DistributedContext) -> int:
    if config.name == "synthetic":
        return 0
    if config.workers is not None:
        return config.workers
    # With a GPU, the loader gets all cores but one, which runs the step. On a CPU the model needs nearly all of them.
    return min(max(1, world.cores - 1), MAX_WORKERS) if world.device.type == "cuda" else world.cores // 8


def train_sampler(
    images: int, augment: AugmentConfig, train: TrainConfig, seed: int, world: DistributedContext
) -> TrainSampler:
    ranks, shares = world.size, world.size * train.accumulate
    # BatchNorm cannot compute statistics for a single image once the feature map is 1×1.
    if train.batch_size % shares or train.batch_size < 2 * shares:
        nearest = max(2, round(train.batch_size / shares)) * shares
        raise UserError(
            f"train.batch_size={train.batch_size} cannot be split into equal batches of 2 or more over "
            f"{counted(ranks, 'rank')} with train.accumulate={train.accumulate}. Try train.batch_size={nearest}."
        )
    if train.batch_size > images:
        raise UserError(f"train.batch_size={train.batch_size} is more than the {images} training images. Lower it.")
    return TrainSampler(
        images, train.batch_size, seed, world.rank, ranks, train.accumulate, augment.repeats, augment.group_repeats
    )

"""Decides when a checkpoint is due, and writes it while training continues."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from halfstep.engine.checkpoints import checkpoint
from halfstep.engine.config import CheckpointConfig
from halfstep.engine.runtime.distributed import DistributedContext


class Saver:
    def __init__(self, folder: Path, config: CheckpointConfig, world: DistributedContext) -> None:
        self._folder, self._config, self._world = folder, config, world
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._write: Future[None] | None = None
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """By this rank's clock. After a failed write too, so that the next `save` reports it at once."""
        steps, minutes = self._config.every_steps, self._config.every_minutes
        failed = self._write is not None and self._write.done() and self._write.exception() is not None
        by_time = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return failed or by_time or (steps is not None and step % steps == 0)

    def save(self, state: checkpoint.Checkpoint, *, is_best: bool) -> None:
        """`state` must be a copy that no step will change."""
        self.wait()
        if self._world.is_main:
            self._write = self._thread.submit(checkpoint.write, state, self._folder, is_best=is_best)
        self.postpone()

    def postpone(self) -> None:
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Returns on every rank once the last checkpoint is on disk, or raises on every rank."""
        self._world.on_main(lambda: self._write and self._write.result())

    def close(self) -> None:
        self._thread.shutdown()

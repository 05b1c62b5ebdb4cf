"""The training problem that the whole-step benchmarks give to every contender."""

from dataclasses import dataclass

import torch

from data.batches import Batch
from engine.cli import load_config
from engine.config import Config

CLASSES = 1000
# Both are low, so that a fresh model neither diverges nor overflows: a skipped update would be a shorter step.
LR = 0.001
LOSS_SCALE = 128.0


@dataclass(frozen=True)
class Workload:
    model: str
    precision: str
    batch_size: int  # on each rank
    image_size: int

    def __str__(self) -> str:
        return f"{self.model}, {self.precision}, batch {self.batch_size}, {self.image_size} px"

    def config(self, *overrides: str) -> Config:
        problem = [f"model={self.model}", f"precision={self.precision}", f"data.image_size={self.image_size}"]
        return load_config(["data=synthetic", *problem, f"precision.initial_scale={LOSS_SCALE}", *overrides])

    def batch(self, device: torch.device, seed: int = 0) -> Batch:
        with torch.device("meta" if device.type == "meta" else "cpu"):
            generator = torch.Generator().manual_seed(seed)
            shape = (self.batch_size, self.image_size, self.image_size, 3)
            pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
            labels = torch.randint(CLASSES, shape[:1], generator=generator)
        return Batch(pixels.to(device), labels.to(device))

"""The training problem that the whole-step benchmarks give to every contender."""

import argparse
from dataclasses import dataclass, replace

import torch

from halfstep.data.batches import Batch
from halfstep.data.crop_buffer import CropBuffer
from halfstep.engine.config import Config
from halfstep.engine.config.cli import load_config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.precision import DTYPES
from halfstep.models import build_model

CLASSES = 1000
# Both are low, so that a fresh model neither diverges nor overflows: a skipped update would be a shorter step.
LR = 0.001
LOSS_SCALE = 128.0
BATCH_SIZES = {"cuda": 256, "cpu": 16}
_FIXED_BYTES = 3 * 2**30  # the processes' CUDA contexts, weights and momentum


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

    def crops(self, device: torch.device, side: int) -> Batch:
        """Square crops of that side, for the device to resize. Every other one is flipped."""
        batch = replace(self, image_size=side).batch(device)
        table = torch.tensor([[image * side * side * 3, side, side, image % 2, 0] for image in range(self.batch_size)])
        return Batch(CropBuffer(batch.images.flatten(), table.to(device), self.image_size), batch.labels)


def workloads_of(options: argparse.Namespace, world: DistributedContext) -> list[Workload]:
    """One for each of `--models`, with `--precision`, `--image-size` and `--batch-size`."""
    workloads = []
    for model in dict.fromkeys(options.models):
        batch_size = options.batch_size or default_batch_size(model, options.precision, options.image_size, world)
        workloads.append(Workload(model, options.precision, batch_size, options.image_size))
    return workloads


def default_batch_size(model: str, precision: str, image_size: int, world: DistributedContext) -> int:
    """The same on every rank."""
    if world.device.type != "cuda":
        return BATCH_SIZES["cpu"]
    free_bytes = min(world.gather(torch.cuda.mem_get_info(world.device)[0]))
    return batch_size_within(free_bytes, model, precision, image_size)


def batch_size_within(free_bytes: int, model: str, precision: str, image_size: int) -> int:
    """A GPU's batch, halved until two rows' processes fit side by side with room for cuDNN and a capture."""
    elements = []
    with torch.device("meta"):
        network = build_model(model, CLASSES).eval()
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_hook(lambda _layer, _inputs, output: elements.append(output.numel()))
        network(torch.empty(1, 3, image_size, image_size))
    kept = 2 * sum(elements) * DTYPES[precision].itemsize  # stock keeps each convolution's output, and its ReLU's
    size = BATCH_SIZES["cuda"]
    while size > 2 and 3 * size * kept + _FIXED_BYTES > free_bytes:
        size //= 2
    return size

import torch

from halfstep.engine.config.cli import load_config
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.step import TrainStep


def make_train_step(*overrides, device="cpu", world=None):
    """A ResNet-18 of 10 classes, at a loss scale that does not overflow."""
    config = load_config(["data=synthetic", "model=resnet18", "precision.initial_scale=16", *overrides])
    world = world or DistributedContext(torch.device(device))
    with torch.device("meta" if world.device.type == "meta" else "cpu"):
        return TrainStep(config, 10, world)

"""A network of bottlenecks small enough for the interpreter."""

from dataclasses import replace

import torch

from halfstep.engine.audit.run import randomise_norms
from halfstep.engine.train_step.convs import units_of
from halfstep.models.resnet import ARCHITECTURES, Architecture, ResNet
from halfstep.ops import FusedBatchNormAct, FusedMaxPool
from halfstep.ops.tiles import tiles_for

# Its blocks are one of each kind: with a plain shortcut, with none, and strided.
SMALL_RESNEXT = Architecture((2, 1, 1, 1), groups=4, group_width=4, stem_width=16)


def small_network(device="cpu", *, fused, norm=FusedBatchNormAct, architecture=SMALL_RESNEXT):
    torch.manual_seed(0)
    model = ResNet(architecture, 10, norm, FusedMaxPool).to(device, memory_format=torch.channels_last)
    randomise_norms(model)
    if fused:
        model.use_kernels(dict.fromkeys(units_of(model, 32), tiles_for(torch.device(device))[0]))
    return model


def without_repeated_blocks(name):
    """That model, with every launch that it makes: the later blocks of a stage repeat its second."""
    architecture = replace(ARCHITECTURES[name], depths=(2, 2, 2, 2))
    return ResNet(architecture, 1000, FusedBatchNormAct, FusedMaxPool).to(memory_format=torch.channels_last)

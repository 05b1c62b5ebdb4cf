"""The tables of fused ops, losses and optimizers. Models have theirs in models/resnet.py.

Rows name their code as `module:name`, so that a config can be checked before torch has loaded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from halfstep.engine.config import OptimConfig


@dataclass
class Op:
    forms: dict[str, str]  # implementations, by `ops.` value. A value with no entry gets the reference
    kernels: tuple[str, ...] = ()  # its modules in ops/kernels. If one cannot be built, the op runs in portable form
    audit: str = ""  # hooks into a scratch step, and records the fused, stock and exact results
    benchmarks: tuple[str, ...] = ()  # its cases in `halfstep bench ops`


@dataclass(kw_only=True)
class Optimizer(Op):
    arguments: Callable[[OptimConfig], dict[str, Any]]  # other than the parameters, lr and weight decay
    lr_factor: Callable[[float], float] = float  # maps the batch-size ratio to the recipe to a learning rate factor


LOSSES = {
    "cross_entropy": Op(
        {
            "fused": "halfstep.ops:softmax_cross_entropy",
            "with hits": "halfstep.ops:cross_entropy_with_hits",  # one pass, when the accuracy is fused too
            "reference": "halfstep.ops.reference:cross_entropy",
            "apex": "halfstep.ops.apex:cross_entropy",
        },
        kernels=("cross_entropy",),
        audit="halfstep.engine.audit.scores:tap_loss",
        benchmarks=("loss",),
    ),
}

OPTIMIZERS = {
    "sgd": Optimizer(
        {"fused": "halfstep.ops:FusedSGD", "reference": "torch.optim:SGD", "apex": "halfstep.ops.apex:make_sgd"},
        kernels=("sgd",),
        audit="halfstep.engine.audit.optimizer:tap_optimizer",
        benchmarks=("weighted_sum", "optimizer"),
        arguments=lambda optim: {"momentum": optim.momentum, "nesterov": optim.nesterov},
    ),
    "adamw": Optimizer(
        {"reference": "torch.optim:AdamW"},
        arguments=lambda optim: {"betas": (optim.momentum, 0.999), "fused": True},
        lr_factor=math.sqrt,  # Adam's updates are normalised
    ),
}

OPS = {
    "loss": LOSSES["cross_entropy"],  # a run takes the row that train.loss names
    "accuracy": Op(
        {"fused": "halfstep.ops:count_hits", "reference": "halfstep.ops.reference:count_hits"},
        kernels=("accuracy",),
        audit="halfstep.engine.audit.scores:tap_accuracy",
        benchmarks=("accuracy",),
    ),
    "optimizer": OPTIMIZERS["sgd"],  # a run takes the row that optim.name names
    "input": Op(
        {"fused": "halfstep.ops:normalize_images", "reference": "halfstep.ops.reference:normalize_images"},
        kernels=("images",),
        audit="halfstep.engine.audit.layers:tap_input",
        benchmarks=("input",),
    ),
    "norm": Op(
        {"fused": "halfstep.ops:FusedBatchNormAct", "reference": "halfstep.ops.reference:BatchNormAct"},
        kernels=("batch_norm", "max_pool"),
        audit="halfstep.engine.audit.layers:tap_norm",
        benchmarks=("norm", "pool"),
    ),
    "conv": Op(
        # The model calls these itself, layer by layer.
        {"fused": "halfstep.ops.bottleneck:bottleneck", "reference": "halfstep.models.resnet:Bottleneck.by_layers"},
        kernels=("batch_norm", "fold", "fold_algebra", "gates", "grouped", "matmul", "max_pool", "pointwise"),
        audit="halfstep.engine.audit.convs:tap_conv",
        benchmarks=("conv",),
    ),
}

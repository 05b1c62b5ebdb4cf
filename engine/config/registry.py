"""The tables of fused ops, losses and optimizers. Models have theirs in models/resnet.py.

Rows name their code as `module:name`, so that a config can be checked before torch has loaded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from halfstep.engine.config import OptimConfig, TrainConfig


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
    max_grad_norm: float | None = None  # the default, where clipping is part of the published rule


@dataclass(kw_only=True)
class Loss(Op):
    arguments: Callable[[TrainConfig], dict[str, Any]] = lambda _: {}  # other than logits, target and label_smoothing


_LOSS_AUDIT = "halfstep.engine.audit.scores:tap_loss"
_OPTIMIZER_AUDIT = "halfstep.engine.audit.optimizer:tap_optimizer"


LOSSES = {
    "cross_entropy": Loss(
        {
            "fused": "halfstep.ops:softmax_cross_entropy",
            "with hits": "halfstep.ops:cross_entropy_with_hits",  # one pass, when the accuracy is fused too
            "reference": "halfstep.ops.reference:cross_entropy",
            "apex": "halfstep.ops.apex:cross_entropy",
        },
        kernels=("cross_entropy",),
        audit=_LOSS_AUDIT,
        benchmarks=("loss",),
    ),
    "bce": Loss(
        {
            "fused": "halfstep.ops:binary_cross_entropy",
            "with hits": "halfstep.ops:binary_cross_entropy_with_hits",
            "reference": "halfstep.ops.reference:binary_cross_entropy",
        },
        kernels=("bce", "cross_entropy"),
        audit=_LOSS_AUDIT,
        benchmarks=("bce",),
        arguments=lambda train: {"threshold": train.bce_threshold, "sum_classes": train.bce_sum_classes},
    ),
}

OPTIMIZERS = {
    "sgd": Optimizer(
        {
            "fused": "halfstep.ops:FusedSGD",
            "reference": "halfstep.ops.reference_optimizers:make_sgd",
            "apex": "halfstep.ops.apex:make_sgd",
        },
        kernels=("sgd",),
        audit=_OPTIMIZER_AUDIT,
        benchmarks=("weighted_sum", "optimizer"),
        arguments=lambda optim: {
            "momentum": optim.momentum,
            "nesterov": optim.nesterov,
            "decoupled_weight_decay": optim.decoupled_decay,
        },
    ),
    "adamw": Optimizer(
        {
            "fused": "halfstep.ops:FusedAdamW",
            "reference": "halfstep.ops.reference_optimizers:make_adamw",
            "apex": "halfstep.ops.apex:make_adamw",
        },
        kernels=("sgd", "adaptive"),
        audit=_OPTIMIZER_AUDIT,
        benchmarks=("adamw",),
        arguments=lambda optim: {"betas": (optim.momentum, 0.999)},
        lr_factor=math.sqrt,  # its updates are normalised, as are the next two's
    ),
    "lars": Optimizer(
        {"fused": "halfstep.ops:FusedLARS", "reference": "halfstep.ops.reference_optimizers:LARS"},
        kernels=("sgd", "adaptive"),
        audit=_OPTIMIZER_AUDIT,
        benchmarks=("lars",),
        arguments=lambda optim: {"momentum": optim.momentum},
        lr_factor=math.sqrt,
    ),
    "lamb": Optimizer(
        {
            "fused": "halfstep.ops:FusedLAMB",
            "reference": "halfstep.ops.reference_optimizers:LAMB",
            "apex": "halfstep.ops.apex:make_lamb",
        },
        kernels=("sgd", "adaptive"),
        audit=_OPTIMIZER_AUDIT,
        benchmarks=("lamb",),
        arguments=lambda optim: {"betas": (optim.momentum, 0.999)},
        lr_factor=math.sqrt,
        max_grad_norm=1.0,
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
        {
            "fused": "halfstep.ops.conv.bottleneck:bottleneck",
            "reference": "halfstep.models.resnet:Bottleneck.by_layers",
        },
        kernels=("batch_norm", "fold", "fold_algebra", "grouped", "matmul", "max_pool", "pointwise", "relu_mask"),
        audit="halfstep.engine.audit.convs:tap_conv",
        benchmarks=("conv",),
    ),
}

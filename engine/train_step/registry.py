"""The tables of fused ops, losses and optimizers. Models have theirs in models/resnet.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from halfstep import ops
from halfstep.engine.config import OptimConfig, TrainConfig
from halfstep.models.resnet import Bottleneck
from halfstep.ops import apex, reference, reference_optimizers
from halfstep.ops.conv.bottleneck import bottleneck

Form = Callable[..., Any]


@dataclass
class Op:
    forms: dict[str, Form]  # by `ops.` value. A value with no entry gets the reference
    kernels: tuple[str, ...] = ()  # its modules in ops/kernels. If one cannot be built, the op runs in portable form
    benchmarks: tuple[str, ...] = ()  # its cases in `halfstep bench ops`


@dataclass(kw_only=True)
class Optimizer(Op):
    arguments: Callable[[OptimConfig], dict[str, Any]]  # other than the parameters, lr and weight decay


@dataclass(kw_only=True)
class Loss(Op):
    with_hits: Form | None = None  # loss and accuracy in one pass, for when both are fused
    arguments: Callable[[TrainConfig], dict[str, Any]] = lambda _: {}  # other than logits, target and label_smoothing


LOSSES = {
    "cross_entropy": Loss(
        {"fused": ops.softmax_cross_entropy, "reference": reference.cross_entropy, "apex": apex.cross_entropy},
        kernels=("cross_entropy",),
        benchmarks=("loss",),
        with_hits=ops.cross_entropy_with_hits,
    ),
    "bce": Loss(
        {"fused": ops.binary_cross_entropy, "reference": reference.binary_cross_entropy},
        kernels=("bce", "cross_entropy"),
        benchmarks=("bce",),
        with_hits=ops.binary_cross_entropy_with_hits,
        arguments=lambda train: {"threshold": train.bce_threshold, "sum_classes": train.bce_sum_classes},
    ),
}

OPTIMIZERS = {
    "sgd": Optimizer(
        {"fused": ops.FusedSGD, "reference": reference_optimizers.make_sgd, "apex": apex.make_sgd},
        kernels=("sgd",),
        benchmarks=("weighted_sum", "optimizer"),
        arguments=lambda optim: {
            "momentum": optim.momentum,
            "nesterov": optim.nesterov,
            "decoupled_weight_decay": optim.decoupled_decay,
        },
    ),
    "adamw": Optimizer(
        {"fused": ops.FusedAdamW, "reference": reference_optimizers.make_adamw, "apex": apex.make_adamw},
        kernels=("sgd", "adaptive"),
        benchmarks=("adamw",),
        arguments=lambda optim: {"betas": (optim.momentum, 0.999)},
    ),
    "lars": Optimizer(
        {"fused": ops.FusedLARS, "reference": reference_optimizers.LARS},
        kernels=("sgd", "adaptive"),
        benchmarks=("lars",),
        arguments=lambda optim: {"momentum": optim.momentum},
    ),
    "lamb": Optimizer(
        {"fused": ops.FusedLAMB, "reference": reference_optimizers.LAMB, "apex": apex.make_lamb},
        kernels=("sgd", "adaptive"),
        benchmarks=("lamb",),
        arguments=lambda optim: {"betas": (optim.momentum, 0.999)},
    ),
}

OPS = {
    "loss": LOSSES["cross_entropy"],  # a run takes the row that train.loss names
    "accuracy": Op(
        {"fused": ops.count_hits, "reference": reference.count_hits}, kernels=("accuracy",), benchmarks=("accuracy",)
    ),
    "optimizer": OPTIMIZERS["sgd"],  # a run takes the row that optim.name names
    "input": Op(
        {"fused": ops.normalize_images, "reference": reference.normalize_images},
        kernels=("images",),
        benchmarks=("input",),
    ),
    "norm": Op(
        {"fused": ops.FusedBatchNormAct, "reference": reference.BatchNormAct},
        kernels=("batch_norm", "max_pool"),
        benchmarks=("norm", "pool"),
    ),
    "conv": Op(
        {"fused": bottleneck, "reference": Bottleneck.by_layers},  # the model calls these itself, block by block
        kernels=(
            *("batch_norm", "fold", "fold_algebra", "grouped", "junction", "max_pool", "outer_products", "pointwise"),
            *("relu_mask", "space_to_depth"),
        ),
        benchmarks=("conv",),
    ),
}
